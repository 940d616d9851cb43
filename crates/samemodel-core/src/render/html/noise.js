// The signal-to-noise ratio of each quantised tensor by depth, with a line through the lowest of each type.

const NOISE = { labelPixels: 84, lineHeight: 13, dotsPerPoint: 16 };

const ratioOf = (entry) => entry.quantized?.snr_db ?? undefined;

const formatRatio = (decibels) => `${decibels.toFixed(1)} dB`;

/** The steps of `depths` that hold a ratio, after one for the tensors that are in no layer. */
function noiseSteps(entries, depths) {
  const placed = new Set(depths.steps.flatMap((step) => step.entries));
  const steps = [{ label: "other", entries: entries.filter((entry) => !placed.has(entry)) }, ...depths.steps];
  return steps
    .map(({ label, entries }) => ({ label, entries: entries.filter((entry) => ratioOf(entry) !== undefined) }))
    .filter((step) => step.entries.length > 0);
}

function ratioAxis(ratios) {
  const [least, most] = [Math.min, Math.max].map((pick) => ratios.reduce((a, b) => pick(a, b)));
  const step = [1, 2, 5, 10, 20, 50].find((size) => most - least <= size * (PLOT.ticks - 1)) ?? 500;
  const [low, high] = [Math.floor(least / step) * step, (Math.floor(most / step) + 1) * step];
  const floor = PLOT.height - PLOT.bottom;
  const heightOf = (ratio) => floor + ((ratio - low) / (high - low)) * (PLOT.top - floor);
  const levels = range((high - low) / step + 1).map((index) => low + index * step);
  return { heightOf, ticks: levels.map((level) => [`${level} dB`, heightOf(level)]) };
}

/** Each type's name beside the end of its line, moved down where two would overlap. */
function nameLines(lines, x) {
  let y = 0;
  return lines
    .toSorted((a, b) => a.y - b.y)
    .map((line) => svg("text", { x, y: (y = Math.max(y + NOISE.lineHeight, line.y + 4)), class: line.tint }, line.type));
}

function drawNoise(steps, order, onPick) {
  const section = select("#noise");
  section.hidden = false;
  const width = section.querySelector(".drawing").clientWidth;
  const points = pointsOf(steps, width - NOISE.labelPixels);
  const { heightOf, ticks } = ratioAxis(steps.flatMap((step) => step.entries.map(ratioOf)));
  const marks = points.flatMap(({ x, entries }) => entries.map((entry) => ({ x, y: heightOf(ratioOf(entry)), entry })));

  const lines = [...Map.groupBy(marks, (mark) => mark.entry.quantized.type)].map(([type, own], index) => {
    const columns = [...Map.groupBy(own, (mark) => mark.x).values()].map((column) => column.sort((a, b) => b.y - a.y));
    const shown = columns.flatMap((column) => column.slice(0, NOISE.dotsPerPoint));
    const d = `M${columns.map(([{ x, y }]) => `${x},${y}`).join("L")}`;
    return { type, tint: `tint-${index % 4}`, shown, d, y: columns.at(-1)[0].y };
  });
  const drawDot = ({ x, y, entry }) => {
    const onclick = () => onPick(nameOf(entry), [entry]);
    const title = svg("title", {}, `${nameOf(entry)}: ${entry.quantized.type}, ${formatRatio(ratioOf(entry))}`);
    return svg("circle", { cx: x, cy: y, r: 3, class: STATUSES[entry.status].tone, onclick }, title);
  };
  const series = lines.map(({ tint, d, shown }) => svg("g", { class: tint }, svg("path", { d }), shown.map(drawDot)));

  const caption = `Each quantised tensor, ${order}; lower is noisier. A line follows the lowest of each type, and a filled point fails.`;
  const drawn = [...series, ...nameLines(lines, width - NOISE.labelPixels - 8)];
  showPlot(section, caption, { width, end: width - NOISE.labelPixels, points, ticks }, drawn);
}
