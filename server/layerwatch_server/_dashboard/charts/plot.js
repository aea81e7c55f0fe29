// Plotly, with the theme, users' text kept as text, and the steps as a shared axis.

import { ApiError } from "../core/api.js";
import { fill, h, prose } from "../core/dom.js";
import { colour, isDark } from "../core/theme.js";

const CONFIG = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
const LONGEST_LABEL = 80;
const DOUBLE_CLICK_MS = 320;

let loading = null;

/** Starting it holds the page up, so call this once the slowest query is under way. */
export function loadPlotly() {
  return (loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new ApiError("The server does not answer.", 0));
    };
    const src = document.getElementById("plotly").href;
    document.head.append(h("script", { src, onload: resolve, onerror }));
  }));
}

/** Plotly reads tags and entities in any label. */
export function literal(text) {
  const short = text.length > LONGEST_LABEL ? `…${text.slice(1 - LONGEST_LABEL)}` : text;
  return short.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}

export function axis(options = {}) {
  const lines = { gridcolor: colour("grid"), linecolor: colour("line"), zeroline: false };
  return { ...lines, exponentformat: "e", fixedrange: true, ...options };
}

export function colourScale(colours) {
  return colours.map((each, at) => [at / (colours.length - 1), each]);
}

export function colourBar(options = {}) {
  return {
    thickness: 10,
    outlinewidth: 0,
    x: 1,
    xpad: 8,
    ypad: 0,
    exponentformat: "e",
    ...options,
  };
}

export class Plot {
  #canvas = h("div", { role: "img" });
  #note = h("p.note", "Loading…");
  #steps;
  #margin;
  #drawn = null;
  #isListening = false;
  #hint = h("div.hint", { hidden: true });
  element = h("div", this.#note, this.#canvas, this.#hint);
  onClick = () => {};
  // Gives the lines to show beside the pointer, where labels for all points would be too many.
  onHover = null;

  /** Plots with the same margins line up. */
  constructor(steps, label, margin = {}) {
    this.#steps = steps;
    this.#canvas.ariaLabel = label;
    this.#margin = { l: 58, r: 14, t: 26, b: 26, pad: 2, autoexpand: false, ...margin };
  }

  get margin() {
    return { ...this.#margin, l: Math.min(this.#margin.l, Math.round(innerWidth / 3.5)) };
  }

  /** Whether the plot would look different. What `sources` holds is compared by identity. */
  isStale(...sources) {
    const now = [this.#steps.signature, isDark(), this.margin.l, ...sources];
    const isSame = now.length === this.#drawn?.length && now.every((x, n) => x === this.#drawn[n]);
    this.#drawn = now;
    return !isSame;
  }

  say(text, isProblem = false) {
    if (isProblem) this.#drawn = null;
    fill(this.#note, prose(text));
    this.#note.classList.toggle("problem", isProblem);
    this.#note.hidden = false;
    this.#canvas.hidden = true;
  }

  /** A refused query spoils only its own plot. */
  async guarded(draw) {
    try {
      return await draw();
    } catch (error) {
      if (error.status !== 422) throw error;
      this.say(error.message, true);
    }
  }

  async draw(traces, { height = 230, shapes = [], annotations = [], ...layout }) {
    await loadPlotly().catch((error) => {
      this.#drawn = null;
      throw error;
    });
    if (!this.element.isConnected) return;
    this.#note.hidden = true;
    this.#canvas.hidden = false;
    this.#canvas.style.height = `${height}px`;
    const [from, to] = this.#steps.shown;
    const marks = this.#steps.marks();
    const whole = {
      height,
      margin: this.margin,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: "system-ui, sans-serif", size: 11.5, color: colour("faint") },
      hoverlabel: {
        bgcolor: colour("card"),
        bordercolor: colour("line"),
        font: { color: colour("ink") },
        namelength: -1,
      },
      legend: {
        orientation: "h",
        x: 0,
        y: 1,
        yanchor: "bottom",
        maxheight: this.margin.t,
        uirevision: "kept",
      },
      xaxis: axis({
        range: [from, to],
        dtick: to - from < 12 ? 1 : undefined,
        fixedrange: false,
        tickformat: ",d",
        hoverformat: ",d",
      }),
      shapes: [...shapes, ...marks],
      annotations,
      ...layout,
    };
    await Plotly.react(this.#canvas, traces, whole, CONFIG);
    this.#listen();
  }

  #listen() {
    if (this.#isListening) return;
    this.#isListening = true;
    this.#canvas.on("plotly_relayout", (change) => {
      const [from, to] = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (from !== undefined || to !== undefined)
        this.#steps.zoomTo(...this.#canvas.layout.xaxis.range);
    });
    // The first click of a double click must not leave the page.
    let pending = null;
    this.#canvas.on("plotly_doubleclick", () => {
      clearTimeout(pending);
      this.#steps.reset();
    });
    this.#canvas.on("plotly_click", ({ points }) => {
      clearTimeout(pending);
      pending = setTimeout(() => this.onClick(points[0]), DOUBLE_CLICK_MS);
    });
    this.#canvas.on("plotly_unhover", () => (this.#hint.hidden = true));
    this.#canvas.on("plotly_hover", ({ points, event }) => {
      if (!this.onHover) return;
      fill(
        this.#hint,
        this.onHover(points[0]).map((line) => h("div", line)),
      );
      const side = event.clientX > innerWidth / 2 ? "calc(-100% - 14px)" : "14px";
      this.#hint.style.cssText = `left: ${event.clientX}px; top: ${event.clientY}px; translate: ${side} 8px`;
      this.#hint.hidden = false;
    });
  }
}
