// The steps around a finding at the boundaries of the model's blocks.

import { Heatmap } from "../charts/heatmap.js";
import { drawLines } from "../charts/lines.js";
import { byHistory } from "../charts/shading.js";
import { card, h } from "../core/dom.js";
import { layerName } from "../core/format.js";

const MOST_LINES = 5;
const PASSES = [
  ["Forward, at every step", ["input", "output"]],
  ["Backward, at every step", ["grad_output", "param_grad"]],
];

/** Whether the flight recorder found it, maybe at a step that has no records. */
export function isAtBoundaries(finding) {
  return /^(largest row of|non-finite rows)/.test(finding.measure ?? "");
}

/** An answer of `/boundaries` as one of `/matrix`: the largest row of each tensor of these kinds. */
export function asMatrix(items, kinds) {
  const rows = new Map();
  items.forEach(({ tensors }, column) => {
    for (const each of tensors.filter((tensor) => kinds.includes(tensor.kind))) {
      const { layer, kind, tensor } = each;
      const key = JSON.stringify([layer, kind, tensor]);
      const label =
        layerName(layer, kind) + (["0", "input"].includes(tensor) ? "" : ` (${tensor})`);
      const row = rows.get(key) ?? {
        name: { layer, kind, tensor, label },
        values: items.map(() => null),
        nonfinite: [],
      };
      row.values[column] = each.max;
      if (each.nan_rows + each.inf_rows > 0) row.nonfinite.push(column);
      rows.set(key, row);
    }
  });
  const [all, steps] = [[...rows.values()], rows.size ? items.map((item) => item.step) : []];
  const [names, values, nonfinite] = ["name", "values", "nonfinite"].map((key) =>
    all.map((row) => row[key]),
  );
  return {
    steps,
    last_steps: steps,
    rows: names,
    values,
    nonfinite,
    incomplete: all.map(() => []),
  };
}

/** The largest row at the origin, and at the boundaries on either side of it. */
export function drawBoundaries(plot, items, { layer, plot: { kind } }) {
  const { steps, rows, values, nonfinite } = asMatrix(items, [kind]);
  const lines = rows.map((row, at) => ({
    name: row.label,
    steps,
    values: values[at],
    nonfinite: nonfinite[at],
  }));
  const origin = rows.findIndex((row) => row.layer === layer);
  const first = Math.max(Math.min(origin - (MOST_LINES >> 1), lines.length - MOST_LINES), 0);
  const remark = lines.length > MOST_LINES ? "These are the boundaries nearest to the origin." : "";
  return drawLines(plot, lines.slice(first, first + MOST_LINES), { height: 240, remark });
}

/** Every boundary in the order in which a step passes them, against its own earlier steps. */
export class BoundaryMaps {
  #maps;
  #cards;
  #matrices = new WeakMap();

  constructor(page, steps) {
    this.#maps = PASSES.map(([title]) => new Heatmap(page, steps, title, true));
    const about = () => h("span.faint", "Each boundary's largest row, against its earlier median.");
    this.#cards = PASSES.map(([title], at) => card(title, about(), this.#maps[at].element));
    this.element = h("div.stack", { hidden: true }, this.#cards);
  }

  async show(answer, alert, hrefOf) {
    if (!this.#matrices.has(answer))
      this.#matrices.set(
        answer,
        PASSES.map(([, kinds]) => asMatrix(answer.items, kinds)),
      );
    this.element.hidden = !answer.items.length;
    // Whether or not it has passed, the fault must not become what is usual.
    const lasting = [{ ...alert, resolved_step: null }];
    const isBackward = PASSES[1][1].includes(alert.plot?.kind);
    const drawing = this.#matrices.get(answer).map((matrix, at) => {
      this.#cards[at].hidden = !matrix.steps.length;
      const load = async () => ({
        matrix,
        sources: [],
        shade: () => byHistory(matrix, matrix, "rms", lasting),
      });
      return (
        this.#cards[at].hidden ||
        this.#maps[at].show(Boolean(at) === isBackward ? [alert] : [], hrefOf, load)
      );
    });
    await Promise.all(drawing);
  }
}
