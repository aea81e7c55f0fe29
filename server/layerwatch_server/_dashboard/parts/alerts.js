// What several views show of alerts.

import { runPath } from "../core/api.js";
import { badge, h, link, prose, table } from "../core/dom.js";
import { count, layerName, when } from "../core/format.js";
import { href } from "../core/page.js";
import { SEVERITIES, SIGNS, layerHref } from "./runs.js";

const MOST_OF_A_RUN = 200;

/** Those that fire come first, the gravest at the top. */
export async function alertsOf(get, run) {
  const { items } = await get("alerts", { run: run.id, order: "desc", limit: MOST_OF_A_RUN });
  const place = (alert) => 3 * (alert.state === "resolved") + SEVERITIES.indexOf(alert.severity);
  return items.sort((a, b) => place(a) - place(b) || a.step - b.step);
}

export function severityBadge({ severity, state }) {
  const isOver = state === "resolved";
  return badge(
    isOver ? state : severity,
    `${SIGNS[severity]} ${severity}${isOver ? ", over" : ""}`,
  );
}

export function originOf(finding, runId) {
  if (finding.layer === null) return "–";
  if (finding.layer === "") return link(href(runPath(runId, "inputs")), layerName("", "input"));
  return link(layerHref(runId, { layer: finding.layer, kind: finding.plot?.kind }), finding.layer);
}

/** Of alerts, or with `runId` of findings that are not stored as such. */
export function alertTable(alerts, { hasRuns = false, runId = null } = {}) {
  const rows = alerts.map((alert) => [
    severityBadge(alert),
    runId ? alert.rule : link(href(`alerts/${alert.id}`), alert.rule),
    ...(hasRuns ? [link(href(runPath(alert.run_id)), `${alert.project} / ${alert.run_name}`)] : []),
    count(alert.step),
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
  return [
    alert.acknowledged !== null && badge("resolved", "acknowledged"),
    alert.silenced && badge("resolved", "silenced"),
  ];
}

export function summaryOf({ message, advice }) {
  return advice && message.endsWith(advice) ? message.slice(0, -advice.length).trim() : message;
}
