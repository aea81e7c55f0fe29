// What goes into the model against its baseline, and the batches or requests that stand out.

import { columnsOf } from "../charts/columns.js";
import { drawLines } from "../charts/lines.js";
import { axis, colourBar, colourScale, Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { runPath, send } from "../core/api.js";
import { card, facts, fill, h, link, note, table } from "../core/dom.js";
import { count, number, seriesName } from "../core/format.js";
import { href } from "../core/page.js";
import { colours } from "../core/theme.js";
import { alertsOf, alertTable } from "../parts/alerts.js";
import { button, choice, form, writing } from "../parts/controls.js";
import { drawFeature, FEATURES } from "../parts/input-feature.js";
import { rankOptions, runHeader, versionOf } from "../parts/runs.js";
import { tableCard } from "../parts/tables.js";

const MARGIN = { l: 64, r: 64 };
const MOST_LISTED = 8;
const MOST_CALLS = 1000;
const ODD_REASONS = ["non-finite", "odd", "unfamiliar"];
const MOST_FEATURES = 24;
const DEVIATIONS = 6;

export default function inputs(page, id) {
  const steps = new Steps(page);
  const [header, about, tables, odd] = [
    h("div"),
    h("section.card"),
    h("div.stack"),
    h("div.stack"),
  ];
  const actions = writing(
    form(
      "form.row",
      async ({ action }) => {
        await send("POST", runPath(id, "baseline"), { action });
        page.refresh();
      },
      h("button", { name: "action", value: "accept" }, "Accept as the new normal"),
      h("button", { name: "action", value: "pin" }, "Pin the baseline"),
    ),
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
    const raised = (await alertsOf(get, run)).filter(
      (alert) => alert.layer === "" || run.mode === "serve",
    );
    page.title = `Inputs · ${run.name}`;
    steps.follow([run], raised);
    const alerts = raised.filter((alert) => steps.shows(run, alert));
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
      alerts.length > MOST_LISTED &&
        link(href("alerts", { run: id, state: "all" }), "See all alerts"),
    );
    details.hidden = !input;
    // A table has no regions.
    plots.hidden = !input || shown.some((x) => x.kind === "columns" && x.tensor === input.tensor);
    const [from, to] = steps.range;
    const kept = { min_step: from, max_step: to, reason: ODD_REASONS, limit: MOST_CALLS };
    if (run.mode === "serve")
      fill(odd, requests(page, await read("calls", kept), plots.hidden ? null : input));
    else fill(odd, input && batches(page, id, input));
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
  const { edges, places } = columnsOf(input, plot.limits);
  const z = input.pattern.map((values) => {
    const row = Array(edges.length - 1).fill(null);
    for (const [at, value] of values.entries()) row[places[at]] = value;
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

function batches(page, id, input) {
  const rows = input.odd.map((each) => {
    const around = { from: Math.max(each.step - 30, 0), to: each.step + 30 };
    return [
      link(href(runPath(id), around), count(each.step)),
      number(each.score),
      `It is ${each.message}.`,
    ];
  });
  return listCard(
    page,
    "Odd batches",
    ["Step", "Distance", "How"],
    rows,
    input.odd_count > rows.length,
  );
}

/** `plotted` is the input whose distances are drawn, which the table must agree with. */
function requests(page, { items, next }, plotted) {
  const distances = new Map(plotted?.odd.map((each) => [each.number, each.score]));
  const distanceOf = (call) => (plotted ? (distances.get(call.number) ?? null) : call.score);
  const unfamiliar = items.filter((call) => call.reason === "unfamiliar");
  const others = items.filter((call) => call.reason !== "unfamiliar");
  const listed = (title, measure, calls, scoreOf) => {
    const rows = calls.map((call) => requestRow(call, scoreOf(call)));
    return listCard(
      page,
      title,
      ["Label", "Call", "Window", measure, "Tensors"],
      rows,
      next !== null,
    );
  };
  return [
    listed("Odd requests", "Distance", others, distanceOf),
    unfamiliar.length > 0 &&
      listed("Unfamiliar to the model", "Score", unfamiliar, (call) => call.score),
  ];
}

function requestRow(call, value) {
  const summary = (each) =>
    `${seriesName(each)}: mean ${number(each.mean)}, from ${number(each.min)} to ${number(each.max)}` +
    (each.nans + each.infs ? `, ${count(each.nans + each.infs)} not finite` : "");
  return [
    call.label ?? h("span.faint", "no label"),
    count(call.number),
    count(call.step),
    call.score === null ? "not finite" : number(value),
    call.tensors.map((each) => h("div", summary(each))),
  ];
}

function listCard(page, title, headings, rows, hasMore) {
  const isWhole = page.value("whole") === title;
  const toggle = () => page.set({ whole: isWhole ? null : title });
  const tools = [
    rows.length > MOST_LISTED &&
      button(isWhole ? "Show fewer" : `Show all ${count(rows.length)}`, toggle, {
        "data-key": title,
      }),
    hasMore && h("span.faint", "There are more in later steps. Zoom in to see those."),
  ];
  const shown = isWhole ? rows : rows.slice(0, MOST_LISTED);
  return card(
    title,
    tools,
    rows.length ? table(headings, shown) : note("None stands out in these steps."),
  );
}
