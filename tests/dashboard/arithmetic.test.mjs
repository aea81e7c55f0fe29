// The arithmetic behind the plots. `test_arithmetic.py` runs this under `node --test`.

import assert from "node:assert/strict";
import { test } from "node:test";

const load = (path) => import(`../../server/layerwatch_server/_dashboard/${path}.js`);
const { columnsOf } = await load("charts/columns");
const { across, median, rangeWithoutRunaways, widthFor } = await load("charts/statistics");
const { naturally } = await load("core/format");
const { amongLayers, escaped, matches } = await load("core/glob");
const { filterOf, otherReadings } = await load("core/run-filter");

const sampled = (...steps) => ({ steps, last_steps: steps });
const spans = ({ edges, places }) => places.map((place) => [edges[place], edges[place + 1]]);

test("a column is no wider than it needs to be seen", () => {
  assert.deepEqual(spans(columnsOf(sampled(0, 100, 200), { reach: 5 })), [
    [0, 5],
    [100, 105],
    [200, 205],
  ]);
});

test("a column ends before a step at which something happened", () => {
  const [, second] = spans(columnsOf(sampled(0, 10, 20), { reach: 10, cuts: [13] }));
  assert.deepEqual(second, [10, 13]);
});

test("a column does not reach across a gap", () => {
  assert.deepEqual(spans(columnsOf(sampled(0, 10, 20, 500, 510)))[2], [20, 30]);
});

test("columns cover their own steps and never overlap", () => {
  let seed = 1;
  const random = (most) => {
    seed = (seed * 48271) % 2147483647;
    return seed % most;
  };
  for (let trial = 0; trial < 300; trial++) {
    const [steps, last_steps] = [[], []];
    for (let step = random(9); steps.length < 12; step = last_steps.at(-1) + 1 + random(40) ** 2) {
      steps.push(step);
      last_steps.push(step + random(3));
    }
    const limits = { reach: 1 + random(30), cuts: [random(2000), random(2000)] };
    spans(columnsOf({ steps, last_steps }, limits)).forEach(([first, end], at) => {
      assert.equal(first, steps[at]);
      assert.ok(end > last_steps[at] && end <= (steps[at + 1] ?? Infinity));
      assert.ok(!limits.cuts.some((cut) => last_steps[at] < cut && cut < end));
    });
  }
});

test("a median passes over missing values, and does not overflow", () => {
  assert.equal(median([10, null, 2, 1]), 2);
  assert.equal(median([1e308, 1e308]), 1e308);
  assert.equal(median([null]), null);
});

test("only a run that has diverged is left off the axis", () => {
  const lines = (...all) => all.map((values) => ({ values }));
  assert.deepEqual(rangeWithoutRunaways(lines([2, 1], [2, 0.5], [2, 1e30])), [0.5, 2]);
  assert.equal(rangeWithoutRunaways(lines([2, 1], [3, 40])), null);
  assert.equal(rangeWithoutRunaways(lines([0.01, 500], [0.02, 900])), null);
});

test("a width is a power of two that fits the steps", () => {
  assert.deepEqual([widthFor(0, 99, 500), widthFor(5, 99, 500), widthFor(4, 1e5, 500)], [1, 8, 256]);
});

test("a band spans the seeds that have a value, and keeps a NaN in sight", () => {
  const line = (values, nonfinite = []) => ({
    steps: [0, 4].slice(0, values.length),
    last_steps: [3, 7],
    values,
    nonfinite,
  });
  assert.deepEqual(across([line([1, 5]), line([3, null], [1]), line([8])], 4), {
    steps: [0, 4],
    last_steps: [3, 7],
    values: [3, 5],
    low: [1, 5],
    high: [8, 5],
    nonfinite: [1],
  });
});

test("names sort by their numbers", () => {
  assert.deepEqual(["a10", "a2", "a1"].sort(naturally), ["a1", "a2", "a10"]);
});

test("a glob for a container finds the layers in it", () => {
  assert.equal(amongLayers("*.attn", ["h.0.attn.c_proj"]), "*.attn.*");
  assert.equal(amongLayers("*.attn", ["h.0.attn"]), "*.attn");
  assert.ok(matches("a[1]*", escaped("a[1]*")) && !matches("a1x", escaped("a[1]*")));
});

test("a filter tells conditions, tags and names apart", () => {
  const { name, ...rest } = filterOf('Big loss < 0.2 tag:"a b" owner:ana health:critical "x=1"');
  assert.deepEqual(rest, { tag: ["a b"], health: ["critical"], where: ["loss<0.2"], owner: "ana" });
  assert.ok(matches("a big run, x=1", name) && !matches("a big run", name));
  assert.ok(matches("lr=0.05,width=32", otherReadings("lr=0.05,width=32")[0].name));
  assert.deepEqual(otherReadings("tag:a b"), [{ tag: "a b" }]);
});
