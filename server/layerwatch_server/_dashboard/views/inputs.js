// What goes into the model against its baseline, and the batches or requests that stand out.

import { runPath, send } from "../core/api.js";
import { card, facts, fill, h, link, note, table } from "../core/dom.js";
import { count, number, plural, seriesName } from "../core/format.js";
import { href } from "../core/page.js";
import { colours } from "../core/theme.js";
import { drawLines } from "../charts/lines.js";
import { Plot, axis, colourBar, colourScale } from "../charts/plot.js";
import { Steps, columnsOf } from "../charts/steps.js";
import { alertTable, alertsOf } from "../parts/alerts.js";
import { choice, form } from "../parts/controls.js";
import { FEATURES, drawFeature } from "../parts/input-feature.js";
import { rankOptions, runHeader, versionOf } from "../parts/runs.js";
import { tableCard } from "../parts/tables.js";

const MARGIN = { l: 64, r: 64 };
const MOST_LISTED = 8;
const MOST_CALLS = 1000;
const MOST_FEATURES = 24;
const DEVIATIONS = 6;

export default function inputs(page, id) {
  const steps = new Steps(page);
  const [header, about, tables, odd] = [h("div"), h("section.card"), h("div.stack"), h("div.stack")];
  const actions = form(
    "form.row.actions.changes",
    async ({ action }) => {
      await send("POST", runPath(id, "baseline"), { action });
      page.refresh();
    },
    h("button", { name: "action", value: "accept" }, "Accept as the new normal"),
    h("button", { name: "action", value: "pin" }, "Pin the baseline"),
  );
  actions.hidden = true;
  const scores = new Plot(steps, "Distance from the baseline", MARGIN);
  const pattern = new Plot(steps, "Regions", { ...MARGIN, t: 8 });
  const features = Object.entries(FEATURES).map(([name, title]) => [name, new Plot(steps, title)]);
  const plots = h(
    "div.columns.two",
    card("Distance from the baseline", null, scores.element),
    card(
      "Regions",
      h("span.faint", "Each part of an item, in deviations from the baseline."),
      pattern.element,
    ),
  );
  const details = h(
    "div.columns",
    features.map(([name, plot]) => card(FEATURES[name], null, plot.element)),
  );
  page.show("Inputs", header, about, actions, tables, plots, odd, details);

  return async (get) => {
    const run = await get(runPath(id));
    const read = (rest, query) => get(runPath(id, rest), query, versionOf(run));
    const kinds = run.mode === "serve" ? ["input", "output"] : ["input"];
    const kind = page.among("kind", kinds);
    const alerts = (await alertsOf(get, run)).filter(
      (alert) => alert.layer === "" || run.mode === "serve",
    );
    page.title = `Inputs · ${run.name}`;
    steps.follow([run], alerts);
    fill(header, runHeader(run, "Inputs", steps.state));
    const { items } = await read("inputs", { kind, rank: page.count("rank"), ...steps.query });
    const query = { rank: page.count("rank"), limit: MOST_FEATURES, ...steps.query };
    const profiled = (await read("inputs/tables", query)).items;
    const isOfKind = (each) => ["columns", "channels"].includes(each.kind) === (kind === "input");
    const shown = profiled.filter((each) => isOfKind(each) || each.kind === "scores");
    fill(tables, shown.map(tableCard));
    tables.hidden = !shown.length;
    actions.hidden = run.state !== "running";
    const labels = items.map(seriesName);
    const input = items[labels.indexOf(page.among("tensor", labels))];
    const tools = [
      choice(page, "kind", "Kind", kinds, kind),
      choice(page, "tensor", "Tensor", labels),
      choice(page, "rank", "Rank", rankOptions(run)),
      steps.buttons(),
    ];
    fill(
      about,
      h("header", h("h2", input ? seriesName(input) : "Inputs"), tools),
      input && description(run, input),
      !input && !shown.length && note("No finite input has been recorded in these steps."),
      alerts.length > 0 && alertTable(alerts.slice(0, MOST_LISTED)),
    );
    details.hidden = !input;
    // A table has no regions.
    plots.hidden = !input || shown.some((x) => x.kind === "columns" && x.tensor === input.tensor);
    const calls = run.mode === "serve" ? await oddCalls(read, steps.range) : [];
    fill(odd, run.mode === "serve" ? requests(calls) : input && batches(id, input));
    if (!input || !scores.isStale(input)) return;
    await Promise.all([
      !plots.hidden && drawScores(scores, input),
      !plots.hidden && drawPattern(pattern, input),
      ...features.map(([name, plot]) => drawFeature(plot, input, name)),
    ]);
  };
}

function description(run, input) {
  const source = input.baseline_run;
  const baseline =
    source === run.id
      ? "this run's first calls"
      : source === null
        ? "none yet: there are too few calls"
        : link(href(runPath(source, "inputs")), `run ${source}`);
  const form = `${input.dtype} [${input.shape.join(", ")}]`;
  return facts([
    ["form", form],
    ["calls", count(input.calls)],
    ["baseline", baseline],
  ]);
}

function drawScores(plot, input) {
  if (input.baseline_run === null) return plot.say("There is no baseline yet.");
  const line = { ...input, name: "the farthest call", values: input.scores };
  return drawLines(plot, [line], { levels: [{ name: "odd from here", value: 1 }] });
}

function drawPattern(plot, input) {
  if (!input.pattern.length) return plot.say("There is no baseline yet.");
  const { edges, places } = columnsOf(input);
  const z = input.pattern.map((values) => {
    const row = Array(edges.length - 1).fill(null);
    values.forEach((value, at) => (row[places[at]] = value));
    return row;
  });
  const colouring = {
    zmin: -DEVIATIONS,
    zmax: DEVIATIONS,
    colorscale: colourScale(colours("diverging")),
  };
  const hovertemplate = "region %{y}: %{z:.2~f}<extra></extra>";
  const trace = {
    type: "heatmap",
    x: edges,
    z,
    ...colouring,
    colorbar: colourBar(),
    hovertemplate,
  };
  return plot.draw([trace], { yaxis: axis({ autorange: "reversed", showgrid: false }) });
}

function batches(id, input) {
  const rows = input.odd.slice(0, MOST_LISTED).map((each) => {
    const around = { from: Math.max(each.step - 30, 0), to: each.step + 30 };
    return [
      link(href(runPath(id), around), count(each.step)),
      number(each.score),
      `It is ${each.message}.`,
    ];
  });
  return listCard("Odd batches", ["Step", "Distance", "How"], rows, input.odd_count);
}

async function oddCalls(read, [from, to]) {
  const reason = ["non-finite", "odd", "unfamiliar"];
  const query = { min_step: from, max_step: to, reason, limit: MOST_CALLS };
  return (await read("calls", query)).items;
}

function requests(calls) {
  const unfamiliar = calls.filter((call) => call.reason === "unfamiliar");
  const others = calls.filter((call) => call.reason !== "unfamiliar");
  return [
    requestCard("Odd requests", "Distance", others),
    unfamiliar.length > 0 && requestCard("Unfamiliar to the model", "Score", unfamiliar),
  ];
}

function requestCard(title, measure, calls) {
  const summary = (each) =>
    `${seriesName(each)}: mean ${number(each.mean)}, from ${number(each.min)} to ${number(each.max)}` +
    (each.nans + each.infs ? `, ${count(each.nans + each.infs)} not finite` : "");
  const rows = calls
    .slice(0, MOST_LISTED)
    .map((call) => [
      call.label ?? h("span.faint", "no label"),
      count(call.number),
      count(call.step),
      call.score === null ? "not finite" : number(call.score),
      call.tensors.map((each) => h("div", summary(each))),
    ]);
  return listCard(title, ["Label", "Call", "Window", measure, "Tensors"], rows, calls.length);
}

function listCard(title, headings, rows, total) {
  return card(
    title,
    total > rows.length &&
      h("span.faint", `The first of ${plural(total, "call")}. Zoom in to see others.`),
    rows.length ? table(headings, rows) : note("None stands out in these steps."),
  );
}
