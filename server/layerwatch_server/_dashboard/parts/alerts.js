// What several views show of alerts.

import { runPath } from "../core/api.js";
import { badge, h, link, prose, table } from "../core/dom.js";
import { count, layerName, when } from "../core/format.js";
import { href } from "../core/page.js";
import { layerHref, SEVERITIES, SIGNS } from "./runs.js";

const MOST_OF_A_RUN = 200;
const ENDINGS = {
  run_ended: ", until the run ended",
  superseded: ", in an earlier attempt",
  rule_changed: ", until its rule changed",
  rule_removed: ", until its rule was removed",
  closed: ", closed",
};

/** Whether it fires, or did to its run's end. */
export function hasLasted({ state, resolution }) {
  return state === "firing" || resolution === "run_ended";
}

/** Those that have lasted come first, the gravest at the top. */
export async function alertsOf(get, run) {
  const { items } = await get("alerts", { run: run.id, order: "desc", limit: MOST_OF_A_RUN });
  const place = (alert) => 3 * !hasLasted(alert) + SEVERITIES.indexOf(alert.severity);
  return items.sort((a, b) => place(a) - place(b) || a.step - b.step);
}

export function severityBadge(alert) {
  const { severity, state, resolution } = alert;
  const ending = state === "firing" ? "" : (ENDINGS[resolution] ?? ", over");
  return badge(hasLasted(alert) ? severity : "resolved", `${SIGNS[severity]} ${severity}${ending}`);
}

/** The rule of its gravest and newest finding, and what that followed. */
export function titleOf({ rule, trigger }, wrap = (name) => name) {
  const latest = trigger?.rule ?? rule;
  return [wrap(latest), latest !== rule && h("span.faint", ` after ${rule}`)];
}

export function originOf(finding, runId) {
  const attempt = finding.resolution === "superseded" ? finding.attempt : null;
  if (finding.layer === null) return "–";
  if (finding.layer === "") return link(href(runPath(runId, "inputs")), layerName("", "input"));
  return link(
    layerHref(runId, { layer: finding.layer, kind: finding.plot?.kind }, { attempt }),
    finding.layer,
  );
}

/** Of alerts, or with `runId` of findings that are not stored as such. */
export function alertTable(alerts, { hasRuns = false, runId = null } = {}) {
  const rows = alerts.map((alert) => [
    severityBadge(alert),
    titleOf(alert, (name) => (runId ? name : link(href(`alerts/${alert.id}`), name))),
    ...(hasRuns ? [link(href(runPath(alert.run_id)), `${alert.project} / ${alert.run_name}`)] : []),
    count((alert.trigger ?? alert).step),
    originOf(alert, runId ?? alert.run_id),
    prose(summaryOf(alert)),
    ...(runId ? [] : [h("span.row", h("span.faint", when(alert.fired)), marksOf(alert))]),
  ]);
  const run = hasRuns ? ["Run"] : [];
  const fired = runId ? [] : ["Fired"];
  const headings = ["Severity", "Rule", ...run, "Step", "Origin", "What happened", ...fired];
  return h("div.incidents", table(headings, rows));
}

export function marksOf(alert) {
  const user = alert.acknowledgements.at(-1)?.user;
  const until = Math.max(0, ...alert.silences.map((each) => each.until));
  return [
    alert.acknowledged !== null &&
      badge("resolved", user ? `acknowledged by ${user}` : "acknowledged"),
    until > 0 &&
      badge("resolved", `${alert.silenced ? "" : "partly "}silenced, ends ${when(until)}`),
  ];
}

export function summaryOf({ message, advice }) {
  return advice && message.endsWith(advice) ? message.slice(0, -advice.length).trim() : message;
}
