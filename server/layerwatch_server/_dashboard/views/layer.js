// One layer: its range, its histograms, train against eval, and rank by rank.

import { runPath } from "../core/api.js";
import { card, facts, fill, h, note } from "../core/dom.js";
import { FIELDS, KINDS, distinct, fieldsOf, kindsIn, layerName } from "../core/format.js";
import { drawHistograms } from "../charts/histograms.js";
import { bandOf, drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { alertTable, alertsOf } from "../parts/alerts.js";
import { button, choice, field, labelled, select } from "../parts/controls.js";
import { rankOptions, runHeader, versionOf } from "../parts/runs.js";

const MARGIN = { l: 64, r: 64 };
const BINS = [
  ["", "even"],
  ["log", "logarithmic"],
];

export default function layer(page, id) {
  const steps = new Steps(page);
  const [header, about, fieldTools, binTools] = [
    h("div"),
    h("section.card"),
    h("span.row"),
    h("span.row"),
  ];
  const [range, statistic, histograms, ranks] = ["Range", "Statistic", "Histograms", "Ranks"].map(
    (label) => new Plot(steps, label, MARGIN),
  );
  const histogramCard = card("Histograms", binTools, histograms.element);
  const rankCard = card("Rank by rank", null, ranks.element);
  const plots = h(
    "div.columns.two",
    card("Mean, with minimum and maximum", null, range.element),
    card("Train against eval", fieldTools, statistic.element),
    histogramCard,
    rankCard,
  );
  rankCard.hidden = true;
  page.show("Layer", header, about, plots);

  return async (get) => {
    const run = await get(runPath(id));
    const read = (path, query) => get(path, query, versionOf(run));
    const [alerts, { items: names }] = await Promise.all([
      alertsOf(get, run),
      read(runPath(id, "names")),
    ]);
    steps.follow([run], alerts);
    fill(header, runHeader(run, "Layer", steps.state));
    const recorded = names.filter((each) => each.kind !== "metric");
    const layers = distinct(recorded, "layer");
    const name = page.value("name") ?? layers.find(Boolean) ?? "";
    const own = recorded.filter((each) => each.layer === name);
    const kind = page.among("kind", kindsIn(own));
    const tensors = distinct(
      own.filter((each) => each.kind === kind),
      "tensor",
    );
    const tensor = page.among("tensor", tensors);
    const move = (by) => () => {
      const current = page.value("name", name);
      page.set({ name: layers[layers.indexOf(current) + by] ?? current });
    };
    Object.assign(page.keys, { j: move(1), k: move(-1) });
    const onchange = (event) => page.set({ name: event.target.value });
    const options = [...new Set([...layers, name])].map((each) => [each, layerName(each)]);
    const tools = [
      field("Layer", select(options, name, { onchange, "data-key": "name" })),
      button("↑", () => page.keys.k(), { "aria-label": "Previous layer" }),
      button("↓", () => page.keys.j(), { "aria-label": "Next layer" }),
      choice(page, "kind", "Kind", labelled(kindsIn(own), KINDS), kind),
      choice(page, "tensor", "Tensor", tensors, tensor),
      choice(page, "rank", "Rank", [["", "all"], ...rankOptions(run)]),
      steps.buttons(),
    ];
    const { items: modules } = await read(runPath(id, "layers"), { limit: 10_000 });
    const module = modules.find((each) => each.name === name);
    const caused = alerts.filter((alert) => alert.layer === name);
    page.title = `${layerName(name)} · ${run.name}`;
    fill(
      about,
      h("header", h("h2", layerName(name)), tools),
      module && description(module),
      caused.length > 0 && alertTable(caused),
      !own.length && note("Nothing has been recorded of this layer."),
    );
    plots.hidden = !own.length;
    if (!own.length) return;

    const filters = { layer: name, kind, tensor, rank: page.count("rank"), ...steps.query };
    const phases = distinct(
      own.filter((each) => each.kind === kind && each.tensor === tensor),
      "phase",
    );
    phases.sort().reverse();
    const chosen = page.among("field", fieldsOf(kind));
    const phase = page.among("phase", phases);
    fill(fieldTools, choice(page, "field", "Statistic", labelled(fieldsOf(kind), FIELDS), chosen));
    fill(
      binTools,
      choice(page, "bins", "Bins", BINS),
      choice(page, "phase", "Phase", phases, phase),
    );
    rankCard.hidden = run.world_size < 2;
    histogramCard.classList.toggle("whole", rankCard.hidden);

    async function showBands(plot, [middle, low, high]) {
      const matrix = (phase, field, reduce) =>
        read(runPath(id, "matrix"), { ...filters, phase, field, reduce, columns: 400 });
      const ofPhase = (each) =>
        Promise.all([
          matrix(each, middle, "mean"),
          matrix(each, low, "min"),
          matrix(each, high, "max"),
        ]);
      const answers = await Promise.all(phases.map(ofPhase));
      if (!plot.isStale(...answers.flat())) return;
      await drawLines(
        plot,
        phases.map((each, at) => bandOf(each, ...answers[at])),
        { height: 260 },
      );
    }

    async function showHistograms() {
      const answer = await read(runPath(id, "histograms"), { ...filters, phase });
      if (!histograms.isStale(answer, page.value("bins"))) return;
      await drawHistograms(histograms, answer, page.value("bins") === "log");
    }

    async function showRanks() {
      const query = {
        run: id,
        ...filters,
        phase,
        field: chosen,
        rank: null,
        by_rank: true,
        points: 300,
      };
      const answer = await read("series", query);
      if (!ranks.isStale(answer)) return;
      const lines = answer.items.map((each) => ({ ...each, name: `rank ${each.rank}` }));
      await drawLines(ranks, lines, { height: 300 });
    }

    await Promise.all([
      range.guarded(() => showBands(range, ["mean", "min", "max"])),
      statistic.guarded(() => showBands(statistic, [chosen, chosen, chosen])),
      histograms.guarded(showHistograms),
      rankCard.hidden || ranks.guarded(showRanks),
    ]);
  };
}

function description(module) {
  const shaped = ({ dtype, shape }) => `${dtype} [${(shape ?? ["?"]).join(", ")}]`;
  const state = (each) =>
    !each.trainable ? ", frozen" : each.in_optimizer ? "" : ", in no optimizer";
  return facts([
    ["type", module.type],
    ["takes", module.inputs.map(shaped).join("; ")],
    ["gives", module.outputs.map(shaped).join("; ")],
    ...module.parameters.map((each) => [each.name, shaped(each) + state(each)]),
  ]);
}
