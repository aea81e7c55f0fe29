import { h } from "../core/dom.js";

const [WIDTH, HEIGHT] = [90, 24];

/** A small line, for a table. */
export function sparkline({ steps, values, nonfinite, tensor }) {
  const known = values.filter((value) => value !== null);
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const x = (at) => 4 + ((WIDTH - 8) * (steps[at] - steps[0])) / (steps.at(-1) - steps[0] || 1);
  const y = (at) => 2 + (HEIGHT - 4) * (most > least ? (most - values[at]) / (most - least) : 0.5);
  const moves = values.map((value, at) => {
    const pen = at && values[at - 1] !== null ? "L" : "M";
    return value === null ? "" : `${pen}${x(at).toFixed(1)} ${y(at).toFixed(1)}`;
  });
  return h(
    "svg.spark",
    { width: WIDTH, height: HEIGHT, role: "img" },
    h("title", tensor),
    h("path", { d: moves.join("") }),
    nonfinite.length > 0 && h("text", { x: x(nonfinite[0]), y: HEIGHT / 2 + 4 }, "✕"),
  );
}
