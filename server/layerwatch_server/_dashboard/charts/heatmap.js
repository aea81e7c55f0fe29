// Layers against steps. The labels are HTML, so that a keyboard reaches them.

import { fill, h } from "../core/dom.js";
import { number, plural, seriesName, stepsOf } from "../core/format.js";
import { isInside } from "../core/glob.js";
import { colour } from "../core/theme.js";
import { button } from "../parts/controls.js";
import { columnsOf } from "./columns.js";
import { fold } from "./folding.js";
import { axis, literal, Plot } from "./plot.js";

export const WIDE_MARGIN = { l: 230, r: 76 };

const LABEL_HEIGHT = 15;
// With more lines than this, they get thin, and only some have a label.
const MOST_LABELLED = 200;
const MOST_ORIGINS = 3;

export class Heatmap {
  #page;
  #steps;
  #isFlat;
  #labels = h("div.labels");
  #hatch = h("div.hatch");
  #legend = h("div.legend");

  /** With `isFlat`, it never folds. */
  constructor(page, steps, label = "Layers against steps", isFlat = false) {
    this.#isFlat = isFlat;
    this.#page = page;
    this.#steps = steps;
    this.plot = new Plot(steps, label, { ...WIDE_MARGIN, t: 8 });
    const parts = [this.#hatch, this.#labels, this.plot.element, this.#legend];
    this.element = h("div.heatmap", parts);
  }

  foldButtons() {
    const isFlat = this.#page.value("fold") === "none";
    const toggle = () => this.#page.set({ fold: isFlat ? null : "none", open: null, shut: null });
    return button(isFlat ? "Fold blocks" : "Unfold all", toggle, { "data-key": "fold" });
  }

  /**
   * `load` gives the `matrix`, a function to `shade` it, and the other `sources` of that.
   * `layerHref` says where a row leads.
   */
  async show(alerts, layerHref, load) {
    const isShown = await this.plot.guarded(async () => {
      const { matrix, shade, sources } = await load();
      const marked = alerts.filter((alert) => alert.layer !== null);
      const folding = {
        opened: this.#page.values("open"),
        shut: this.#page.values("shut"),
        origins: marked.slice(0, MOST_ORIGINS).map((alert) => alert.layer),
        isFlat: this.#page.value("fold") === "none",
      };
      if (!matrix.steps.length) return this.plot.say("No layer has such records in these steps.");
      if (this.plot.isStale(matrix, ...sources, JSON.stringify(folding))) {
        const hrefOf = (row) => layerHref(matrix.rows[row]);
        const flat = matrix.rows.map((row, at) => ({ label: seriesName(row), members: [at] }));
        const lines = this.#isFlat ? flat : fold(matrix.rows, folding);
        await this.#draw(matrix, shade(), lines, marked, hrefOf);
      }
      return true;
    });
    for (const part of [this.#labels, this.#hatch, this.#legend]) part.hidden = !isShown;
  }

  async #draw(matrix, shading, lines, alerts, hrefOf) {
    const { edges, places } = columnsOf(matrix, this.plot.limits);
    const cells = lines.map((line) => cellsOf(line, matrix, shading, places, edges.length - 1));
    const lineHeight =
      lines.length > MOST_LABELLED
        ? Math.max(Math.floor(900 / lines.length), 1)
        : Math.min(Math.max(Math.floor(460 / lines.length), LABEL_HEIGHT), 34);
    const { t, b, l, r } = this.plot.margin;
    const height = Math.max(lines.length * lineHeight, 90);
    const y = [...lines.keys(), lines.length].map((at) => at - 0.5);
    const grid = { type: "heatmap", x: edges, y, hoverinfo: "none" };
    const bar = { ...shading.colouring.colorbar, lenmode: "pixels", len: Math.min(height, 240) };
    const colorbar = { ...bar, y: 1, yanchor: "top" };
    const traces = [
      { ...grid, ...shading.colouring, colorbar, z: cells.map((each) => each.shades) },
    ];
    if (cells.some((each) => each.nonfinite.includes(1))) {
      traces.push(...nonfiniteTraces(grid, cells, lineHeight));
    }
    const under = (point) => {
      const [line, place] = [Math.round(point.y), edges.findLastIndex((edge) => edge <= point.x)];
      return { line: lines[line], row: cells[line].rows[place], column: places.indexOf(place) };
    };
    this.plot.onHover = (point) => hint(matrix, shading, under(point));
    this.plot.onClick = (point) => {
      const { line, row } = under(point);
      location.assign(hrefOf(row ?? line.members[0]));
    };
    this.#hatch.style.cssText = `top: ${t}px; height: ${height}px; left: ${l}px; right: ${r}px`;
    this.#labels.style.cssText = `top: ${t}px; width: ${l}px`;
    this.#legend.style.marginLeft = `${l}px`;
    this.#label(lines, height / lines.length, (line) => hrefOf(line.members[0]));
    fill(this.#legend, legend(matrix, lines));
    await this.plot.draw(traces, {
      height: height + t + b,
      showlegend: false,
      hovermode: "closest",
      yaxis: axis({ range: [lines.length - 0.5, -0.5], visible: false }),
      annotations: this.#flags(alerts, matrix, lines),
    });
  }

  #label(lines, lineHeight, hrefOf) {
    const every = Math.ceil(LABEL_HEIGHT / lineHeight);
    const labels = lines.flatMap((line, at) => {
      if (at % every) return [];
      const text = h("bdi", { dir: "ltr" }, line.label);
      const shared = { title: line.label, "data-key": line.key ?? `layer ${line.label}` };
      const name = line.key
        ? h("button.block", { ...shared, onclick: () => this.#toggle(line.key, true) }, text)
        : h("a", { ...shared, href: hrefOf(line) }, text);
      const parent =
        line.parent &&
        button("−", () => this.#toggle(line.parent, false), {
          class: "shut",
          title: `Fold ${line.parent}`,
          "aria-label": `Fold ${line.parent}`,
          "data-key": line.parent,
        });
      if (line.key) name.ariaExpanded = "false";
      const size = line.key && h("span.faint", `+${line.members.length}`);
      const style = `top: ${at * lineHeight}px; height: ${Math.max(lineHeight, LABEL_HEIGHT)}px`;
      return h(
        line.parent ? "div.label.first" : "div.label",
        { style },
        parent || null,
        name,
        size || null,
      );
    });
    fill(this.#labels, labels);
  }

  #toggle(key, isOpening) {
    const others = (name) => this.#page.values(name).filter((each) => each !== key);
    const changes = { open: others("open"), shut: others("shut") };
    changes[isOpening ? "open" : "shut"].push(key);
    this.#page.set(changes);
  }

  #flags(alerts, matrix, lines) {
    const [from, to] = this.#steps.range;
    return alerts.slice(0, 4 * MOST_ORIGINS).flatMap((alert) => {
      const isOrigin = (row) => row.layer === alert.layer && (row.layer || row.kind === "input");
      const find = (test) => lines.findIndex((x) => x.members.some((at) => test(matrix.rows[at])));
      // A container without records is marked at the first layer inside it.
      const y =
        find(isOrigin) >= 0 ? find(isOrigin) : find((row) => isInside(row.layer, alert.layer));
      if (y < 0 || alert.since < from || alert.since > to) return [];
      const tone = colour(alert.severity);
      const isEarly = alert.since - from < (to - from) / 5;
      const arrow = {
        ax: isEarly ? 28 : -28,
        ay: 0,
        xanchor: isEarly ? "left" : "right",
        arrowhead: 2,
      };
      const look = {
        arrowcolor: tone,
        bordercolor: tone,
        bgcolor: colour("card"),
        font: { color: tone },
      };
      return { x: alert.since, y, text: literal(alert.rule), ...arrow, ...look };
    });
  }
}

/** In a folded block, each cell is that of its strongest row, so that no fault is averaged away. */
function cellsOf({ members }, matrix, { shades, strength, colouring }, places, width) {
  const cells = { shades: Array(width).fill(null), nonfinite: Array(width).fill(null), rows: [] };
  const strongest = new Float64Array(places.length).fill(-Infinity);
  for (const row of members) {
    for (let at = 0; at < places.length; at++) {
      const shade = shades[row][at];
      if (strength(shade) > strongest[at]) {
        strongest[at] = strength(shade);
        cells.shades[places[at]] = Math.min(Math.max(shade, colouring.zmin), colouring.zmax);
        cells.rows[places[at]] = row;
      }
    }
  }
  for (const row of members.toReversed()) {
    for (const at of matrix.nonfinite[row])
      [cells.nonfinite[places[at]], cells.rows[places[at]]] = [1, row];
  }
  return cells;
}

/** A cross marks where each stretch begins, for those who cannot tell the colour. */
function nonfiniteTraces(grid, cells, lineHeight) {
  const tint = colour("nonfinite");
  const z = cells.map((each) => each.nonfinite);
  const starts = z.flatMap((row, y) =>
    row.flatMap((is, at) =>
      is && !row[at - 1] ? { x: (grid.x[at] + grid.x[at + 1]) / 2, y } : [],
    ),
  );
  const crosses = {
    x: starts.map((start) => start.x),
    y: starts.map((start) => start.y),
    mode: "markers",
    cliponaxis: false,
    hoverinfo: "skip",
    marker: { symbol: "x-thin", size: 6, line: { color: colour("ink"), width: 1.4 } },
  };
  const cover = {
    ...grid,
    z,
    colorscale: [
      [0, tint],
      [1, tint],
    ],
    showscale: false,
    opacity: 0.8,
    hoverinfo: "skip",
  };
  return lineHeight >= LABEL_HEIGHT && starts.length < 2000 ? [cover, crosses] : [cover];
}

function hint(matrix, shading, { line, row, column }) {
  if (column < 0) return [line.label, "Not measured"];
  const steps = stepsOf(matrix, column);
  if (row === undefined) return [line.label, steps, "Nothing to show"];
  return [
    seriesName(matrix.rows[row]),
    steps,
    number(matrix.values[row][column]) + shading.describe(row, column),
    matrix.nonfinite[row].includes(column) && "Holds NaN or infinities",
    matrix.ranks && `The largest element is on rank ${matrix.ranks[row][column]}`,
    matrix.incomplete[row].includes(column) && "A rank's shard is missing",
  ].filter(Boolean);
}

function legend(matrix, lines) {
  const partial = matrix.incomplete.reduce((sum, columns) => sum + columns.length, 0);
  return [
    h("span"),
    h("span", h("i.nonfinite"), "NaN or infinite"),
    h("span", h("i.gap"), "not measured"),
    lines.some((line) => line.key) && h("span", "A folded block shows its most extreme layer."),
    partial > 0 && h("span.warning", `${plural(partial, "cell")} without a rank's shard`),
  ];
}
