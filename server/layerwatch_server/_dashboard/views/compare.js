// Runs overlaid, with their configs' differences and where each first parts from the first.

import { runPath } from "../core/api.js";
import { card, fill, h, link, note, table } from "../core/dom.js";
import {
  FIELDS,
  KINDS,
  count,
  fieldsOf,
  kindsIn,
  layerName,
  number,
  plural,
  seriesName,
} from "../core/format.js";
import { colours } from "../core/theme.js";
import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { button, choice, field, labelled, select } from "../parts/controls.js";
import { LayerMap } from "../parts/layer-map.js";
import * as parts from "../parts/runs.js";

const MOST_RUNS = 16;
const TOLERANCES = [
  ["0.0001", "0.01%"],
  ["0.01", "1%"],
  ["0.1", "10%"],
  ["0.5", "50%"],
  ["0.9", "90%"],
];

export default function compare(page) {
  const steps = new Steps(page);
  const map = new LayerMap(page, steps);
  const [header, partings, configs] = [h("div.row"), h("div", note("Comparing…")), h("div")];
  const [partingTools, metricTools, layerTools, subjectTools] = [1, 2, 3, 4].map(() =>
    h("span.row"),
  );
  const [metrics, layers] = [new Plot(steps, "Metric"), new Plot(steps, "Layer")];
  const mapCard = card("Layers", [subjectTools, ...map.tools], map.element);
  const partingCard = card("Where they first part", partingTools, partings);
  const body = [
    h("div.columns.two", partingCard, card("Config differences", null, configs)),
    h(
      "div.columns.two",
      card("Metric", metricTools, metrics.element),
      card("Layer", layerTools, layers.element),
    ),
    mapCard,
  ];
  const hint = h("div");
  page.show("Compare", header, hint, ...body);

  async function overlay(plot, get, runs, filters) {
    const query = { run: runs.map((run) => run.id), ...filters, ...steps.query };
    const answer = await get("series", query, parts.versionOf(...runs));
    if (!plot.isStale(answer)) return;
    const lines = runs.flatMap((run, at) =>
      answer.items
        .filter((each) => each.run_id === run.id)
        .map((each) => ({ ...each, ...styleOf(runs, at) })),
    );
    await drawLines(plot, lines, { height: 280 });
  }

  async function showMetric(get, runs, names) {
    const curves = parts.curvesIn(names);
    const logged = [...curves.keys()];
    if (!logged.length) return metrics.say("These runs have logged nothing.");
    const tensor = page.among("metric", [parts.mainMetric(logged) ?? logged[0], ...logged]);
    fill(metricTools, choice(page, "metric", "Metric", logged, tensor));
    await overlay(metrics, get, runs, curves.get(tensor));
  }

  async function showLayer(get, runs, names, parting) {
    const kinds = kindsIn(names);
    if (!kinds.length) return layers.say("No layer has been recorded.");
    const kind = page.among("of", kinds.includes(parting?.kind) ? [parting.kind, ...kinds] : kinds);
    const options = new Map(
      names
        .filter((each) => each.kind === kind)
        .map((each) => [seriesName(each), each])
        .reverse(),
    );
    const labels = [...options.keys()].reverse();
    const label = page.among(
      "layer",
      parting?.kind === kind ? [seriesName(parting), ...labels] : labels,
    );
    const statistic = page.among("statistic", fieldsOf(kind));
    fill(
      layerTools,
      choice(page, "of", "Of", labelled(kinds, KINDS), kind),
      choice(page, "layer", "In", labels, label),
      choice(page, "statistic", "Show", labelled(fieldsOf(kind), FIELDS), statistic),
    );
    await overlay(layers, get, runs, { ...options.get(label), field: statistic });
  }

  return async (get) => {
    const ids = [...new Set(page.values("run"))].slice(0, MOST_RUNS);
    const runs = await Promise.all(ids.map((id) => get(runPath(id))));
    const { items: recent } = await get("runs", { project: runs[0]?.project, limit: 100 }, 0);
    fill(
      header,
      h("h1", "Compare"),
      runs.map((_, at) => chip(page, runs, at)),
      adder(page, recent, ids),
    );
    fill(
      hint,
      runs.length < 2 &&
        h(
          "section.card",
          note("Add a run to compare with, or pick some among ", link("#/", "the runs"), "."),
        ),
    );
    for (const part of body) part.hidden = runs.length < 2;
    if (runs.length < 2) return;

    const [first, ...others] = runs;
    const subject = runs[ids.indexOf(page.among("subject", ids.slice(1)))];
    const tolerance = page.among(
      "tolerance",
      TOLERANCES.map(([value]) => value),
    );
    steps.follow(runs);
    fill(configs, configTable(runs));
    fill(partingTools, choice(page, "tolerance", "By more than", TOLERANCES, tolerance));
    fill(subjectTools, choice(page, "subject", "Run", parts.runOptions(others), subject.id));
    const namesOf = async (run) =>
      (await get(runPath(run.id, "names"), {}, parts.versionOf(run))).items;
    const names = await Promise.all(runs.map(namesOf));
    await metrics.guarded(() => showMetric(get, runs, names.flat()));
    const diffs = [];
    for (const run of others) {
      diffs.push(
        await get("diff", { a: first.id, b: run.id, tolerance }, parts.versionOf(first, run)),
      );
    }
    fill(
      partings,
      others.map((run, at) => parting(first, run, diffs[at])),
    );
    const found = diffs[others.indexOf(subject)].first_difference;
    const onset = found && { since: found.step, severity: "info", rule: "first difference" };
    const marks = found ? [{ ...onset, layer: found.kind === "metric" ? null : found.layer }] : [];
    steps.follow(runs, marks);
    await Promise.all([
      metrics.guarded(() => showMetric(get, runs, names.flat())),
      layers.guarded(() => showLayer(get, runs, names.flat(), found)),
      map.show(get, subject, names[runs.indexOf(subject)], marks, { other: first, shade: "run" }),
    ]);
  };
}

function styleOf(runs, at) {
  const palette = colours("lines");
  const { id, name } = runs[at];
  const isShared = runs.some((other) => other.id !== id && other.name === name);
  const dash = at < palette.length ? "solid" : "dash";
  return {
    name: isShared ? `${name} (${id.slice(0, 6)})` : name,
    colour: palette[at % palette.length],
    dash,
  };
}

function chip(page, runs, at) {
  const run = runs[at];
  const remove = () => page.set({ run: page.values("run").filter((id) => id !== run.id) });
  return h(
    "span.field",
    h("b", { style: `color: ${styleOf(runs, at).colour}` }, "●"),
    parts.runLink(run),
    parts.stateBadge(run),
    button("×", remove, { "aria-label": `Remove ${run.name}` }),
  );
}

function adder(page, recent, ids) {
  const options = parts.runOptions(recent.filter((run) => !ids.includes(run.id)));
  const onchange = (event) => page.set({ run: [...page.values("run"), event.target.value] });
  const picker = select([["", "a run…"], ...options], "", { onchange, "data-key": "add" });
  return options.length > 0 && ids.length < MOST_RUNS && field("Add", picker);
}

function configTable(runs) {
  const configs = runs.map((run) => new Map(parts.flattened(run.config)));
  const keys = [...new Set(configs.flatMap((config) => [...config.keys()]))].sort();
  const rows = keys
    .filter((key) => configs.some((config) => config.get(key) !== configs[0].get(key)))
    .map((key) => [
      h("code", key),
      ...configs.map((config) => config.get(key) ?? h("span.faint", "not set")),
    ]);
  const names = runs.map((_, at) => styleOf(runs, at).name);
  return rows.length ? table(["Key", ...names], rows) : note("Their configs are the same.");
}

function parting(first, run, diff) {
  const found = diff.first_difference;
  const alone = [
    [first, diff.layers_only_in_a],
    [run, diff.layers_only_in_b],
  ].map(
    ([of, layers]) =>
      layers.length > 0 &&
      ` Only ${of.name} has ${layerName(layers[0])}${layers.length > 1 ? ` and ${count(layers.length - 1)} more` : ""}.`,
  );
  const name = h("b", run.name);
  if (!found && !diff.compared)
    return h("p", name, ` has no record in common with ${first.name}.`, alone);
  if (!found)
    return h(
      "p",
      name,
      ` agrees with ${first.name} in all ${plural(diff.compared, "record")} that both have.`,
      alone,
    );
  const where =
    found.kind === "metric"
      ? h("code", found.tensor)
      : [
          link(parts.layerHref(run.id, found), seriesName(found)),
          ` (${KINDS[found.kind]}, ${FIELDS[found.field]})`,
        ];
  const values = `: ${number(found.b, 5)} against ${number(found.a, 5)}.`;
  return h(
    "p",
    name,
    ` parts from ${first.name} at `,
    h("b", `step ${count(found.step)}`),
    ", in ",
    where,
    values,
    alone,
  );
}
