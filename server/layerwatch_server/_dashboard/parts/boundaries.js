// The steps around a finding at the boundaries of the model's blocks.

import { drawLines } from "../charts/lines.js";
import { layerName } from "../core/format.js";

const STEPS_AROUND = 100;
const MOST_LINES = 5;

/** Whether the flight recorder found it, maybe at a step that has no records. */
export function isAtBoundaries(finding) {
  return /^(largest row of|non-finite rows)/.test(finding.measure ?? "");
}

export function stepsAround({ step, rank, attempt }) {
  return { min_step: Math.max(step - STEPS_AROUND, 0), max_step: step + STEPS_AROUND, rank, attempt };
}

/** The largest row at the origin, and at the boundaries on either side of it. */
export function drawBoundaries(plot, items, { layer, plot: { kind } }) {
  const lines = new Map();
  for (const { step, tensors } of items) {
    for (const each of tensors.filter((tensor) => tensor.kind === kind)) {
      const name = `${layerName(each.layer, kind)} (${each.tensor})`;
      if (!lines.has(name))
        lines.set(name, { name, layer: each.layer, steps: [], values: [], nonfinite: [] });
      const line = lines.get(name);
      if (each.nan_rows + each.inf_rows > 0) line.nonfinite.push(line.steps.length);
      line.steps.push(step);
      line.values.push(each.max);
    }
  }
  const all = [...lines.values()];
  const origin = all.findIndex((line) => line.layer === layer);
  const first = Math.max(Math.min(origin - (MOST_LINES >> 1), all.length - MOST_LINES), 0);
  return drawLines(plot, all.slice(first, first + MOST_LINES), { height: 240 });
}
