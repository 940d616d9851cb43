// The map: a grid of tensor kinds by layers for each stack. Its size is bounded, whatever the model's.

const MOST_STACKS = 12;
const MOST_KINDS = 32;
const MOST_LOOSE = 24;
const CELL_PIXELS = 17;
const SHADES = 5;

/** The `most` worst items in their own order, so that what is left out is never worse than what is shown. */
function keepWorst(items, most, entriesIn, metric) {
  if (items.length <= most) return items;
  const judged = items.map((item) => ({ item, ...summarise(entriesIn(item), metric) }));
  judged.sort((a, b) => rankOf(a) - rankOf(b) || (b.error ?? 0) - (a.error ?? 0) || 0);
  const kept = new Set(judged.slice(0, most).map(({ item }) => item));
  return items.filter((item) => kept.has(item));
}

const leftOut = (count, what) =>
  count > 0 && html("p", { class: "quiet" }, `${formatCount(count)} more ${what}, none worse than these, are in the table.`);

function shadeOf(error, decades) {
  if (!(error > 0)) return "";
  const share = error === Infinity ? 1 : (Math.log10(error) - decades.low) / (decades.high - decades.low);
  return `shade-${Math.min(Math.floor(share * SHADES), SHADES - 1)}`;
}

function drawCell(tag, label, entries, { metric, decades, onPick }) {
  const summary = summarise(entries, metric);
  const title = `${label}: ${summary.status}${summary.error > 0 ? `, ${formatError(summary.error)}` : ""}`;
  const { sign, tone } = STATUSES[summary.status];
  const onclick = () => onPick(label, entries);
  return html(tag, { class: `cell ${tone} ${shadeOf(summary.error, decades)}`, title, onclick }, sign);
}

function drawStack(stack, view) {
  const columns = runsOf(stack.layers, view.mostColumns);
  const columnOf = new Map(columns.flatMap((layers, column) => layers.map((layer) => [layer, column])));
  const kinds = [...Map.groupBy(stack.places, (place) => place.kind)];
  const shown = keepWorst(kinds, MOST_KINDS, ([, places]) => entriesOf(places), view.metric);
  const labelEvery = Math.ceil((2 * columns.length) / view.mostColumns);

  const heads = columns.map((layers, column) =>
    html("th", { class: "layer", scope: "col" }, column % labelEvery === 0 && layers[0]),
  );
  const rows = shown.map(([kind, places]) => {
    const byColumn = Map.groupBy(places, (place) => columnOf.get(place.layer));
    const cells = columns.map((layers, column) => {
      const label = `${stack.name}.${spanOf(layers)}.${kind}`;
      return byColumn.has(column) ? drawCell("td", label, entriesOf(byColumn.get(column)), view) : html("td");
    });
    return html("tr", {}, html("th", { class: "kind", scope: "row" }, breakable(kind)), cells);
  });
  const head = html("thead", {}, html("tr", {}, html("th", { class: "kind" }, breakable(`${stack.name}.*`)), heads));
  const widest = `max-width: calc(var(--kind-width) + ${columns.length * 64}px)`;
  return html(
    "div",
    {},
    html("table", { style: widest }, head, html("tbody", {}, rows)),
    columns[0].length > 1 && html("p", { class: "quiet" }, `Each column is the worst of ${columns[0].length} layers.`),
    leftOut(kinds.length - shown.length, "kinds"),
  );
}

function drawLoose(loose, view) {
  const shown = keepWorst(loose, MOST_LOOSE, (entry) => [entry], view.metric);
  const buttons = shown.map((entry) => {
    const cell = drawCell("span", nameOf(entry), [entry], { ...view, onPick() {} });
    return html("button", { onclick: () => view.onPick(nameOf(entry), [entry]) }, cell, nameOf(entry));
  });
  return [
    html("h3", {}, "Outside numbered layers"),
    html("div", { class: "loose" }, buttons),
    leftOut(loose.length - shown.length, "tensors"),
  ];
}

function drawLegend(entries, decades) {
  const present = new Set(entries.map((entry) => entry.status));
  const signs = STATUS_ORDER.filter((status) => present.has(status)).map((status) =>
    html("span", {}, html("span", { class: `cell ${STATUSES[status].tone}` }, STATUSES[status].sign), status),
  );
  const shades = range(SHADES).map((shade) => html("span", { class: `cell shade-${shade}` }));
  const ramp = decades && html("span", { class: "ramp" }, `1e${decades.low} `, shades, ` 1e${decades.high}`);
  return html("div", { class: "legend quiet" }, signs, ramp);
}

/** `onPick` is called with the label and the entries of a cell that is clicked. */
function drawMap(entries, { stacks, loose }, metric, onPick) {
  const section = select("#map");
  section.hidden = false;
  const drawing = section.querySelector(".drawing");
  const room = drawing.clientWidth - parseFloat(getComputedStyle(section).getPropertyValue("--kind-width"));
  const decades = decadesOf(entries.map((entry) => errorOf(entry, metric)));
  const view = { metric, decades, onPick, mostColumns: Math.max(4, Math.floor(room / CELL_PIXELS)) };
  const shown = keepWorst(stacks, MOST_STACKS, (stack) => entriesOf(stack.places), metric);
  drawing.replaceChildren();
  fill(drawing, {}, [
    shown.map((stack) => drawStack(stack, view)),
    leftOut(stacks.length - shown.length, "stacks of layers"),
    loose.length > 0 && drawLoose(loose, view),
    drawLegend(entries, decades),
  ]);
  reachByKeyboard([...drawing.querySelectorAll("td.cell")], (cell) => cell.title);
}
