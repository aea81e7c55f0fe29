// One run: its layers, metrics, gradients and alerts on one axis of steps.

import { runPath } from "../core/api.js";
import { card, fill, h, link } from "../core/dom.js";
import { href } from "../core/page.js";
import { WIDE_MARGIN } from "../charts/heatmap.js";
import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { alertTable, alertsOf } from "../parts/alerts.js";
import { choice } from "../parts/controls.js";
import { showGradientFlow } from "../parts/gradient-flow.js";
import { LayerMap } from "../parts/layer-map.js";
import { attempts, config, cost, omissions, processes } from "../parts/run-details.js";
import { curvesIn, mainMetric, runHeader, versionOf } from "../parts/runs.js";

const MOST_ALERTS = 4;
const SCALES = [["", "automatic"], "linear", "log"];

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
  page.show(
    "Run",
    header,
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
        items.map((each) => ({ ...each, name: labels[at] })),
      );
      await drawLines(metrics, lines, { scale: page.value("axis"), height: 170 });
    }
  }

  return async (get) => {
    const run = await get(runPath(id));
    const [alerts, { items: names }] = await Promise.all([
      alertsOf(get, run),
      get(runPath(id, "names"), {}, versionOf(run)),
    ]);
    page.title = run.name;
    steps.follow([run], alerts);
    fill(header, runHeader(run, "Overview", steps.state));
    const all = link(href("alerts", { run: id, state: "all" }), "See all alerts");
    const some = [alertTable(alerts.slice(0, MOST_ALERTS)), alerts.length > MOST_ALERTS && all];
    fill(incidents, alerts.length > 0 && h("section.card", { "aria-label": "Alerts" }, some));
    fill(details, omissions(run), cost(run), processes(run), config(run), attempts(run));
    await map.show(get, run, names, alerts);
    const filters = { rank: page.count("rank"), ...steps.query };
    await Promise.all([
      metrics.guarded(() => showMetrics(get, run, names)),
      flow.guarded(() => showGradientFlow(flow, get, run, names, filters)),
    ]);
  };
}
