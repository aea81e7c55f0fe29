// Numbers, times and the API's names, as people read them.

export const KINDS = {
  output: "outputs",
  grad_output: "output gradients",
  input: "inputs",
  grad_input: "input gradients",
  param: "weights",
  param_grad: "weight gradients",
  update: "updates",
  statistic: "your statistics",
  signal: "signals",
};

export const FIELDS = {
  rms: "root mean square",
  l2: "l2 norm",
  std: "standard deviation",
  abs_mean: "mean magnitude",
  mean: "mean",
  min: "minimum",
  max: "maximum",
  zero_share: "share of zeros",
  ratio: "update ratio",
  zeros: "zeros",
  nans: "NaNs",
  infs: "infinities",
  numel: "elements",
};

/** Those that are compared by their ratios. */
export const MAGNITUDES = new Set(["rms", "l2", "std", "abs_mean", "ratio"]);

export function fieldsOf(kind) {
  const fields = Object.keys(FIELDS).filter((field) => field !== "ratio");
  if (kind === "statistic" || kind === "signal") return ["mean", "min", "max"];
  return kind === "update" ? ["ratio", ...fields] : fields;
}

export function kindsIn(names) {
  return Object.keys(KINDS).filter((kind) => names.some((name) => name.kind === kind));
}

export function number(value, digits = 3) {
  if (value === null || Number.isNaN(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e6 || (size && size < 1e-3))
    return value.toExponential(digits - 1).replace("e+", "e");
  return size >= 10 ** digits
    ? count(Math.round(value))
    : String(Number(value.toPrecision(digits)));
}

export function count(value) {
  return value === null ? "–" : String(value).replace(/\B(?=(\d{3})+$)/g, ",");
}

/** Those that a column of a matrix covers. */
export function stepsOf({ steps, last_steps: lasts }, at) {
  const [first, last] = [steps[at], lasts[at]];
  return first === last ? `Step ${count(first)}` : `Steps ${count(first)} to ${count(last)}`;
}

export function plural(amount, noun) {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];

export function when(time) {
  const seconds = time - Date.now() / 1000;
  const [unit, size] = UNITS.find(([, each]) => Math.abs(seconds) >= each) ?? [];
  const span = unit && plural(Math.round(Math.abs(seconds) / size), unit);
  return !unit ? "just now" : seconds < 0 ? `${span} ago` : `in ${span}`;
}

export function timeOf(time) {
  const style = { dateStyle: "medium", timeStyle: "short" };
  return `${new Date(1000 * time).toLocaleString(undefined, style)} (${when(time)})`;
}

export function layerName(layer, kind = "output") {
  return layer || (kind === "input" ? "(input)" : "(model)");
}

export function seriesName({ layer, kind, tensor, label }) {
  if (label) return label;
  if (kind === "metric" || (kind === "signal" && !layer)) return tensor;
  if (tensor === "0" || (tensor === kind && !layer)) return layerName(layer, kind);
  if (!layer) return `${layerName(layer, kind)} ${tensor}`;
  // A tuple's second member must not read as a child called 1.
  const isParameter = ["param", "param_grad", "update"].includes(kind);
  return isParameter ? `${layer}.${tensor}` : `${layer}[${tensor}]`;
}

/** For `sort`: 2 comes before 10. */
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

export function distinct(items, key) {
  return [...new Set(items.map((item) => item[key]))];
}
