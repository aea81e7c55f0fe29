// The steps that a page's plots show, and the alerts and drops marked on all of them.

import { h } from "../core/dom.js";
import { colour } from "../core/theme.js";
import { button } from "../parts/controls.js";

const FEWEST = 4;
const MOST_MARKS = 50;

export class Steps {
  #page;
  #first = 0;
  #last = 1;
  #usual = null;
  #alerts = [];
  #gaps = [];

  constructor(page) {
    this.#page = page;
    const [closer, farther] = [() => this.#move(0.5, 0), () => this.#move(2, 0)];
    Object.assign(page.keys, {
      "+": closer,
      "=": closer,
      "-": farther,
      ",": () => this.#move(1, -0.5),
      ".": () => this.#move(1, 0.5),
      0: () => this.reset(),
    });
  }

  /** `usual` is the range to show until the user zooms. By default it is the whole run. */
  follow(runs, alerts = [], usual = null) {
    const starts = runs.flatMap((run) => run.streams.map((stream) => stream.start_step));
    this.#first = starts.reduce((a, b) => Math.min(a, b));
    this.#last = Math.max(this.#first + 1, ...runs.map((run) => run.last_step ?? 0));
    this.#alerts = alerts.slice(0, MOST_MARKS).map(({ since, severity }) => ({ since, severity }));
    this.#gaps = runs.length === 1 ? (runs[0].gaps ?? []).slice(0, MOST_MARKS) : [];
    this.#usual = usual;
  }

  /** For links to other views. */
  get state() {
    const [from, to] = [this.#page.count("from"), this.#page.count("to")];
    if (from === null && to === null && this.#usual) return this.#usual;
    return { from, to: to !== null && to > (from ?? 0) ? to : null };
  }

  get isZoomed() {
    return this.state.from > this.#first || this.state.to !== null;
  }

  get query() {
    return { min_step: this.state.from || null, max_step: this.state.to };
  }

  get range() {
    const from = Math.max(this.state.from ?? 0, this.#first);
    return [from, Math.max(this.state.to ?? this.#last, from + 1)];
  }

  /** With room for the last step, which is often the one that matters. */
  get shown() {
    const [from, to] = this.range;
    return [from, to + Math.max(1, (to - from) / 100)];
  }

  get signature() {
    return JSON.stringify([this.range, this.#alerts, this.#gaps]);
  }

  /** A range that reaches the latest step goes on following it. */
  zoomTo(from, to) {
    from = Math.max(Math.min(Math.floor(from), this.#last - FEWEST), this.#first);
    to = Math.max(Math.ceil(to), from + FEWEST);
    const isWhole = from === this.#first && !this.#usual;
    this.#page.set({ from: isWhole ? null : from, to: to < this.#last ? to : null });
  }

  reset() {
    this.zoomTo(0, this.#last);
  }

  buttons() {
    const named = (text, label, key) => button(text, this.#page.keys[key], { "aria-label": label });
    return h(
      "span.field.push",
      named("‹", "Earlier steps", ","),
      named("−", "Zoom out", "-"),
      named("+", "Zoom in", "+"),
      named("›", "Later steps", "."),
      button("All steps", () => this.reset(), { disabled: !this.isZoomed }),
    );
  }

  marks() {
    const across = { yref: "paper", y0: 0, y1: 1 };
    const drops = this.#gaps.map((gap) => ({
      ...across,
      type: "rect",
      x0: gap.first_step,
      x1: gap.last_step + 1,
      fillcolor: colour("faint"),
      opacity: 0.15,
      line: { width: 0 },
    }));
    const onsets = this.#alerts.map(({ since, severity }) => ({
      ...across,
      type: "line",
      x0: since,
      x1: since,
      line: { color: colour(severity), width: 1.2, dash: "dot" },
    }));
    return [...drops, ...onsets];
  }

  #move(factor, shift) {
    const [from, to] = this.range;
    const width = Math.min((to - from) * factor, this.#last - this.#first);
    const start = (from + to - width) / 2 + shift * width;
    const kept = Math.max(Math.min(start, this.#last - width), this.#first);
    this.zoomTo(kept, kept + width);
  }
}

/**
 * The edges of a heatmap's columns, and each column's place among them. A column reaches to the
 * next, unless far more steps lie between them than between their neighbours: that is a gap.
 */
export function columnsOf({ steps, last_steps: lasts }) {
  const pause = (at) => steps[at + 1] - lasts[at] || 0;
  const edges = [];
  const places = steps.map((step, at) => {
    const place = edges.push(step) - 1;
    const usual = Math.max(pause(at - 1), pause(at + 1));
    const isGap = pause(at - 1) && pause(at + 1) && pause(at) > 2.5 * usual;
    if (at === steps.length - 1 || isGap) {
      edges.push(lasts[at] + (usual || 1));
    }
    return place;
  });
  return { edges, places };
}
