// One layer: its range, its histograms, train against eval, and rank by rank.

import { drawHistograms } from "../charts/histograms.js";
import { bandOf, drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { runPath } from "../core/api.js";
import { card, facts, fill, h, link, note } from "../core/dom.js";
import { distinct, FIELDS, fieldsOf, KINDS, kindsIn, layerName } from "../core/format.js";
import { escaped, isInside } from "../core/glob.js";
import { href } from "../core/page.js";
import { alertsOf, alertTable } from "../parts/alerts.js";
import { button, choice, field, labelled, select } from "../parts/controls.js";
import { runHeader, scopeChoices, versionOf } from "../parts/runs.js";

const MARGIN = { l: 64, r: 64 };
const MOST_INSIDE = 12;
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
    const [raised, { items: names }] = await Promise.all([
      alertsOf(get, run),
      read(runPath(id, "names")),
    ]);
    steps.follow([run], raised);
    const alerts = raised.filter((alert) => steps.shows(run, alert));
    fill(header, runHeader(run, "Layer", steps.state));
    const recorded = names.filter((each) => each.kind !== "metric");
    const layers = distinct(recorded, "layer");
    const name = page.value("name") ?? layers.find(Boolean) ?? "";
    // A container without records of its own is shown by the last layer that runs inside it.
    const inner = layers.filter((each) => isInside(each, name));
    const outputs = recorded.filter((x) => x.kind === "output" && inner.includes(x.layer));
    const shown = layers.includes(name) ? name : (outputs.at(-1)?.layer ?? inner.at(-1) ?? name);
    const own = recorded.filter((each) => each.layer === shown);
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
      scopeChoices(page, run, steps),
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
      shown !== name &&
        h("p", "It has no records of its own. The plots are of ", h("code", shown), "."),
      inner.length > 0 && insideOf(id, name, inner, steps.state),
      !own.length && note("Nothing has been recorded of this layer."),
    );
    plots.hidden = !own.length;
    if (!own.length) return;

    const filters = { layer: shown, kind, tensor, rank: page.count("rank"), ...steps.query };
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

    /** The line goes through real records. The band also covers those between, and all ranks'. */
    async function showBands(plot, [middle, low, high]) {
      const matrix = (phase, field, reduce) =>
        read(runPath(id, "matrix"), { ...filters, phase, field, reduce, columns: 400 });
      const ofPhase = (each) =>
        Promise.all([
          read("series", { run: id, ...filters, phase: each, field: middle }),
          matrix(each, low, "min"),
          matrix(each, high, "max"),
        ]);
      const answers = await Promise.all(phases.map(ofPhase));
      if (!plot.isStale(...answers.flat())) return;
      const lines = answers.flatMap(([{ items }, ...ends], at) =>
        items.map((each) => ({ ...each, name: phases[at], band: bandOf(...ends) })),
      );
      await drawLines(plot, lines, { height: 260 });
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

function insideOf(id, name, inner, state) {
  const children = inner
    .slice(0, MOST_INSIDE)
    .map((each) =>
      link(href(runPath(id, "layer"), { name: each, ...state }), each.slice(name.length + 1)),
    );
  const all = link(
    href(runPath(id), { layers: `${escaped(name)}.*`, ...state }),
    `All ${inner.length} in the heatmap`,
  );
  return h("p.row", h("span.faint", "Inside it:"), children, all);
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
