// The heatmap of a run, with the choice of what it shows.

import { Heatmap } from "../charts/heatmap.js";
import { loadPlotly } from "../charts/plot.js";
import { byHistory, byRun, byValue } from "../charts/shading.js";
import { runPath } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { distinct, FIELDS, fieldsOf, KINDS, kindsIn } from "../core/format.js";
import { amongLayers } from "../core/glob.js";
import { choice, labelled, search } from "./controls.js";
import { layerHref, rankOptions, versionOf } from "./runs.js";

const COLUMNS = 400;
const REDUCTIONS = { extreme: "extreme", min: "least", mean: "mean" };

export class LayerMap {
  #page;
  #steps;
  #heatmap;
  #meaning = h("span.faint.grow");
  #choices = h("span.row");
  #buttons = h("span.row.push");

  constructor(page, steps) {
    this.#page = page;
    this.#steps = steps;
    this.#heatmap = new Heatmap(page, steps);
    const only = search(page, "layers", "Only", "a name or a glob: *.attn");
    this.tools = [this.#meaning, this.#buttons, h("div.row.whole", this.#choices, only)];
    this.element = this.#heatmap.element;
  }

  /** `usual` has the `kind`, `field`, `phase`, `rank` and `shade` to begin with. `other` is a run. */
  async show(get, run, names, alerts, { other = null, hasRanks = true, ...usual } = {}) {
    const page = this.#page;
    const chosen = (name, options) =>
      page.among(name, options.includes(usual[name]) ? [usual[name], ...options] : options);
    const kinds = kindsIn(names);
    const kind = chosen("kind", kinds) ?? "output";
    const field = chosen("field", fieldsOf(kind));
    const phases = distinct(
      names.filter((name) => name.kind === kind),
      "phase",
    )
      .sort()
      .reverse();
    const phase = chosen("phase", phases);
    const shadings = { history: "against its history", value: "by value" };
    if (other) shadings.run = `against ${other.name}`;
    const shade = chosen("shade", Object.keys(shadings));
    const reduce = page.among("reduce", Object.keys(REDUCTIONS));
    const recorded = names.filter((name) => name.kind === kind).map((name) => name.layer);
    const layer = amongLayers(page.value("layers"), recorded);
    const filters = { kind, field, phase, reduce, layer, columns: COLUMNS, digits: 5 };
    const ranks = ["all", ...rankOptions(run)];
    const rank = chosen("rank", ranks) === "all" ? null : chosen("rank", ranks);
    const version = shade === "run" ? versionOf(run, other) : versionOf(run);
    const read = (of, more) =>
      get(runPath(of.id, "matrix"), { ...filters, rank, ...more }, version);

    const showChoices = (hasWideColumns) =>
      fill(
        this.#choices,
        choice(page, "kind", "Kind", labelled(kinds, KINDS), kind),
        choice(page, "field", "Statistic", labelled(fieldsOf(kind), FIELDS), field),
        choice(page, "shade", "Colour", Object.entries(shadings), shade),
        choice(page, "phase", "Phase", phases, phase),
        hasRanks && choice(page, "rank", "Rank", ranks, rank ?? "all"),
        hasWideColumns && choice(page, "reduce", "Per column", Object.entries(REDUCTIONS), reduce),
      );
    if (!this.#choices.firstChild) showChoices(false);
    fill(this.#buttons, this.#heatmap.foldButtons(), this.#steps.buttons());

    const hrefOf = (row) => layerHref(run.id, row, { field, phase, rank, ...this.#steps.state });
    await this.#heatmap.show(alerts, hrefOf, async () => {
      const query = this.#steps.query;
      const pending = read(run, { ...query, steps_of: shade === "run" ? other.id : null });
      const [matrix, source] = await Promise.all([
        pending,
        shade === "run"
          ? read(other, { ...query, attempt: null, steps_of: run.id })
          : shade === "history" && this.#steps.isZoomed
            ? read(run, { attempt: query.attempt })
            : pending,
        loadPlotly(),
      ]);
      showChoices(matrix.steps.some((step, at) => step < matrix.last_steps[at]));
      const [shader, meaning] = {
        history: [byHistory, "against each layer's earlier median"],
        run: [byRun, `against ${other?.name}, at the steps that both have sampled`],
        value: [() => byValue(matrix, field), "by value"],
      }[shade];
      fill(this.#meaning, `The ${FIELDS[field]} of ${KINDS[kind]}, ${meaning}.`);
      return {
        matrix,
        sources: [source, shade, alerts.map((alert) => alert.state).join()],
        shade: () => shader(matrix, source, field, alerts),
      };
    });
  }
}
