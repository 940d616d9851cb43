// The plot: the largest error at each depth, on a logarithmic axis with zero below it and "not finite" above.

const PLOT = { height: 220, left: 58, right: 16, top: 12, bottom: 26, pointPixels: 7, ticks: 5 };

/** The steps along the axis: layers if most measured entries are in one, otherwise the entries in their order. */
function depthsOf(entries, { stacks, loose }) {
  const measured = (some) => some.filter((entry) => entry.stats).length;
  const layers = stacks.flatMap((stack) => {
    const byLayer = Map.groupBy(stack.places, (place) => place.layer);
    return stack.layers.map((layer) => ({ label: `${stack.name}.${layer}`, entries: entriesOf(byLayer.get(layer)) }));
  });
  if (layers.length > 1 && measured(loose) * 2 <= measured(entries)) return { order: "by layer", steps: layers };
  return { order: "in the order of the report", steps: entries.map((entry) => ({ label: nameOf(entry), entries: [entry] })) };
}

/** The steps along the axis after `parity` has traced a mismatch: the graph's nodes, or the model's layers. */
function depthsOfNodes(nodes) {
  return { order: "step by step through the model", steps: nodes.map((node) => ({ label: nameOf(node), entries: [node] })) };
}

/** The height of an error, and the lines to draw across. */
function errorAxis(errors) {
  const { low, high } = decadesOf(errors) ?? { low: 0, high: 1 };
  const [hasZero, hasInfinity] = [errors.includes(0), errors.includes(Infinity)];
  const floor = PLOT.height - PLOT.bottom;
  const [bottom, top] = [floor - (hasZero ? 28 : 0), PLOT.top + (hasInfinity ? 28 : 0)];
  const heightOf = (error) => {
    if (error === 0) return floor;
    return error === Infinity ? PLOT.top : bottom + ((Math.log10(error) - low) / (high - low)) * (top - bottom);
  };
  const powers = runsOf(range(high - low + 1), PLOT.ticks).map(([step]) => low + step);
  const ticks = powers.map((power) => [`1e${power}`, heightOf(10 ** power)]);
  if (hasZero) ticks.push(["0", floor]);
  if (hasInfinity) ticks.push(["not finite", PLOT.top]);
  return { heightOf, ticks };
}

const shorten = (label) => (label.length > 16 ? `…${label.slice(-15)}` : label);

/** Spreads steps along an axis that runs to `end`, joining neighbours where they would be too close. */
function pointsOf(steps, end) {
  const room = end - PLOT.left - PLOT.right;
  const runs = runsOf(steps, Math.max(1, Math.floor(room / PLOT.pointPixels)));
  return runs.map((run, index) => ({
    x: PLOT.left + ((index + 0.5) / runs.length) * room,
    first: run[0].label,
    label: run.length > 1 ? `${run[0].label} to ${run.at(-1).label}` : run[0].label,
    entries: run.flatMap((step) => step.entries),
  }));
}

/** Puts `marks` into a section, over a line for each tick and as many of the points' labels as fit. */
function showPlot(section, caption, { width, end, points, ticks }, marks) {
  const grid = ticks.flatMap(([label, y]) => [
    svg("line", { x1: PLOT.left, x2: end - PLOT.right, y1: y, y2: y }),
    svg("text", { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" }, label),
  ]);
  const longest = points.reduce((most, point) => Math.max(most, shorten(point.first).length), 0);
  const labelPixels = longest * 7 + 16;
  const labels = runsOf(points, Math.max(1, Math.floor((end - PLOT.left - PLOT.right) / labelPixels)))
    .filter(([{ x }]) => x + labelPixels / 2 - 8 <= width)
    .map(([{ x, first }]) => svg("text", { x, y: PLOT.height - 6, "text-anchor": "middle" }, shorten(first)));
  section.querySelector("p").textContent = caption;
  const frame = { width, height: PLOT.height, role: "group", "aria-label": caption };
  section.querySelector(".drawing").replaceChildren(svg("svg", frame, grid, labels, marks));
  reachByKeyboard([...section.querySelectorAll("circle")], (point) => point.textContent);
}

function drawPlot(depths, metric, onPick) {
  const section = select("#plot");
  section.hidden = false;
  const width = section.querySelector(".drawing").clientWidth;
  const points = pointsOf(depths.steps, width).map((point) => ({ ...point, ...summarise(point.entries, metric) }));
  const measured = points.filter((point) => point.error !== undefined);
  const { heightOf, ticks } = errorAxis(measured.map((point) => point.error));

  const strokes = points.map(({ x, error }, index) =>
    error === undefined ? "" : `${points[index - 1]?.error === undefined ? "M" : "L"}${x},${heightOf(error)}`,
  );
  const line = svg("path", { d: strokes.join("") });
  const dots = measured.map(({ x, label, entries, status, error }) => {
    const onclick = () => onPick(label, entries);
    const attributes = { cx: x, cy: heightOf(error), r: points.length > 60 ? 2.5 : 4, class: STATUSES[status].tone, onclick };
    return svg("circle", attributes, svg("title", {}, `${label}: ${formatError(error)}`));
  });

  const gaps = measured.length < points.length ? " Where there is no point, no error was measured." : "";
  const caption = `The ${metric.label} error of the worst tensor, ${depths.order}. A filled point holds one that fails.${gaps}`;
  showPlot(section, caption, { width, end: width, points, ticks }, [line, ...dots]);
}
