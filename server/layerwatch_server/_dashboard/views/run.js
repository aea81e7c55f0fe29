// One run: its layers, metrics, gradients and alerts on one axis of steps.

import { WIDE_MARGIN } from "../charts/heatmap.js";
import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { runPath } from "../core/api.js";
import { badge, card, fill, h, link } from "../core/dom.js";
import { plural } from "../core/format.js";
import { href } from "../core/page.js";
import { alertsOf, alertTable } from "../parts/alerts.js";
import { choice } from "../parts/controls.js";
import { showGradientFlow } from "../parts/gradient-flow.js";
import { LayerMap } from "../parts/layer-map.js";
import { RunActions } from "../parts/run-actions.js";
import { attempts, config, cost, coverage, omissions, processes } from "../parts/run-details.js";
import {
  curvesIn,
  mainMetric,
  reportButton,
  runHeader,
  scopeChoices,
  versionOf,
} from "../parts/runs.js";

const MOST_ALERTS = 4;
const SCALES = [["", "automatic"], "linear", "log"];

function ofRank(rank) {
  return rank === null ? "" : ` of rank ${rank}`;
}

export default function run(page, id) {
  const steps = new Steps(page);
  const map = new LayerMap(page, steps);
  const [header, incidents, metricTools, details] = [
    h("div"),
    h("div"),
    h("span.row"),
    h("div.columns"),
  ];
  const metrics = new Plot(steps, "Metrics", WIDE_MARGIN);
  const flow = new Plot(steps, "Gradient flow", WIDE_MARGIN);
  const about = h(
    "span.faint",
    "The median norm in each band of layers, from the input to the output.",
  );
  const actions = new RunActions(page, () => location.assign("#/"));
  const [scope, noted] = [h("div.row.grow"), h("div")];
  const editing = h(
    "details.changes",
    h("summary", "Rename, tag, note or delete"),
    actions.element,
  );
  page.show(
    "Run",
    header,
    h("div", h("div.row.top", editing, scope), noted),
    incidents,
    card("Layers", map.tools, map.element),
    card("Metrics", metricTools, metrics.element),
    card("Gradient flow", about, flow.element),
    details,
  );

  async function showMetrics(get, run, names) {
    const curves = curvesIn(names);
    const logged = [...curves.keys()];
    if (!logged.length) return metrics.say("Nothing has been logged. Try `run.log(loss=loss)`.");
    const first = page.among("metric", [mainMetric(logged) ?? logged[0], ...logged]);
    const second = page.among("beside", ["", ...logged]);
    fill(
      metricTools,
      choice(page, "metric", "Metric", logged, first),
      logged.length > 1 && choice(page, "beside", "Beside", [["", "nothing"], ...logged], second),
      choice(page, "axis", "Axis", SCALES),
    );
    const query = { run: id, rank: page.count("rank"), ...steps.query };
    const read = (label) => get("series", { ...query, ...curves.get(label) }, versionOf(run));
    const labels = second ? [first, second] : [first];
    const answers = await Promise.all(labels.map(read));
    if (metrics.isStale(...answers, page.value("axis"))) {
      const lines = answers.flatMap(({ items }, at) =>
        items.map((each) => ({ ...each, name: labels[at] + ofRank(each.rank) })),
      );
      const missing = labels.filter((_, at) => !answers[at].items.length);
      const remark = missing.length ? `${missing.join(" and ")} has no values here.` : "";
      await drawLines(metrics, lines, { scale: page.value("axis"), height: 170, remark });
    }
  }

  return async (get) => {
    const run = await get(runPath(id));
    const [raised, { items: names }] = await Promise.all([
      alertsOf(get, run),
      get(runPath(id, "names"), {}, versionOf(run)),
    ]);
    page.title = run.name;
    steps.follow([run], raised);
    const alerts = raised.filter((alert) => steps.shows(run, alert));
    actions.show([run]);
    const tags = run.tags.map((tag) => badge("resolved", tag));
    fill(scope, scopeChoices(page, run, steps), tags, h("span.push", reportButton(run)));
    fill(noted, run.note ? h("p.written", run.note) : null);
    fill(header, runHeader(run, "Overview", steps.state));
    const all = link(href("alerts", { run: id, state: "all" }), "See all alerts");
    const others = raised.length - alerts.length;
    const some = [
      alerts.length > 0 && alertTable(alerts.slice(0, MOST_ALERTS)),
      others > 0 && h("p.faint", `${plural(others, "alert")} in steps of other attempts.`),
      (alerts.length > MOST_ALERTS || others > 0) && all,
    ];
    fill(incidents, raised.length > 0 && h("section.card", { "aria-label": "Alerts" }, some));
    const { items: groups } = await get(runPath(id, "coverage"), {}, versionOf(run));
    const shown = run.attempts.find((each) => each.attempt === steps.attempt);
    const cards = [omissions(run), coverage(run, groups), cost(run), processes(run)];
    fill(
      details,
      cards,
      config(shown?.config ?? run.config, shown?.attempt ?? (run.attempt || null)),
      attempts(run),
    );
    await map.show(get, run, names, alerts, { hasRanks: false });
    const filters = { rank: page.count("rank"), ...steps.query };
    await Promise.all([
      metrics.guarded(() => showMetrics(get, run, names)),
      flow.guarded(() => showGradientFlow(flow, get, run, names, filters)),
    ]);
  };
}
