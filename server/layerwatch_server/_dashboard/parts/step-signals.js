// The loss, the learning rate, the gradient's norm and the step's time, one below the other.

import { WIDE_MARGIN } from "../charts/heatmap.js";
import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { card, h } from "../core/dom.js";
import { mainMetric, versionOf } from "./runs.js";

const SIGNALS = {
  loss: "Loss",
  lr: "Learning rate",
  grad_norm: "Gradient norm",
  step_seconds: "Step time",
};

export class StepSignals {
  #steps;
  #plots;
  #lacking = h("span.faint");

  constructor(steps) {
    this.#steps = steps;
    this.#plots = Object.values(SIGNALS).map((title) => new Plot(steps, title, WIDE_MARGIN));
    this.element = card(
      "The training",
      this.#lacking,
      this.#plots.map((plot) => plot.element),
    );
    this.element.hidden = true;
  }

  async show(get, run, names, rank) {
    const own = (kind) => names.filter((name) => name.kind === kind && !name.layer);
    const logged = own("metric").find(
      (x) => x.tensor === mainMetric(own("metric").map((y) => y.tensor)),
    );
    const chosen = Object.keys(SIGNALS).map(
      (tensor) =>
        own("signal").find((name) => name.tensor === tensor) ??
        (tensor === "loss" ? logged : undefined),
    );
    const titles = Object.values(SIGNALS);
    const lacking = titles
      .filter((_, at) => !chosen[at])
      .join(", ")
      .toLowerCase();
    this.element.hidden = !chosen.some(Boolean);
    this.#lacking.textContent = lacking && `Not recorded: ${lacking}.`;
    const drawing = this.#plots.map(async (plot, at) => {
      plot.element.hidden = !chosen[at];
      if (!chosen[at]) return;
      // Of several groups' rates, the greatest. Only the first rank may have logged a metric.
      const field = chosen[at].tensor === "lr" ? "max" : "mean";
      const query = {
        run: run.id,
        ...chosen[at],
        field,
        rank: chosen[at] === logged ? null : rank,
        ...this.#steps.query,
      };
      const answer = await get("series", query, versionOf(run));
      const lines = answer.items.map((each) => ({ ...each, name: titles[at] }));
      if (plot.isStale(answer))
        await drawLines(plot, lines, { height: 120, empty: `${titles[at]}: none in these steps.` });
    });
    await Promise.all(drawing);
  }
}
