// The columns of a model's inputs, by how far each has moved from its baseline.

import { sparkline } from "../charts/sparkline.js";
import { card, h, note, table } from "../core/dom.js";
import { count, number, plural } from "../core/format.js";

const [WIDTH, HEIGHT] = [220, 30];
const TITLES = {
  columns: "Columns",
  channels: "Channels",
  predictions: "Predictions",
  scores: "Unfamiliarity, by the hidden features",
};
const HEADINGS = ["Feature", "Moved", "Distribution", "Baseline", "Latest", "Missing", "Mean"];
// The positions of the quantiles at 10, 50 and 90%.
const [LOW, MEDIAN, HIGH] = [1, 3, 5];

/** One item of `/inputs/tables`. */
export function tableCard(own) {
  const rows = own.features.map((each) => [
    each.name ?? `${own.tensor}[${each.index}]`,
    each.distance === null ? "no baseline" : each.distance.toFixed(2),
    bars(each),
    spread(each.baseline),
    spread(each.latest),
    missing(each),
    sparkline({ steps: own.steps, values: each.history.mean, nonfinite: [], tensor: "mean" }),
  ]);
  const listed = rows.length < own.width ? `The ${count(rows.length)} farthest of ` : "";
  const about = `${listed}${plural(own.width, "feature")}, over ${plural(own.rows, "row")}.`;
  const key = [h("span.swatch.baseline"), "baseline", h("span.swatch.latest"), "latest"];
  return card(
    TITLES[own.kind],
    [h("span.faint", about), h("span.faint.push", key)],
    rows.length ? table(HEADINGS, rows) : note("None."),
  );
}

/** A pair of bars for each category, or for each of some ranges of values. */
function bars({ edges, baseline, latest }) {
  const sides = Object.entries({ baseline, latest }).filter(([, each]) => each !== null);
  const most = Math.max(...sides.flatMap(([, each]) => each.shares)) || 1;
  const slot = WIDTH / Math.max(edges.length, 6);
  const paths = sides.flatMap(([name, { shares }], side) =>
    shares.map((share, at) => {
      const [x, y] = [slot * (at + 0.42 * side), (HEIGHT * share) / most];
      const title = h("title", `${name}, from ${number(edges[at])}: ${percent(share)}`);
      return h(`path.${name}`, { d: `M${x} ${HEIGHT}v${-y}h${0.4 * slot}v${y}z` }, title);
    }),
  );
  return h("svg.bars", { width: WIDTH, height: HEIGHT, role: "img" }, paths);
}

function spread(distribution) {
  if (distribution === null || distribution.quantiles[MEDIAN] === null) return "no values";
  const [low, median, high] = [LOW, MEDIAN, HIGH].map((at) => number(distribution.quantiles[at]));
  return [median, h("span.faint", ` (${low} to ${high})`)];
}

function missing({ baseline, latest }) {
  if (!latest.missing && !baseline?.missing) return "";
  return percent(latest.missing) + (baseline ? `, from ${percent(baseline.missing)}` : "");
}

function percent(share) {
  return `${Math.round(100 * share)}%`;
}
