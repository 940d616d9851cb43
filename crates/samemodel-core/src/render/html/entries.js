// What the figures need to know of an entry: its place in the model, and how bad it is.

/** Worst first. */
const STATUSES = {
  different: { sign: "≠", tone: "fail" },
  missing: { sign: "−", tone: "fail" },
  extra: { sign: "+", tone: "fail" },
  unread: { sign: "?", tone: "unsure" },
  close: { sign: "~", tone: "pass" },
  equivalent: { sign: "≡", tone: "pass" },
  identical: { sign: "=", tone: "pass" },
  ignored: { sign: "/", tone: "neutral" },
};
const STATUS_ORDER = Object.keys(STATUSES);

const METRICS = [
  { label: "largest absolute", of: (stats) => stats.max_abs },
  { label: "mean absolute", of: (stats) => stats.mean_abs },
  { label: "largest relative", of: (stats) => stats.max_rel },
  { label: "1 − cosine", of: (stats) => (stats.cosine === null ? null : Math.max(0, 1 - stats.cosine)) },
];

/** A dropped tie has the kept tensor's export name, so its own name is the source's. */
const nameOf = (entry) => (entry.via.includes("tie") ? entry.source : entry.export) ?? entry.source ?? "";

const rankOf = (entry) => STATUS_ORDER.indexOf(entry.status);

/** Infinity for a figure that is not finite, and undefined where nothing was measured. */
function errorOf(entry, metric) {
  if (entry.stats) return metric.of(entry.stats) ?? Infinity;
  return entry.status === "identical" || entry.status === "equivalent" ? 0 : undefined;
}

/** Puts the worst first: by status, and then by how little of the source is left. */
function severityOf(entry) {
  const cosine = entry.stats ? (entry.stats.cosine ?? -1) : -1;
  return [rankOf(entry), cosine, -(errorOf(entry, METRICS[0]) ?? Infinity)];
}

/** The worst status and the largest error among some entries. */
function summarise(entries, metric) {
  let rank = STATUS_ORDER.length - 1;
  let error;
  for (const entry of entries) {
    rank = Math.min(rank, rankOf(entry));
    const own = errorOf(entry, metric);
    if (error === undefined || own > error) error = own;
  }
  const status = STATUS_ORDER[rank];
  // A neighbour's zero says nothing of a tensor that differs and has no figures.
  const isUnknown = error === 0 && entries.some((entry) => !entry.stats && ["different", "close"].includes(entry.status));
  return { status, error: isUnknown ? undefined : error };
}

const formatError = (error) => formatFigure(error === Infinity ? null : error);

/** The powers of ten that enclose the errors above zero, or undefined if there are none. */
function decadesOf(errors) {
  const logs = errors.filter((error) => error > 0 && error < Infinity).map(Math.log10);
  if (logs.length === 0) return undefined;
  const low = Math.floor(logs.reduce((a, b) => Math.min(a, b)));
  return { low, high: Math.max(low + 1, Math.ceil(logs.reduce((a, b) => Math.max(a, b)))) };
}

/** `h.3.experts.7.weight` is in layer 3 of the stack `h`, and of the kind `experts.*.weight`. */
function placeOf(entry) {
  const match = /^(.+?)\.(\d{1,9})\.(.+)$/s.exec(nameOf(entry));
  if (!match) return { entry };
  return { entry, stack: match[1], layer: Number(match[2]), kind: match[3].replace(/(?<=^|\.)\d+(?=\.|$)/g, "*") };
}

/** Sorts entries into stacks of numbered layers, in the order of the report, and those outside any. */
function arrange(entries) {
  const byStack = Map.groupBy(entries.map(placeOf), (place) => place.stack);
  const loose = (byStack.get(undefined) ?? []).map((place) => place.entry);
  byStack.delete(undefined);
  const stacks = [...byStack].map(([name, places]) => {
    const layers = [...new Set(places.map((place) => place.layer))].sort((a, b) => a - b);
    return { name, places, layers };
  });
  return { stacks, loose };
}

const entriesOf = (places) => places.map((place) => place.entry);

const spanOf = (numbers) => (numbers.length > 1 ? `${numbers[0]}–${numbers.at(-1)}` : String(numbers[0]));
