// Runs overlaid or grouped, with their configs' differences and where each parts from the first.

import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { runPath } from "../core/api.js";
import { card, fill, h, link, note, table } from "../core/dom.js";
import { FIELDS, fieldsOf, KINDS, kindsIn, plural, seriesName } from "../core/format.js";
import { adder, choice, field, labelled, remover } from "../parts/controls.js";
import { LayerMap } from "../parts/layer-map.js";
import { drawOverlay, groupsOf, listed } from "../parts/overlay.js";
import { parting, partingOf } from "../parts/parting.js";
import { differingKeys, metricsOf } from "../parts/run-columns.js";
import * as parts from "../parts/runs.js";

const [MOST_RUNS, MOST_METRICS] = [100, 6];
// With more runs, only the chosen one is compared record by record, and configs have a row each.
const FEW_RUNS = 6;
const TOLERANCES = [
  ["0.0001", "0.01%"],
  ["0.01", "1%"],
  ["0.1", "10%"],
  ["0.5", "50%"],
  ["0.9", "90%"],
];
const SMOOTHINGS = [["", "none"], ...[4, 16, 64, 256, 1024].map((n) => [n, `${n} steps`])];
const SCALES = [["", "automatic"], "linear", "log"];

export default function compare(page) {
  const steps = new Steps(page);
  const map = new LayerMap(page, steps);
  const [header, hint, partings, configs] = [
    h("div.row"),
    h("div"),
    h("div", note("Comparing…")),
    h("div"),
  ];
  const [partingTools, metricTools, layerTools, subjectTools] = [1, 2, 3, 4].map(() =>
    h("span.row"),
  );
  const [curves, layers] = [h("div.columns.two"), new Plot(steps, "Layer")];
  // By metric: its plot, and the card around it.
  const plots = new Map();
  const body = [
    h("section.card", h("header", h("h2", "Metrics"), metricTools, axisEnds(page)), curves),
    h(
      "div.columns.two",
      card("Where they first part", [subjectTools, partingTools], partings),
      card("Config differences", null, configs),
    ),
    card("Layer", layerTools, layers.element),
    card("Layers", map.tools, map.element),
  ];
  page.show("Compare", header, hint, ...body);

  async function showMetrics(get, runs, signals, look) {
    const logged = metricsOf(runs);
    const options = [...new Set([...logged, ...signals])];
    const asked = page.values("metric");
    const chosen = (asked.length ? asked.filter(Boolean) : usualMetrics(logged)).slice(
      0,
      MOST_METRICS,
    );
    const keys = differingKeys(runs);
    fill(
      metricTools,
      chosen.length < MOST_METRICS && adder(page, "metric", "Metric", options, chosen),
      choice(page, "group", "Group by", [["", "nothing"], ...keys]),
      choice(page, "smooth", "Smooth over", SMOOTHINGS),
      choice(page, "axis", "Axis", SCALES),
    );
    for (const [name, { element }] of plots) if (!chosen.includes(name)) element.hidden = true;
    const ends = ["low", "high"].map((name) =>
      page.value(name) ? Number(page.value(name)) : null,
    );
    const drawing = chosen.map((tensor, order) => {
      if (!plots.has(tensor)) {
        const [plot, title] = [new Plot(steps, tensor), h("h3.row")];
        plots.set(tensor, {
          plot,
          title,
          element: curves.appendChild(h("div", title, plot.element)),
        });
      }
      const { plot, title, element } = plots.get(tensor);
      [element.hidden, element.style.order] = [false, order];
      fill(title, tensor, remover(page, "metric", tensor, chosen));
      return { plot, filters: { layer: "", tensor } };
    });
    const own = { ...look, ends: ends.map((end) => (Number.isFinite(end) ? end : null)) };
    await Promise.all(
      drawing.map(({ plot, filters }) => plot.guarded(() => drawOverlay(plot, get, filters, own))),
    );
  }

  async function showLayer(get, names, found, look) {
    const kinds = kindsIn(names);
    if (!kinds.length) return layers.say("No layer has been recorded.");
    const kind = page.among("of", kinds.includes(found?.kind) ? [found.kind, ...kinds] : kinds);
    const options = new Map();
    for (const each of names.filter((name) => name.kind === kind))
      if (!options.has(seriesName(each))) options.set(seriesName(each), each);
    const labels = [...options.keys()];
    const label = page.among(
      "layer",
      found?.kind === kind ? [seriesName(found), ...labels] : labels,
    );
    const statistic = page.among("statistic", fieldsOf(kind));
    fill(
      layerTools,
      choice(page, "of", "Of", labelled(kinds, KINDS), kind),
      choice(page, "layer", "In", labels, label),
      choice(page, "statistic", "Show", labelled(fieldsOf(kind), FIELDS), statistic),
    );
    await drawOverlay(layers, get, { ...options.get(label), field: statistic }, look);
  }

  return async (get) => {
    const asked = [...new Set(page.values("run").filter(Boolean))];
    const ids = asked.slice(0, MOST_RUNS);
    const { items } = ids.length ? await get("runs", { id: ids, details: true }) : { items: [] };
    const runs = ids.flatMap((id) => items.find((run) => run.id === id) ?? []);
    const { items: recent } = await get("runs", { project: runs[0]?.project, limit: 100 }, 0);
    const key = page.among("group", ["", ...differingKeys(runs)]);
    const groups = groupsOf(runs, key);
    const chips = groups.flatMap((group) => group.runs.map((run) => chip(page, run, group, asked)));
    const adding =
      ids.length < MOST_RUNS && adder(page, "run", "Run", parts.runOptions(recent), asked);
    fill(
      header,
      h("h1", `Compare ${plural(runs.length, "run")}`),
      adding,
      h("div.row.whole.chips", chips),
    );
    const gone = ids.filter((id) => !runs.some((run) => run.id === id));
    const remarks = [
      gone.length > 0 && h("p.warning", `Left out, since there is no such run: ${listed(gone)}.`),
      asked.length > MOST_RUNS &&
        h("p.warning", `These are the first ${MOST_RUNS} of ${plural(asked.length, "run")}.`),
      runs.length < 2 &&
        note("Add a run to compare with, or pick some among ", link("#/", "the runs"), "."),
    ];
    fill(hint, remarks.some(Boolean) && h("section.card", remarks));
    for (const part of body) part.hidden = runs.length < 2;
    if (runs.length < 2) return;

    const [first, ...others] = runs;
    const subject = others.find((run) => run.id === page.value("subject")) ?? others[0];
    const tolerance = page.among(
      "tolerance",
      TOLERANCES.map(([value]) => value),
    );
    const smooth = page.count("smooth") ?? 0;
    const look = {
      steps,
      groups,
      isGrouped: key !== "",
      smooth,
      scale: page.among("axis", ["", "linear", "log"]),
    };
    steps.follow(runs);
    fill(configs, configTable(runs));
    fill(partingTools, choice(page, "tolerance", "By more than", TOLERANCES, tolerance));
    fill(subjectTools, choice(page, "subject", "Of the run", parts.runOptions(others), subject.id));
    const namesOf = async (run) =>
      (await get(runPath(run.id, "names"), {}, parts.versionOf(run))).items;
    const [own, theirs] = await Promise.all([subject, first].map(namesOf));
    const signals = [...own, ...theirs]
      .filter((x) => x.kind === "signal" && !x.layer)
      .map((x) => x.tensor);
    await showMetrics(get, runs, signals, look);

    const diffs = new Map();
    for (const run of runs.length > FEW_RUNS ? [subject] : others)
      diffs.set(
        run,
        await get("diff", { a: first.id, b: run.id, tolerance }, parts.versionOf(first, run)),
      );
    fill(
      partings,
      [...diffs].map(([run, diff]) => parting(first, run, diff)),
    );
    const found = partingOf(diffs.get(subject));
    const onset = found && { since: found.step, severity: "info", rule: "they part" };
    const marks = found ? [{ ...onset, layer: found.kind === "metric" ? null : found.layer }] : [];
    steps.follow(runs, marks);
    const detailed = await get(runPath(subject.id), {}, parts.versionOf(subject));
    await Promise.all([
      showMetrics(get, runs, signals, look),
      layers.guarded(() => showLayer(get, [...theirs, ...own], found, look)),
      map.show(get, detailed, own, marks, { other: first, shade: "run" }),
    ]);
  };
}

/** The loss in training, and beside it that in validation. */
function usualMetrics(logged) {
  const main = parts.mainMetric(logged) ?? logged[0];
  const heldOut = logged.find(
    (name) => name !== main && /(val|eval).*loss|loss.*(val|eval)/i.test(name),
  );
  return [main, heldOut].filter((name) => name !== undefined);
}

function axisEnds(page) {
  const end = (name, label) => {
    const onchange = (event) => page.set({ [name]: event.target.value || null });
    return field(
      label,
      h("input.short", { type: "number", step: "any", value: page.value(name), onchange }),
    );
  };
  return h("span.row", end("low", "From"), end("high", "To"));
}

function chip(page, run, { colour }, ids) {
  return h(
    "span.field",
    h("b", { style: `color: ${colour}` }, "●"),
    parts.runLink(run),
    run.state !== "finished" && parts.stateBadge(run),
    remover(page, "run", run.id, ids, run.name),
  );
}

function configTable(runs) {
  const configs = runs.map((run) => new Map(parts.flattened(run.config)));
  const keys = differingKeys(runs);
  if (!keys.length) return note("Their configs are the same.");
  const cell = (config, key) => config.get(key) ?? h("span.faint", "not set");
  const names = groupsOf(runs, null).map((group) => group.name);
  if (runs.length > FEW_RUNS) {
    const rows = configs.map((config, at) => [names[at], ...keys.map((key) => cell(config, key))]);
    return h("div.tall", table(["Run", ...keys], rows));
  }
  return table(
    ["Key", ...names],
    keys.sort().map((key) => [h("code", key), ...configs.map((x) => cell(x, key))]),
  );
}
