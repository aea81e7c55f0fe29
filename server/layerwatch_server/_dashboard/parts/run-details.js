// What a run lost or left out, what watching it cost, its attempts, and its config.

import { card, facts, h, link, prose, table } from "../core/dom.js";
import { count, KINDS, number, plural, seriesName, when } from "../core/format.js";
import { href } from "../core/page.js";
import { flattened, stateBadge } from "./runs.js";

const MOST_LISTED = 20;
const COSTLY_SHARE = 0.05;

export function omissions(run) {
  const totals = [
    ...Object.entries(run.dropped).map(
      ([why, n]) => `${n ? plural(n, "record") : "Records"} dropped: ${why}.`,
    ),
    ...Object.entries(run.skipped).map(([why, n]) => `${plural(n, "tensor")} skipped: ${why}.`),
    run.skipped_steps > 0 && `The update was skipped in ${plural(run.skipped_steps, "step")}.`,
    run.thinned !== null && `Retention thinned the records ${when(run.thinned)}.`,
  ].filter(Boolean);
  const gaps = run.gaps.map((gap) => [
    `steps ${count(gap.first_step)} to ${count(gap.last_step)}`,
    run.world_size > 1 ? `rank ${gap.rank}` : "",
    `dropped: ${gap.reason}`,
    gap.records ? count(gap.records) : "unknown",
  ]);
  const skips = run.skips.map((skip) => [
    seriesName(skip),
    KINDS[skip.kind] ?? skip.kind,
    `skipped: ${skip.reason}`,
    count(skip.count),
  ]);
  return card(
    "Dropped and skipped",
    null,
    totals.length
      ? totals.map((text) => h("p", text))
      : h("p.faint", "Nothing was dropped or skipped."),
    listed(["What", "", "Why", "Count"], gaps),
    listed(["What", "", "Why", "Count"], skips),
  );
}

export function cost(run) {
  const spent = run.cost;
  if (spent?.hook_share == null) return null;
  const seconds = (value) => `${number(value)} s`;
  const part = (share, value) => `${number(100 * share, 2)}% of the time (${seconds(value)})`;
  return card(
    "What watching cost",
    null,
    facts([
      ["In hooks", part(spent.hook_share, spent.hook_seconds)],
      ["Sending, on another thread", part(spent.sender_share, spent.sender_seconds)],
      ["Setting up", seconds(spent.setup_seconds)],
      ["Read on the GPU", spent.device_bytes > 0 ? `${number(spent.device_bytes / 1e9)} GB` : ""],
    ]),
    spent.device_bytes > 0 && h("p.faint", "The GPU's own time for that reading is not counted."),
    spent.hook_share > COSTLY_SHARE &&
      h("p.faint", prose("To cost less, raise `every` or narrow `layers`.")),
  );
}

export function attempts(run) {
  const steps = (each) => `${count(each.first_step)} to ${count(each.last_step)}`;
  const rows = run.attempts.map((each, index) => [
    each.attempt,
    when(each.started),
    each.first_step === null ? "none" : steps(each),
    each.hides.map((hidden) => `${steps(hidden)} of attempt ${hidden.attempt}`).join(", "),
    changes(run.attempts[index - 1]?.config, each.config).join(", "),
  ]);
  const headings = ["Attempt", "Began", "Steps", "Hides steps", "Changes in the config"];
  const section = card("Attempts", null, listed(headings, rows.toReversed()));
  section.style.gridColumn = "1 / -1";
  return rows.length > 1 && section;
}

function changes(before, after) {
  if (!before || !after) return [];
  const [a, b] = [before, after].map((config) => new Map(flattened(config)));
  return [...new Set([...a.keys(), ...b.keys()])]
    .filter((key) => a.get(key) !== b.get(key))
    .map((key) => `${key}: ${a.get(key) ?? "unset"} → ${b.get(key) ?? "unset"}`);
}

export function processes(run) {
  const isBroken = (stream) => Number(stream.state === "failed" || stream.state === "lost");
  const streams = run.streams.toSorted(
    (a, b) => b.attempt - a.attempt || isBroken(b) - isBroken(a),
  );
  const rows = streams.map((stream) => [
    stream.attempt,
    stream.rank,
    [stateBadge(stream), " ", stream.detail],
    stream.last_step === null
      ? "none"
      : `${count(stream.start_step)} to ${count(stream.last_step)}`,
    stream.environment.host,
  ]);
  const environment = Object.entries(streams[0].environment).filter(([name]) => name !== "host");
  const about = facts([["id", run.id], ["asked for", run.asked_id ?? ""], ...environment]);
  return card(
    "Processes",
    null,
    listed(["Attempt", "Rank", "State", "Steps", "Host"], rows),
    about,
  );
}

export function config(values, attempt) {
  const [entries, of] = [flattened(values), attempt === null ? "" : ` of attempt ${attempt}`];
  return entries.length > 0 && card(`Config${of}`, null, facts(entries));
}

export function coverage(run, groups) {
  const lacking = groups.filter((each) => each.status === "lacking");
  const { disabled } = run.health;
  const off = link(href("detectors", { project: run.project }), disabled.join(", "));
  return (
    lacking.length + disabled.length > 0 &&
    card(
      "What is not watched",
      null,
      lacking.map((x) =>
        h("p", h("b", { title: x.detectors.join(", ") }, x.group), ": ", prose(x.remedy)),
      ),
      disabled.length > 0 && h("p", h("b", "turned off"), ": ", off),
    )
  );
}

function listed(headings, rows) {
  const more = rows.length - MOST_LISTED;
  return [
    rows.length > 0 && table(headings, rows.slice(0, MOST_LISTED)),
    more > 0 && h("p.faint", `The API lists ${count(more)} more.`),
  ];
}
