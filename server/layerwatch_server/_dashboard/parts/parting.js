// Where one run parts from another, in words.

import { h, link } from "../core/dom.js";
import { count, FIELDS, KINDS, layerName, number, plural, seriesName } from "../core/format.js";
import { layerHref } from "./runs.js";

/** Runs that never agreed exactly, as with different seeds, part where their levels do. */
export function partingOf(diff) {
  return diff.last_agreed_step === null ? diff.first_departure : diff.first_difference;
}

export function parting(first, run, diff) {
  const alone = [
    [first, diff.layers_only_in_a],
    [run, diff.layers_only_in_b],
  ].map(([of, [layer, ...more]]) => {
    const others = more.length ? ` and ${count(more.length)} more` : "";
    return layer !== undefined && ` Only ${of.name} has ${layerName(layer)}${others}.`;
  });
  return h("p", h("b", run.name), account(first, run, diff), alone);
}

function account(first, run, diff) {
  const [exact, found] = [diff.first_difference, partingOf(diff)];
  if (!exact && !diff.compared) return ` has no record in common with ${first.name}.`;
  if (!exact)
    return ` agrees with ${first.name} in all ${plural(diff.compared, "record")} that both have.`;
  if (found === exact) return [` parts from ${first.name} at `, place(run, found)];
  const start = ` differs from ${first.name} from the start, as with another seed or setting, `;
  return found
    ? [start, "and leaves its level at ", place(run, found)]
    : `${start}but keeps its levels.`;
}

function place(run, found) {
  const where =
    found.kind === "metric"
      ? h("code", found.tensor)
      : [
          link(layerHref(run.id, found), seriesName(found)),
          ` (${KINDS[found.kind]}, ${FIELDS[found.field]})`,
        ];
  const [ours, theirs] = [found.b, found.a].map((x) => (x === null ? "not finite" : number(x, 5)));
  return [h("b", `step ${count(found.step)}`), ", in ", where, `: ${ours} against ${theirs}.`];
}
