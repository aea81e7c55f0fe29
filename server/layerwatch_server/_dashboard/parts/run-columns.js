// The columns of the list of runs that come from their configs and metrics.

import { h } from "../core/dom.js";
import { naturally, number } from "../core/format.js";
import { flattened, mainMetric } from "./runs.js";

const MOST_BY_DEFAULT = 4;
const LONGEST_VALUE = 24;

/** Keys whose values are not the same in all of these runs. Those that most runs have come first. */
export function differingKeys(runs) {
  const values = new Map();
  for (const [key, value] of runs.flatMap((run) => flattened(run.config)))
    values.set(key, [...(values.get(key) ?? []), value]);
  const differs = (own) => own.length < runs.length || new Set(own).size > 1;
  // One that is a text of its own in each run, such as a folder, tells no two of them apart.
  const isIdle = (own) => own.length > 2 && own[0][0] === '"' && new Set(own).size === own.length;
  return [...values]
    .filter(([, own]) => differs(own))
    .sort(([, a], [, b]) => isIdle(a) - isIdle(b) || b.length - a.length)
    .map(([key]) => key);
}

export function metricsOf(runs) {
  return [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))].sort(naturally);
}

/** Each is named as the API's `sort` takes it. */
export function usualColumns(runs) {
  const keys = differingKeys(runs).slice(0, MOST_BY_DEFAULT);
  const loss = mainMetric(metricsOf(runs));
  return [...keys.map((key) => `config.${key}`), ...(loss === undefined ? [] : [`last.${loss}`])];
}

export function columnOptions(runs) {
  const keys = new Set(runs.flatMap((run) => flattened(run.config).map(([key]) => key)));
  const columns = [
    ...metricsOf(runs).flatMap((name) => [`last.${name}`, `best.${name}`]),
    ...[...keys].sort(naturally).map((key) => `config.${key}`),
  ];
  return columns.map((column) => [column, titleOf(column)]);
}

export function titleOf(column) {
  const [source, key] = partsOf(column);
  return source === "config" ? key : `${source} ${key}`;
}

export function cellOf(run, column) {
  const [source, key] = partsOf(column);
  if (source !== "config") {
    const value = Object.hasOwn(run.metrics, key) ? run.metrics[key][source] : undefined;
    return value === null ? "not finite" : value === undefined ? null : number(value, 4);
  }
  const text = new Map(flattened(run.config)).get(key)?.replace(/^"(.*)"$/s, "$1");
  return text?.length > LONGEST_VALUE
    ? h("span", { title: text }, `${text.slice(0, LONGEST_VALUE)}…`)
    : text;
}

export function partsOf(column) {
  const [source, ...rest] = column.split(".");
  return [source, rest.join(".")];
}
