// The steps that a page's plots show, and the alerts and drops marked on all of them.

import { h } from "../core/dom.js";
import { colour } from "../core/theme.js";
import { button } from "../parts/controls.js";

const FEWEST = 4;
const MOST_MARKS = 50;
// A step that is this wide can be seen by itself. A narrower sample is drawn that wide.
const [PLAIN_PIXELS, CELL_PIXELS] = [4, 9];

/** Whether a later attempt has taken the alert's step out of the run's history. */
export function isDiscarded(run, { attempt, since }) {
  const hidden = (run.attempts ?? []).flatMap((each) => each.hides);
  return hidden.some((x) => x.attempt === attempt && x.first_step <= since && since <= x.last_step);
}

export class Steps {
  #page;
  #first = 0;
  #last = 1;
  #usual = null;
  #alerts = [];
  #gaps = [];
  #restarts = [];
  #attempt = null;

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

  /**
   * `usual` is the range to show until the user zooms, by default the whole run. `attempt` is the
   * one to show until the user chooses, by default the run's history without what was discarded.
   */
  follow(runs, alerts = [], usual = null, attempt = null) {
    const alone = runs.length === 1 ? runs[0] : {};
    const number = this.#page.value("attempt") === null ? attempt : this.#page.count("attempt");
    const chosen = alone.attempts?.find((each) => each.attempt === number);
    const spans = chosen ? [chosen] : runs;
    this.#attempt = chosen?.attempt ?? null;
    this.#first = Math.min(...spans.map((each) => each.start_step));
    this.#last = Math.max(this.#first + 1, ...spans.map((each) => each.last_step ?? 0));
    const marked = alerts.filter((alert) => this.shows(alone, alert)).slice(0, MOST_MARKS);
    this.#alerts = marked.map(({ since, severity }) => ({ since, severity }));
    this.#gaps = (alone.gaps ?? []).slice(0, MOST_MARKS);
    const later = chosen ? [] : (alone.attempts ?? []).filter((each) => each.attempt > 0);
    this.#restarts = later.filter((each) => each.first_step !== null).slice(-MOST_MARKS);
    this.#usual = usual;
  }

  /** Whether the alert is about the records that are shown. */
  shows(run, alert) {
    return this.#attempt === null ? !isDiscarded(run, alert) : alert.attempt === this.#attempt;
  }

  get attempt() {
    return this.#attempt;
  }

  /** For links to other views. */
  get state() {
    const [from, to] = [this.#page.count("from"), this.#page.count("to")];
    if (from === null && to === null && this.#usual)
      return { ...this.#usual, attempt: this.#attempt };
    return { from, to: to !== null && to > (from ?? 0) ? to : null, attempt: this.#attempt };
  }

  /** For `columnsOf`, in a plot that is so many pixels wide. */
  limits(pixels) {
    const [from, to] = this.shown;
    const perStep = pixels / (to - from);
    const cuts = [
      ...this.#alerts.map((alert) => alert.since),
      ...[...this.#restarts, ...this.#gaps].map((each) => each.first_step),
    ];
    return { reach: perStep >= PLAIN_PIXELS ? 1 : Math.ceil(CELL_PIXELS / perStep), cuts };
  }

  get isZoomed() {
    return this.state.from > this.#first || this.state.to !== null;
  }

  get query() {
    return { min_step: this.state.from || null, max_step: this.state.to, attempt: this.#attempt };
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
    return JSON.stringify([this.range, this.#alerts, this.#gaps, this.#restarts.length]);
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
    const restarts = this.#restarts.map(({ first_step, attempt }) => ({
      ...across,
      type: "line",
      x0: first_step,
      x1: first_step,
      line: { color: colour("faint"), width: 1.2, dash: "longdash" },
      label: {
        text: ` attempt ${attempt}`,
        textposition: "end",
        textangle: 0,
        xanchor: "left",
        yanchor: "top",
      },
    }));
    return [...drops, ...restarts, ...onsets];
  }

  #move(factor, shift) {
    const [from, to] = this.range;
    const width = Math.min((to - from) * factor, this.#last - this.#first);
    const start = (from + to - width) / 2 + shift * width;
    const kept = Math.max(Math.min(start, this.#last - width), this.#first);
    this.zoomTo(kept, kept + width);
  }
}
