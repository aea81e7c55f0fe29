// Plotly, with the theme, users' text kept as text, and the steps as a shared axis.

import { ApiError } from "../core/api.js";
import { fill, h, prose } from "../core/dom.js";
import { colour, isDark } from "../core/theme.js";

const CONFIG = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
const LONGEST_LABEL = 80;
const DOUBLE_CLICK_MS = 320;
// In pixels: a legend's row, the sample and space of an entry, and a letter.
const [LEGEND_ROW, LEGEND_ENTRY, LETTER] = [19, 46, 6.6];
const MOST_LEGEND_ROWS = 8;

let loading = null;

/** Starting it holds the page up, so call this once the slowest query is under way. */
export function loadPlotly() {
  loading ??= new Promise((resolve, reject) => {
    const onerror = () => {
      loading = null;
      reject(new ApiError("The server does not answer.", 0));
    };
    const src = document.getElementById("plotly").href;
    document.head.append(h("script", { src, onload: resolve, onerror }));
  });
  return loading;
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

/** Once its entries need a second row, Plotly gives each the width of the widest. */
function legendRows(traces, width) {
  const widths = traces.map(
    ({ name }) => LEGEND_ENTRY + LETTER * name.replace(/&#\d+;/g, "x").length,
  );
  if (widths.reduce((a, b) => a + b, 0) <= width) return 1;
  return Math.ceil(widths.length / Math.max(Math.floor(width / Math.max(...widths)), 1));
}

export class Plot {
  #canvas = h("div", { role: "img" });
  #note = h("p.note", "Loading…");
  #steps;
  #margin;
  #drawn = null;
  #isListening = false;
  #hint = h("div.hint", { hidden: true });
  #remark = h("p.faint.remark");
  element = h("div", this.#note, this.#canvas, this.#remark, this.#hint);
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

  /** Of the area between its margins. */
  get width() {
    return Math.max(this.element.clientWidth - this.margin.l - this.margin.r, 50);
  }

  /** For `columnsOf`. */
  get limits() {
    return this.#steps.limits(this.width);
  }

  /** Whether the plot would look different. What `sources` holds is compared by identity. */
  isStale(...sources) {
    const now = [this.#steps.signature, isDark(), this.width, ...sources];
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
    fill(this.#remark);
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

  async draw(traces, { height = 230, shapes = [], annotations = [], remark = "", ...layout }) {
    await loadPlotly().catch((error) => {
      this.#drawn = null;
      throw error;
    });
    if (!this.element.isConnected) return;
    this.#note.hidden = true;
    this.#canvas.hidden = false;
    const names = layout.showlegend ? traces.filter((x) => x.name && x.showlegend !== false) : [];
    const rows = legendRows(names, this.width);
    const isListed = rows <= MOST_LEGEND_ROWS;
    const extra = isListed ? LEGEND_ROW * Math.max(rows - 1, 0) : 0;
    const unlisted = !isListed && `There are too many lines to list. Point at one for its name.`;
    fill(this.#remark, [remark, unlisted].filter(Boolean).join(" ") || null);
    this.#canvas.style.height = `${height + extra}px`;
    const [from, to] = this.#steps.shown;
    const marks = this.#steps.marks();
    const whole = {
      height: height + extra,
      margin: { ...this.margin, t: this.margin.t + extra },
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
        tracegroupgap: 0,
        x: 0,
        y: 1,
        yanchor: "bottom",
        maxheight: this.margin.t + extra + LEGEND_ROW,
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
      ...(!isListed && { showlegend: false, hovermode: "closest" }),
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
