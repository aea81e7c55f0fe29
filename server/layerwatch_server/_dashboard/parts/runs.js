// What several views show of a run.

import { download, runPath } from "../core/api.js";
import { badge, h, link } from "../core/dom.js";
import { count, plural, when } from "../core/format.js";
import { href } from "../core/page.js";
import { action, choice } from "./controls.js";

export const SEVERITIES = ["critical", "warning", "info"];
export const SIGNS = { critical: "■", warning: "▲", info: "●" };

// A process that has just spoken may have more on its way, which need not change its last step.
const SETTLING_SECONDS = 10;
const TRACKERS = { wandb: "W&B", mlflow: "MLflow" };

/** Changes when the run's records may have. */
export function versionOf(...runs) {
  return JSON.stringify(
    runs.map((run) => {
      const heard = Math.floor(run.last_seen / (run.state === "running" ? SETTLING_SECONDS : 1e-3));
      return [run.id, run.attempt, run.state, run.last_step, run.thinned, heard];
    }),
  );
}

export function runLink(run) {
  return link(href(runPath(run.id)), run.name);
}

export function layerHref(runId, { layer, kind, tensor }, state = {}) {
  return href(runPath(runId, "layer"), { name: layer, kind, tensor, ...state });
}

export function stateBadge(run) {
  return badge(run.state, run.state);
}

export function healthBadges(run) {
  const { status, lacking, disabled } = run.health;
  const counted = (counts, ending) =>
    SEVERITIES.filter((each) => counts[each]).map((each) =>
      badge(each, `${SIGNS[each]} ${counts[each]} ${each}${ending}`),
    );
  const over =
    (run.raised[status] ?? 0) - (run.firing[status] ?? 0) - (run.firing_at_end[status] ?? 0);
  const lost = Object.values(run.dropped).reduce((a, b) => a + b, 0);
  const blind = [
    lacking.length === 1 && `no data on ${lacking[0]}`,
    lacking.length > 1 &&
      h("span", { title: `No data on ${lacking.join(", ")}` }, "partly watched"),
    disabled.length > 0 && `${plural(disabled.length, "detector")} off`,
  ];
  return h(
    "span.row",
    counted(run.firing, ""),
    counted(run.firing_at_end, " at its end"),
    over > 0 && badge(status, `${SIGNS[status]} ${over} ${status}, over`),
    status === "healthy" && badge("healthy", "✓ no warning"),
    blind.map((text) => text && badge("resolved", text)),
    Object.keys(run.dropped).length > 0 &&
      badge("warning", `${lost ? plural(lost, "record") : "records"} dropped`),
  );
}

export function reportButton(run, alert = null) {
  const name = `layerwatch-${run.id}${alert ? `-${alert.id}` : ""}.html`;
  const save = () => download(runPath(run.id, "report"), { alert: alert?.id }, name);
  return action("Save as a file", save, { class: "changes" });
}

/** The attempt and the rank that all of a page's plots show. */
export function scopeChoices(page, run, steps, rank = page.count("rank")) {
  const attempts = run.attempts.map(({ attempt }) => [attempt, `only attempt ${attempt}`]);
  return [
    attempts.length > 1 &&
      choice(
        page,
        "attempt",
        "Steps of",
        [["all", "the run's history"], ...attempts],
        steps.attempt ?? "all",
      ),
    choice(page, "rank", "Rank", ["all", ...rankOptions(run)], rank ?? "all"),
  ];
}

/** `steps` is the zoom, which the tabs share. */
export function runHeader(run, current, steps) {
  const tabs = [
    ["Overview", ""],
    ["Layer", "layer"],
    ["Inputs", "inputs"],
    ...(run.mode === "train" ? [["Attention and experts", "internals"]] : []),
  ].map(([name, rest]) => {
    const place = { href: href(runPath(run.id, rest), steps), "data-key": name };
    return h("a", { ...place, "aria-current": name === current && "page" }, name);
  });
  const about = [
    run.owner,
    `${run.mode === "serve" ? "window" : "step"} ${count(run.last_step)}`,
    run.world_size > 1 && plural(run.world_size, "rank"),
    run.attempt > 0 && `attempt ${run.attempt}`,
    `started ${when(run.created)}`,
  ];
  return h(
    "div.row",
    h(
      "h1",
      h("span.faint", link(href("", { project: run.project }), run.project), " / "),
      run.name,
    ),
    stateBadge(run),
    healthBadges(run),
    h("span.faint", about.filter(Boolean).join(" · ")),
    Object.entries(run.links)
      .filter(([, url]) => /^https?:\/\//.test(url))
      .map(([name, url]) => h("a", { href: url, rel: "noreferrer" }, TRACKERS[name])),
    h(
      "nav.push",
      { "aria-label": "Run" },
      tabs,
      link(href("alerts", { run: run.id, state: "all" }), "Alerts"),
      link(href("compare", { run: run.id }), "Compare"),
    ),
  );
}

export function rankOptions(run) {
  const ranks = new Set((run.streams ?? []).map((stream) => stream.rank));
  return run.world_size > 1 ? [...ranks].sort((a, b) => a - b).map(String) : [];
}

/** The project's other runs, and the latest earlier one that ended well. */
export async function peersOf(get, run) {
  const { items } = await get("runs", { project: run.project, limit: 100 }, run.id);
  const others = items.filter((each) => each.id !== run.id && each.mode === run.mode);
  const isGood = (each) =>
    each.state === "finished" &&
    !each.raised.critical &&
    !each.firing.warning &&
    !each.firing_at_end.warning;
  const good = others.filter(isGood);
  return { others, lastGood: good.find((each) => each.created < run.created) ?? good.at(-1) };
}

export function runOptions(runs) {
  return runs.map((run) => [run.id, `${run.name} (${run.id.slice(0, 6)})`]);
}

/** The metric to show first. */
export function mainMetric(names) {
  const isHeldOut = (name) => /val|eval|test/i.test(name);
  const losses = names.filter((name) => /loss(?!.?scale)|nll|mse|xent/i.test(name));
  const plain = losses.find((name) => /^(train(ing)?.)?loss$/i.test(name));
  return plain ?? losses.find((name) => !isHeldOut(name)) ?? losses[0];
}

/** The filter of each metric and of each of the model's own signals, by its label. */
export function curvesIn(names) {
  const own = (kind) => names.filter((name) => name.kind === kind && !name.layer);
  const curves = new Map(own("metric").map(({ kind, tensor }) => [tensor, { kind, tensor }]));
  for (const { kind, layer, tensor } of own("signal"))
    curves.set(curves.get(tensor)?.kind === "metric" ? `${tensor} (signal)` : tensor, {
      kind,
      layer,
      tensor,
    });
  return curves;
}

/** Nested keys are joined by dots. */
export function flattened(config, prefix = "") {
  return Object.entries(config).flatMap(([key, value]) => {
    const isNested = value && typeof value === "object" && !Array.isArray(value);
    return isNested && Object.keys(value).length
      ? flattened(value, `${prefix}${key}.`)
      : [[prefix + key, JSON.stringify(value)]];
  });
}
