// The size of gradients over the steps, for bands of layers from the input to the output.

import { drawLines } from "../charts/lines.js";
import { median } from "../charts/statistics.js";
import { runPath } from "../core/api.js";
import { seriesName } from "../core/format.js";
import { colours } from "../core/theme.js";
import { versionOf } from "./runs.js";

export async function showGradientFlow(plot, get, run, names, filters) {
  const kind = ["grad_output", "param_grad"].find((each) =>
    names.some((name) => name.kind === each),
  );
  if (!kind) return plot.say("No gradients have been recorded.");
  const query = { kind, field: "l2", columns: 200, digits: 4, ...filters };
  const matrix = await get(runPath(run.id, "matrix"), query, versionOf(run));
  if (!plot.isStale(matrix)) return;
  const tints = colours("depths");
  const bands = Math.min(tints.length, matrix.rows.length);
  const lines = Array.from({ length: bands }, (_, band) => {
    const [from, to] = [band, band + 1].map((each) =>
      Math.round((each * matrix.rows.length) / bands),
    );
    const more = to - from > 1 ? ` +${to - from - 1}` : "";
    return {
      name: seriesName(matrix.rows[from]) + more,
      colour: tints[Math.round((band * (tints.length - 1)) / Math.max(bands - 1, 1))],
      steps: matrix.steps,
      last_steps: matrix.last_steps,
      values: matrix.steps.map((_, at) =>
        median(matrix.values.slice(from, to).map((row) => row[at])),
      ),
      nonfinite: matrix.nonfinite.slice(from, to).flat(),
    };
  });
  await drawLines(plot, lines, { scale: "log", height: 190 });
}
