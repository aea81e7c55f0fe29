// The arithmetic of lines: their typical range, and their band across seeds.

// A line that goes this many times higher than any began is left to run off the axis.
const RUNAWAY_RATIO = 100;

export function median(values) {
  const sorted = Float64Array.from(values.filter((value) => value !== null)).sort();
  const size = sorted.length;
  return size ? sorted[size >> 1] / 2 + sorted[(size - 1) >> 1] / 2 : null;
}

/** The least and the greatest value of the lines that have not diverged, or null if none has. */
export function rangeWithoutRunaways(lines) {
  const known = lines.map((line) => line.values.filter((x) => x !== null)).filter((x) => x.length);
  const peaks = known.map((values) => values.reduce((a, b) => Math.max(a, Math.abs(b)), 0));
  const usual = Math.max(median(known.map(([first]) => Math.abs(first))), Math.min(...peaks));
  const kept = known.filter((_, at) => peaks[at] <= RUNAWAY_RATIO * usual).flat();
  if (!usual || peaks.every((peak) => peak <= RUNAWAY_RATIO * usual)) return null;
  return [kept.reduce((a, b) => Math.min(a, b)), kept.reduce((a, b) => Math.max(a, b))];
}

/** The least power of two that is at least `wanted`, and that fits the steps into so many points. */
export function widthFor(wanted, steps, points) {
  return 2 ** Math.ceil(Math.log2(Math.max(wanted, (steps + 1) / (points - 2), 1)));
}

/** Of lines that are means over `width` steps: their median, and the band from least to greatest. */
export function across(lines, width) {
  const buckets = new Map();
  for (const { steps, last_steps, values, nonfinite } of lines) {
    const broken = new Set(nonfinite);
    steps.forEach((first, at) => {
      const key = Math.floor(first / width);
      const own = buckets.get(key) ?? { first, last: first, values: [], isBroken: false };
      own.first = Math.min(own.first, first);
      own.last = Math.max(own.last, last_steps[at]);
      own.isBroken ||= broken.has(at);
      if (values[at] !== null) own.values.push(values[at]);
      buckets.set(key, own);
    });
  }
  const all = [...buckets.values()].sort((a, b) => a.first - b.first);
  const each = (choose) => all.map(({ values }) => (values.length ? choose(...values) : null));
  return {
    steps: all.map((own) => own.first),
    last_steps: all.map((own) => own.last),
    values: all.map((own) => median(own.values)),
    low: each(Math.min),
    high: each(Math.max),
    nonfinite: [...all.keys()].filter((at) => all[at].isBroken),
  };
}
