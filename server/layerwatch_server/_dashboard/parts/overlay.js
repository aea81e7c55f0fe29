// Many runs' series in one plot: one line for each, or a band for each group of them.

import { drawLines } from "../charts/lines.js";
import { across, rangeWithoutRunaways, widthFor } from "../charts/statistics.js";
import { plural } from "../core/format.js";
import { colours } from "../core/theme.js";
import { flattened, versionOf } from "./runs.js";

const DASHES = ["solid", "dash", "dot"];
const POINTS = 500;
const MOST_NAMED = 5;

/** Each has a `name`, a `colour`, a `dash` and its `runs`. Without a key, each run is a group. */
export function groupsOf(runs, key) {
  const groups = new Map();
  for (const run of runs) {
    const isShared = runs.some((other) => other.id !== run.id && other.name === run.name);
    const own = isShared ? `${run.name} (${run.id.slice(0, 6)})` : run.name;
    const name = key ? `${key} = ${new Map(flattened(run.config)).get(key) ?? "not set"}` : own;
    groups.set(name, [...(groups.get(name) ?? []), run]);
  }
  const palette = colours("lines");
  return [...groups].map(([name, members], at) => ({
    name,
    runs: members,
    colour: palette[at % palette.length],
    dash: DASHES[Math.floor(at / palette.length) % DASHES.length],
  }));
}

/** `look` has the `steps`, the `groups`, `isGrouped`, `smooth`, `scale`, and the axis' `ends`. */
export async function drawOverlay(plot, get, filters, look) {
  const { steps, groups, isGrouped, smooth, scale, ends = [null, null] } = look;
  const runs = groups.flatMap((group) => group.runs);
  const [from, to] = steps.range;
  const width = smooth || isGrouped ? widthFor(smooth, to - from, POINTS) : null;
  const query = {
    run: runs.map((run) => run.id),
    ...filters,
    ...steps.query,
    points: POINTS,
    smooth: width,
  };
  const answer = await get("series", query, versionOf(...runs));
  if (!plot.isStale(answer, JSON.stringify([groups.map((x) => x.name), scale, ends]))) return;
  const series = answer.items.filter(
    (each) => filters.kind || ["metric", "signal"].includes(each.kind),
  );
  const byRun = new Map(series.map((each) => [each.run_id, each]));
  const lines = groups.flatMap(({ runs: members, ...style }) => {
    const own = members.flatMap((run) => byRun.get(run.id) ?? []);
    if (!own.length) return [];
    return isGrouped
      ? { ...across(own, width), ...style, name: `${style.name} (${own.length})` }
      : { ...own[0], ...style };
  });
  const usual = rangeWithoutRunaways(series);
  const isChosen = ends.some((end) => end !== null);
  const whole = isChosen && (usual ?? extentOf(series));
  const bounds = isChosen ? ends.map((end, at) => end ?? whole[at]) : scale ? null : usual;
  const lacking = runs.filter((run) => !byRun.has(run.id)).map((run) => run.name);
  const broken = runs.filter((run) => byRun.get(run.id)?.nonfinite.length).map((run) => run.name);
  const remarks = [
    isGrouped && "Each line is the median of its runs, and its band spans them all.",
    isGrouped && broken.length > 0 && `Left out where they are not finite: ${listed(broken)}.`,
    width > 1 && `Each point is a mean over ${plural(width, "step")}.`,
    bounds && !isChosen && "A run that has diverged goes off the axis.",
    lacking.length > 0 && `No values in these steps: ${listed(lacking)}.`,
  ];
  await drawLines(plot, lines, {
    height: 280,
    scale,
    bounds,
    remark: remarks.filter(Boolean).join(" "),
  });
}

export function listed(names) {
  const more = names.length - MOST_NAMED;
  return names.slice(0, MOST_NAMED).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

function extentOf(series) {
  const values = series.flatMap((each) => each.values).filter((value) => value !== null);
  return [
    values.reduce((a, b) => Math.min(a, b), Infinity),
    values.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
}
