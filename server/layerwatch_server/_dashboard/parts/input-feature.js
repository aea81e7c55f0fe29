import { drawLines } from "../charts/lines.js";

export const FEATURES = {
  mean: "Mean",
  std: "Standard deviation",
  min: "Minimum",
  max: "Maximum",
  zero_share: "Share of zeros",
  roughness: "Difference between neighbours",
};

/** One feature of an answer of `/inputs`, over the range that the baseline's calls had. */
export function drawFeature(plot, input, name, layout = {}) {
  const { mean, low, high, usual, usual_low, usual_high } = input.features[name];
  const line = { ...input, name: "calls", values: mean, low, high };
  const levels = [
    { name: "baseline", low: usual_low, high: usual_high },
    { name: "its mean", value: usual },
  ];
  return drawLines(plot, [line], { levels: usual === null ? [] : levels, height: 190, ...layout });
}
