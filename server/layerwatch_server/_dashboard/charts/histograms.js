// One series' histograms over the steps.

import { number, stepsOf } from "../core/format.js";
import { isDark } from "../core/theme.js";
import { columnsOf } from "./columns.js";
import { axis, colourBar, colourScale } from "./plot.js";

const BINS = 64;
// Of each column's values, this share at either end may lie off an even axis.
const TAIL = 0.002;
const BLUES = ["#ffffff", "#c6dbef", "#6baed6", "#2171b5", "#08306b"];

export function drawHistograms(plot, histograms, isLog) {
  if (!histograms.steps.length) {
    return plot.say("These steps have no histogram. By default, every tenth sampled step has one.");
  }
  const { shares, bounds } = isLog ? asStored(histograms) : evenly(histograms);
  const { edges, places } = columnsOf(histograms, plot.limits);
  const z = bounds.map(() => Array(edges.length - 1).fill(null));
  // The root keeps thin tails in sight.
  for (const [at, column] of shares.entries())
    for (const [bin, share] of column.entries()) z[bin][places[at]] = Math.sqrt(share);
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => Math.round(share * (bounds.length - 1)));
  const y = isLog
    ? [...bounds.keys(), bounds.length]
    : [...bounds.map(([low]) => low), bounds.at(-1)[1]];
  const labels = isLog
    ? { tickvals: ticks, ticktext: ticks.map((bin) => number(bounds[bin][0])) }
    : {};
  const tickvals = [0, 0.1, 0.2, 0.3, 0.5, 0.7, 1];
  const colorbar = colourBar({
    tickvals,
    ticktext: tickvals.map((root) => `${number(100 * root ** 2)}%`),
  });
  const colorscale = colourScale(isDark() ? ["#181c22", ...BLUES.slice(1).reverse()] : BLUES);
  plot.onHover = ({ pointNumber: [bin, place] }) => {
    const at = places.indexOf(place);
    if (at < 0) return ["No histogram"];
    const range = bounds[bin].map((edge) => number(edge)).join(" to ");
    return [stepsOf(histograms, at), `${number(100 * shares[at][bin])}% from ${range}`];
  };
  const trace = {
    type: "heatmap",
    x: edges,
    y,
    z,
    zmin: 0,
    colorscale,
    colorbar,
    hoverinfo: "none",
  };
  return plot.draw([trace], { height: 300, yaxis: axis({ showgrid: false, ...labels }) });
}

function asStored({ lower, upper, counts }) {
  return { shares: counts.map(sharesOf), bounds: lower.map((low, at) => [low, upper[at]]) };
}

/** Each bucket's share is spread over the bins that it overlaps. */
function evenly({ lower, upper, counts }) {
  const stored = counts.map(sharesOf);
  let [least, most] = [Infinity, -Infinity];
  for (const column of stored) {
    let below = 0;
    column.forEach((share, at) => {
      if (share && below + share > TAIL && below < 1 - TAIL) {
        [least, most] = [Math.min(least, lower[at]), Math.max(most, upper[at])];
      }
      below += share;
    });
  }
  const width = most / BINS - least / BINS || 1;
  const place = (value) => value / width - least / width;
  const shares = stored.map((column) => {
    const bins = Array(BINS).fill(0);
    column.forEach((share, at) => {
      const [from, to] = [place(lower[at]), place(upper[at])];
      if (from === to && from >= 0 && from <= BINS)
        bins[Math.min(Math.floor(from), BINS - 1)] += share;
      for (let bin = Math.max(Math.floor(from), 0); from < to && bin < Math.min(to, BINS); bin++) {
        bins[bin] += (share * (Math.min(to, bin + 1) - Math.max(from, bin))) / (to - from);
      }
    });
    return bins;
  });
  const bounds = Array.from({ length: BINS }, (_, bin) => [
    least + bin * width,
    least + (bin + 1) * width,
  ]);
  return { shares, bounds };
}

function sharesOf(counts) {
  const total = counts.reduce((a, b) => a + b, 0);
  return counts.map((each) => each / total);
}
