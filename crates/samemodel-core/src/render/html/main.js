// Chooses the columns for a comparison or an inventory, and draws the page.

/** A figure is undefined where it was not measured, and null where it is not finite. */
function numberColumn(title, figureOf, format = formatFigure) {
  return {
    title,
    kind: "number",
    key: (row) => (figureOf(row) === null ? Infinity : figureOf(row)),
    lines: (row) => [figureOf(row) !== undefined && format(figureOf(row))],
  };
}

function wordsColumn(title, wordsOf, detailOf = () => undefined) {
  return {
    title,
    kind: "words",
    key: (row) => wordsOf(row) || detailOf(row) || undefined,
    lines: (row) => [wordsOf(row), detailOf(row)],
  };
}

function namesOf(entry) {
  const name = nameOf(entry);
  const sources = (entry.sources ?? [entry.source]).filter((source) => source !== null && source !== name);
  const kept = entry.export !== null && entry.export !== name;
  return [name, sources.length > 0 && `from ${sources.join(", ")}`, kept && `kept as ${entry.export}`, entry.shard && `in ${entry.shard}`];
}

const STATUS_COLUMN = {
  title: "Status",
  kind: "outcome",
  key: severityOf,
  lines: ({ status }) => [`${STATUSES[status].sign} ${status}`],
  draw: (text, { status }) => html("span", { class: `status ${STATUSES[status].tone}` }, text),
};

const mismatchesOf = ({ stats }) =>
  stats ? [formatCount(stats.mismatched), stats.first_index && `first [${stats.first_index.join(", ")}]`] : [];

const formatCosine = (cosine) => (cosine === null ? "undefined" : cosine.toFixed(6));

function showComparison(entries, nodes) {
  const table = new Table({
    rows: entries,
    columns: [
      { title: "Name", kind: "name", key: (entry) => naturalKey(nameOf(entry)), lines: namesOf, draw: breakable },
      STATUS_COLUMN,
      wordsColumn("Cause", (entry) => entry.cause, (entry) => entry.passes_with && `passes with ${entry.passes_with}`),
      { ...wordsColumn("Steps", (entry) => entry.via.join(", ")), kind: "steps" },
      { title: "Type", key: (entry) => entry.quantized?.type, lines: (entry) => [entry.quantized?.type] },
      numberColumn("Signal to noise", ratioOf, formatRatio),
      { ...numberColumn("Mismatched", (entry) => entry.stats?.mismatched), lines: mismatchesOf },
      numberColumn("Max abs", (entry) => entry.stats?.max_abs),
      numberColumn("Mean abs", (entry) => entry.stats?.mean_abs),
      numberColumn("Max rel", (entry) => entry.stats?.max_rel),
      numberColumn("Cosine", (entry) => entry.stats?.cosine, formatCosine),
    ],
    sortedBy: "Status",
    groupOf: (entry) => entry.status,
  });

  const layout = arrange(entries);
  const depths = nodes.length > 0 ? depthsOfNodes(nodes) : depthsOf(entries, layout);
  const noise = noiseSteps(entries, depths);
  const hasErrors = [...entries, ...nodes].some((entry) => errorOf(entry, METRICS[0]) > 0);
  const chooser = fill(select("#metric"), {}, METRICS.map(({ label }) => html("option", {}, label)));
  chooser.parentElement.hidden = !hasErrors;
  const onPick = (label, picked) => table.show(label, picked);
  const draw = () => {
    const metric = METRICS[chooser.selectedIndex];
    drawMap(entries, layout, metric, onPick);
    if (noise.length > 0) drawNoise(noise, depths.order, onPick);
    // The table lists outputs, so a node has no row to go to.
    if (hasErrors && depths.steps.length > 1) drawPlot(depths, metric, nodes.length > 0 ? () => {} : onPick);
  };
  chooser.onchange = draw;
  onEachWidth(draw);
}

/** Draws now, and again when the width changes: the figures fit their detail to the room that they have. */
function onEachWidth(draw) {
  const main = select("main");
  let width = main.clientWidth;
  draw();
  new ResizeObserver(() => {
    if (width !== main.clientWidth) requestAnimationFrame(draw);
    width = main.clientWidth;
  }).observe(main);
}

function showInventory(contents) {
  const elementsOf = ({ shape }) => shape?.reduce((product, size) => product * size, 1);
  const remarkOf = (content) => content.value ?? content.unread ?? (content.tied_to && `tied to ${content.tied_to}`);
  const figure = (title, field, format) => numberColumn(title, (content) => content.stats?.[field], format);
  new Table({
    rows: contents,
    columns: [
      { title: "Name", kind: "name", key: ({ name }) => naturalKey(name), lines: ({ name }) => [name], draw: breakable },
      { title: "Dtype", key: ({ dtype }) => dtype, lines: ({ dtype }) => [dtype] },
      { title: "Shape", key: elementsOf, lines: ({ shape }) => [shape && `[${shape.join(", ")}]`] },
      numberColumn("Size", ({ bytes }) => bytes, formatBytes),
      ...["Min", "Max", "Mean", "Std"].map((title) => figure(title, title.toLowerCase())),
      figure("Zeros", "zeros", formatCount),
      figure("NaN", "nans", formatCount),
      figure("Infinite", "infinities", formatCount),
      wordsColumn("Value or remark", remarkOf),
    ],
    groupOf: ({ dtype }) => dtype ?? "plain values",
  });
}

const listIn = (id) => JSON.parse(select(id).textContent);
const [reportEntries, reportContents] = ["#entries", "#contents"].map(listIn);
if (reportEntries.length > 0) showComparison(reportEntries, listIn("#nodes"));
else if (reportContents.length > 0) showInventory(reportContents);
