// Series as lines, with their bands and their non-finite points.

import { colour, colours } from "../core/theme.js";
import { columnsOf } from "./columns.js";
import { axis, literal } from "./plot.js";

const DASHES = ["solid", "dash", "dot"];
const FEW_POINTS = 30;
// Values that span more than this are drawn on a logarithmic axis.
const WIDE_RATIO = 30;
// Downsampled points lie unevenly, so only a pause far longer than those around it is a gap.
const [GAP_RATIO, NEIGHBOURS] = [8, 6];
const NONFINITE = { name: "NaN or infinite", symbol: "x-thin", tint: "nonfinite", height: 0.96 };
const ABOVE = { name: "above the axis", symbol: "y-up", tint: "ink", height: 0.99 };
const BELOW = { name: "below the axis", symbol: "y-down", tint: "ink", height: 0.01 };
const PADDING = 0.05;
const ZERO = { name: "zero or less", symbol: "y-down", tint: "ink", height: 0.04 };

/**
 * A line has a `name`, `steps` and `values`, and perhaps `nonfinite` positions, a band from `low`
 * to `high` or a `band` with steps of its own, a `colour` and a `dash`. A level has a `name` and a
 * `value`, or a `low` and a `high`. `bounds` are the least and the greatest value to show.
 */
export function drawLines(
  plot,
  lines,
  { levels = [], scale = null, bounds = null, empty, ...layout } = {},
) {
  const drawn = lines.filter((line) => line.steps.length);
  if (!drawn.length) return plot.say(empty ?? "There are no records in these steps.");
  const palette = colours("lines");
  const traces = drawn.flatMap((line, at) => {
    const dash = DASHES[Math.floor(at / palette.length) % DASHES.length];
    return tracesOf({ colour: palette[at % palette.length], dash, ...line });
  });
  const bands = drawn.flatMap((line) => line.band ?? []);
  const all = bounds ? [{ values: bounds }] : [...drawn, ...bands, ...levels.map(asLine)];
  const { ratio, isPositive } = extentOf(all);
  const where = (test) => (line) => [...line.steps.keys()].filter((at) => test(line, at));
  const isLog = scale ? scale === "log" : isPositive && ratio > WIDE_RATIO;
  const dtick = ratio > 100 ? Math.ceil(Math.log10(ratio) / 5) : ratio > 5 ? "D2" : undefined;
  const marks = [
    ...marksAt(drawn, (line) => line.nonfinite ?? [], NONFINITE),
    ...marksAt(
      isLog ? drawn : [],
      where((line, at) => isOffLog(line.values[at])),
      ZERO,
    ),
    ...marksAt(
      bounds ? drawn : [],
      where((line, at) => ((line.high ?? line.values)[at] ?? -Infinity) > bounds[1]),
      ABOVE,
    ),
    ...marksAt(
      bounds ? drawn : [],
      where((line, at) => ((line.low ?? line.values)[at] ?? Infinity) < bounds[0]),
      BELOW,
    ),
  ];
  const logarithmic = { type: "log", dtick, minorloglabels: "complete" };
  return plot.draw([...levels.flatMap(levelTraces), ...traces, ...marks], {
    showlegend: true,
    hovermode: "x unified",
    yaxis: axis({
      type: "linear",
      hoverformat: ".4~g",
      nticks: 6,
      ...(isLog && logarithmic),
      ...rangeOf(bounds ?? onlyValueOf(all), isLog),
    }),
    yaxis2: axis({ overlaying: "y", range: [0, 1], visible: false }),
    xaxis2: axis({ overlaying: "x", range: [0, 1], visible: false }),
    ...layout,
  });
}

/** Of answers of `/matrix` for one series: the least and the greatest in each column. */
export function bandOf(low, high) {
  const byStep = new Map(high.steps.map((step, at) => [step, high.values[0][at]]));
  const values = low.values[0] ?? [];
  return { ...low, values, low: values, high: low.steps.map((step) => byStep.get(step) ?? null) };
}

function rangeOf(bounds, isLog) {
  const [low, high] = (bounds ?? []).map((each) => (isLog ? Math.log10(each) : each));
  const padding = PADDING * (high - low) || (!isLog && Math.abs(high) / 2) || 1;
  return Number.isFinite(high - low) ? { range: [low - padding, high + padding] } : {};
}

/** Plotly would leave 1 on either side of a constant, where a small one looks like zero. */
function onlyValueOf(lines) {
  const all = valuesOf(lines);
  return all.length && all.every((value) => value === all[0]) ? [all[0], all[0]] : null;
}

function valuesOf(lines) {
  const all = lines.flatMap((line) => [line.values, line.low ?? [], line.high ?? []].flat());
  return all.filter((value) => value !== null);
}

function asLine({ value, low, high }) {
  return { values: [value, low, high].filter((each) => each !== undefined) };
}

/** `ratio` is that of the greatest to the least positive value. */
function extentOf(lines) {
  let [least, most, isPositive] = [Infinity, 0, true];
  for (const value of valuesOf(lines)) {
    if (value > 0) [least, most] = [Math.min(least, value), Math.max(most, value)];
    else isPositive = false;
  }
  return { ratio: Math.min(most / least, Number.MAX_VALUE), isPositive };
}

function tracesOf(line) {
  const name = literal(line.name);
  const stretches = stretchesOf(line);
  const joined = (values) => stretches.flatMap((each) => [...each.map((at) => values[at]), null]);
  const alone = new Set(stretches.filter((each) => each.length === 1).flat());
  const sizes = line.steps.map((_, at) =>
    line.steps.length <= FEW_POINTS || alone.has(at) ? 5 : 0,
  );
  const trace = {
    name,
    legendgroup: name,
    x: joined(middlesOf(line)),
    y: joined(line.values),
    mode: sizes.includes(5) ? "lines+markers" : "lines",
    marker: { size: joined(sizes).map(Number), opacity: 1, line: { width: 0 } },
    line: { color: line.colour, width: 1.5, dash: line.dash },
  };
  const around = line.band ?? line;
  if (!around.low) return [trace];
  const outline = (there, back) =>
    stretchesOf(around).flatMap((each) => [
      ...each.map((at) => there[at]),
      ...each.toReversed().map((at) => back[at]),
      null,
    ]);
  const band = {
    x: outline(middlesOf(around), middlesOf(around)),
    y: outline(around.low, around.high),
  };
  return [{ ...band, ...shaded(line.colour), legendgroup: name, showlegend: false }, trace];
}

/** What stands for several steps is drawn in their middle. */
function middlesOf({ steps, last_steps: lasts }) {
  return lasts ? steps.map((step, at) => (step + lasts[at]) / 2) : steps;
}

/** Positions of points that a line may join. */
function stretchesOf(line) {
  const places = line.last_steps ? columnsOf(line).places : placesOf(line.steps);
  const stretches = [];
  line.values.forEach((value, at) => {
    if (value === null) return;
    const goesOn = at > 0 && line.values[at - 1] !== null && places[at] === places[at - 1] + 1;
    if (goesOn) stretches.at(-1).push(at);
    else stretches.push([at]);
  });
  return stretches;
}

function placesOf(steps) {
  const pauses = steps.slice(1).map((step, at) => step - steps[at]);
  let place = 0;
  return steps.map((_, at) => {
    const before = pauses.slice(Math.max(at - NEIGHBOURS, 0), at);
    const after = pauses.slice(at + 1, at + 1 + NEIGHBOURS);
    const isGap =
      before.length && after.length && pauses[at] > GAP_RATIO * Math.max(...before, ...after);
    const own = place;
    place += isGap ? 2 : 1;
    return own;
  });
}

function shaded(tint) {
  return { mode: "none", fill: "toself", fillcolor: `${tint}30`, hoverinfo: "skip" };
}

function levelTraces({ name, value, low, high }) {
  const across = { name: literal(name), xaxis: "x2", hoverinfo: "skip" };
  if (value === undefined) {
    return [{ ...across, x: [0, 1, 1, 0], y: [low, low, high, high], ...shaded(colour("faint")) }];
  }
  const line = { color: colour("faint"), width: 1, dash: "dash" };
  return [{ ...across, x: [0, 1], y: [value, value], mode: "lines", line }];
}

function isOffLog(value) {
  return value !== null && value <= 0;
}

/** Points that the axis has no place for are marked along its top or its bottom. */
function marksAt(lines, positionsOf, { name, symbol, tint, height }) {
  const x = [...new Set(lines.flatMap((line) => positionsOf(line).map((at) => line.steps[at])))];
  const marker = { symbol, size: 6, line: { color: colour(tint), width: 1.5 } };
  const place = { x, y: x.map(() => height), yaxis: "y2", cliponaxis: false };
  return x.length
    ? [{ ...place, name, mode: "markers", marker, hovertemplate: `${name}<extra></extra>` }]
    : [];
}
