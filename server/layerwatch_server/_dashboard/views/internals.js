// Attention's entropy and logits by layer, and each router's load by expert.

import { Heatmap, WIDE_MARGIN } from "../charts/heatmap.js";
import { bandOf, drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { byValue } from "../charts/shading.js";
import { Steps } from "../charts/steps.js";
import { runPath } from "../core/api.js";
import { card, fill, h, note } from "../core/dom.js";
import { distinct, naturally } from "../core/format.js";
import { alertsOf } from "../parts/alerts.js";
import { choice } from "../parts/controls.js";
import { layerHref, runHeader, scopeChoices, versionOf } from "../parts/runs.js";

const LOAD = "expert_load";
// Each one's signal, title, field and meaning.
const MAPS = [
  ["attention_entropy", "Attention's entropy", "min", "The least among the heads, in nats."],
  ["attention_logit", "Attention's logits", "max", "The greatest among the heads."],
  [LOAD, "The busiest expert", "max", "Its share of the tokens, at each router."],
];

export default function internals(page, id) {
  const steps = new Steps(page);
  const [header, scope, nothing, routers] = [h("div"), h("div.row"), h("div"), h("span.row")];
  const maps = MAPS.map(([, title]) => new Heatmap(page, steps, title, true));
  const cards = MAPS.map(([, title, , about], at) =>
    card(title, h("span.faint", about), maps[at].element),
  );
  const experts = new Heatmap(page, steps, "Load by expert", true);
  const spread = new Plot(steps, "Spread of the load", WIDE_MARGIN);
  const expertCard = card("Load by expert", routers, experts.element, spread.element);
  for (const each of [...cards, expertCard]) each.hidden = true;
  page.show("Attention and experts", header, scope, nothing, ...cards, expertCard);

  return async (get) => {
    const run = await get(runPath(id));
    const read = (rest, query) => get(runPath(id, rest), query, versionOf(run));
    const [raised, { items: names }] = await Promise.all([
      alertsOf(get, run),
      read("names", { kind: "signal" }),
    ]);
    steps.follow([run], raised);
    const alerts = raised.filter((alert) => steps.shows(run, alert));
    page.title = `Attention and experts · ${run.name}`;
    fill(header, runHeader(run, "Attention and experts", steps.state));
    fill(scope, scopeChoices(page, run, steps), steps.buttons());
    const query = {
      kind: "signal",
      rank: page.count("rank"),
      columns: 400,
      digits: 4,
      ...steps.query,
    };
    const hrefOf = (row) => layerHref(id, row, steps.state);
    const plain = (matrix) => ({ matrix, sources: [], shade: () => byValue(matrix, "mean") });

    const drawing = MAPS.map(([tensor, , field], at) => {
      cards[at].hidden = !names.some((name) => name.tensor === tensor);
      const load = async () =>
        plain(byLayer(await read("matrix", { ...query, tensor, field, reduce: field })));
      return cards[at].hidden || maps[at].show(alerts, hrefOf, load);
    });
    const none = "This run has no signals of attention or experts. A compiled model has none.";
    fill(nothing, cards.every((each) => each.hidden) && h("section.card", note(none)));

    const layers = distinct(
      names.filter((name) => name.tensor === LOAD),
      "layer",
    );
    const layer = page.among("router", layers);
    expertCard.hidden = !layers.length;
    fill(
      routers,
      choice(page, "router", "Router", layers, layer),
      h("span.faint", "Each one's share of the tokens."),
    );
    if (layers.length) {
      const ofRouter = (more) => read("matrix", { ...query, layer, ...more });
      drawing.push(
        experts.show([], hrefOf, async () =>
          plain(byExpert(await ofRouter({ field: "mean", reduce: "max" }))),
        ),
      );
      const ends = await Promise.all(
        ["min", "max"].map((field) => ofRouter({ tensor: LOAD, field, reduce: field })),
      );
      const band = bandOf(...ends);
      const line = {
        ...band,
        values: band.high,
        nonfinite: [],
        name: "from the idlest to the busiest",
      };
      if (spread.isStale(...ends))
        drawing.push(drawLines(spread, [line], { height: 150, scale: "linear" }));
    }
    await Promise.all(drawing);
  };
}

// The same answer must give the same object, or its plot would be drawn again at each refresh.
function remembered(make) {
  const made = new WeakMap();
  return (matrix) => made.get(matrix) ?? made.set(matrix, make(matrix)).get(matrix);
}

const byLayer = remembered((matrix) => ({
  ...matrix,
  rows: matrix.rows.map((row) => ({ ...row, label: row.layer })),
}));

const byExpert = remembered((matrix) => {
  const own = [...matrix.rows.keys()].filter((at) => matrix.rows[at].tensor.startsWith(`${LOAD}.`));
  own.sort((a, b) => naturally(matrix.rows[a].tensor, matrix.rows[b].tensor));
  const [rows, values, nonfinite, incomplete] = ["rows", "values", "nonfinite", "incomplete"].map(
    (name) => own.map((at) => matrix[name][at]),
  );
  const labelled = rows.map((row) => ({ ...row, label: `expert ${row.tensor.split(".")[1]}` }));
  return {
    ...matrix,
    steps: own.length ? matrix.steps : [],
    rows: labelled,
    ranks: null,
    values,
    nonfinite,
    incomplete,
  };
});
