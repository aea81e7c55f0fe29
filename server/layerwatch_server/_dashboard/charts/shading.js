// Turns a matrix's values into shades: by themselves, or against a history or another run.

import { MAGNITUDES, number } from "../core/format.js";
import { colours } from "../core/theme.js";
import { colourBar, colourScale } from "./plot.js";

// The scale ends at 16 times as large or as small, or at so many usual differences.
const DOUBLINGS = 4;
const DIFFERENCES = 24;
// Distances from the median: as a ratio, or in twice the range between the quartiles.
const [STEADY, JUMP, STEADY_COLUMNS] = [2, 3, 10];

/**
 * Each gives `shades`, an array for each row with NaN where there is none, the `strength` by which
 * a folded block picks among its rows, the `colouring` of a heatmap, and `describe`.
 */
export function byValue({ values }, field) {
  const isLog = MAGNITUDES.has(field);
  let [least, most] = [Infinity, -Infinity];
  const shades = values.map((row) =>
    Float64Array.from(row, (value) => {
      const shade = value === null ? NaN : isLog ? Math.log10(value) : value;
      if (Number.isFinite(shade)) [least, most] = [Math.min(least, shade), Math.max(most, shade)];
      return shade;
    }),
  );
  if (least > most) [least, most] = [0, 0];
  const middles = Float64Array.from(shades, (row) => row[row.length >> 1])
    .filter(Number.isFinite)
    .sort();
  const typical = middles[middles.length >> 1] ?? 0;
  const isSigned = !isLog && least < 0;
  const reach = Math.max(most, -least);
  const [zmin, zmax] = isSigned ? [-reach, reach] : [least, most > least ? most : least + 1];
  const tickvals = [0, 0.25, 0.5, 0.75, 1].map((share) => zmin + share * (zmax - zmin));
  const ticktext = tickvals.map((tick) => number(isLog ? 10 ** tick : tick));
  const colorscale = isSigned ? colourScale(colours("diverging")) : "Viridis";
  return {
    shades,
    strength: (shade) => Math.abs(shade - typical),
    colouring: { zmin, zmax, colorscale, colorbar: colourBar({ tickvals, ticktext }) },
    describe: () => "",
  };
}

/** `whole` covers the whole run, so that a cell keeps its history on zooming. */
export function byHistory(matrix, whole, field, alerts) {
  // One that was closed, or ended with its run, has no step at which it passed.
  const faults = alerts.filter((each) => each.resolved_step === null && each.severity !== "info");
  const onsets = faults.map((alert) => whole.last_steps.findIndex((step) => step >= alert.since));
  const end = Math.min(...onsets.filter((column) => column >= STEADY_COLUMNS));
  const referencesOf = (values) => earlierMedians(values, end, MAGNITUDES.has(field));
  let latest = -1;
  const columns = matrix.steps.map((step) => {
    while (whole.steps[latest + 1] <= step) latest += 1;
    return latest;
  });
  return against(matrix, whole, columns, referencesOf, field, "its usual");
}

/** Only columns of the very same steps are compared. */
export function byRun(matrix, other, field) {
  const spanOf = (of, at) => `${of.steps[at]} ${of.last_steps[at]}`;
  const theirs = new Map(other.steps.map((_, at) => [spanOf(other, at), at]));
  const columns = matrix.steps.map((_, at) => theirs.get(spanOf(matrix, at)) ?? -1);
  return against(matrix, other, columns, numbers, field, "the other run's");
}

/** `columns` has, for each of the matrix's, the one of `source` that it is compared with. */
function against(matrix, source, columns, referencesOf, field, name) {
  const isRatio = MAGNITUDES.has(field);
  const keyOf = ({ layer, kind, tensor }) => JSON.stringify([layer, kind, tensor]);
  const sourceRows = new Map(source.rows.map((row, at) => [keyOf(row), source.values[at]]));
  const references = matrix.rows.map((row) => referencesOf(sourceRows.get(keyOf(row)) ?? []));
  const shades = matrix.values.map((values, row) => {
    const found = new Float64Array(values.length);
    for (let at = 0; at < values.length; at++) {
      const [value, usual] = [values[at] ?? NaN, references[row][columns[at]] ?? NaN];
      found[at] = value === usual ? 0 : isRatio ? Math.log2(value / usual) : value - usual;
    }
    return isRatio ? found : inUsualDifferences(found);
  });
  const reach = isRatio ? DOUBLINGS : DIFFERENCES;
  const tickvals = [-1, -0.5, 0, 0.5, 1].map((share) => share * reach);
  const ticktext = isRatio
    ? ["÷16", "÷4", "same", "×4", "×16"]
    : ["far less", "", "same", "", "far more"];
  const colorbar = colourBar({ tickvals, ticktext });
  return {
    shades,
    strength: Math.abs,
    colouring: {
      zmin: -reach,
      zmax: reach,
      colorscale: colourScale(colours("diverging")),
      colorbar,
    },
    describe: (row, at) => `, against ${name} ${number(references[row][columns[at]] ?? null)}`,
  };
}

function numbers(values) {
  return Float64Array.from(values, (value) => value ?? NaN);
}

/**
 * For each cell, the median of those before it. A fault must not become usual, or it would seem to
 * end. So the history stops at the column `end`, and leaves out a jump from a steady level.
 */
function earlierMedians(values, end, isRatio) {
  const [medians, sorted] = [new Float64Array(values.length), new Float64Array(values.length)];
  let [size, steady] = [0, 0];
  for (let at = 0; at < values.length; at++) {
    const value = values[at];
    const usual = size ? sorted[size >> 1] / 2 + sorted[(size - 1) >> 1] / 2 : (value ?? NaN);
    medians[at] = usual;
    if (value === null || (at >= end && size)) continue;
    const distance = isRatio
      ? Math.max(value / usual, usual / value)
      : Math.abs(value - usual) / (2 * (sorted[(3 * size) >> 2] - sorted[size >> 2]));
    if (steady >= STEADY_COLUMNS && distance > JUMP && (usual || !isRatio)) continue;
    steady = distance > STEADY ? 0 : steady + 1;
    let [low, high] = [0, size];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (sorted[middle] < value) low = middle + 1;
      else high = middle;
    }
    sorted.copyWithin(low + 1, low, size++)[low] = value;
  }
  return medians;
}

function inUsualDifferences(differences) {
  const sizes = differences
    .filter((each) => !Number.isNaN(each))
    .map(Math.abs)
    .sort();
  const usual = sizes[sizes.length >> 1];
  return differences.map((each) => (each === 0 ? 0 : each / usual));
}
