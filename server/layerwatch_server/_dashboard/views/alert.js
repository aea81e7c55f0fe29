// One incident with its evidence. Notifications link here.

import { runPath } from "../core/api.js";
import { card, facts, fill, h, link, prose } from "../core/dom.js";
import { FIELDS, KINDS, count, number, seriesName, when } from "../core/format.js";
import { href } from "../core/page.js";
import { colour } from "../core/theme.js";
import { WIDE_MARGIN } from "../charts/heatmap.js";
import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { AlertActions, remarksOf } from "../parts/alert-actions.js";
import {
  alertTable,
  marksOf,
  originOf,
  severityBadge,
  summaryOf,
  titleOf,
} from "../parts/alerts.js";
import { drawBoundaries, isAtBoundaries, stepsAround } from "../parts/boundaries.js";
import { choice } from "../parts/controls.js";
import { drawFeature } from "../parts/input-feature.js";
import { LayerMap } from "../parts/layer-map.js";
import { mainMetric, peersOf, runLink, runOptions, stateBadge, versionOf } from "../parts/runs.js";

// The features of inputs, by what alerts call them.
const MEASURES = {
  "share of zeros": "zero_share",
  "difference between neighbours": "roughness",
  "share of repeats": "roughness",
};
const STEPS_AROUND = 300;
const MOST_LINES = 4;

export default function alertView(page, id) {
  const steps = new Steps(page);
  const map = new LayerMap(page, steps);
  const [header, story, title, tools, effects] = [
    h("div.row"),
    h("div"),
    h("span", "Evidence"),
    h("span.row"),
    h("div"),
  ];
  const evidence = new Plot(steps, "Evidence", WIDE_MARGIN);
  let alert = null;
  const actions = new AlertActions(page);
  page.show(
    "Alert",
    header,
    h("section.card", story, actions.element),
    card(title, tools, evidence.element),
    card("Layers", map.tools, map.element),
    effects,
  );

  async function showInput(get, run) {
    const query = { rank: alert.rank, ...steps.query };
    const answer = await get(runPath(run.id, "inputs"), query, versionOf(run));
    const input =
      answer.items.find((each) => alert.message.includes(`\`${each.tensor}\``)) ?? answer.items[0];
    if (!input) return evidence.say("No finite input has been recorded in these steps.");
    const feature =
      alert.measure in input.features ? alert.measure : (MEASURES[alert.measure] ?? "std");
    fill(title, `Evidence: the ${FIELDS[feature] ?? alert.measure} of ${seriesName(input)}`);
    if (evidence.isStale(answer, feature))
      await drawFeature(evidence, input, feature, { height: 240 });
  }

  async function showBoundaries(get, run) {
    const answer = await get(runPath(run.id, "boundaries"), stepsAround(alert), versionOf(run));
    fill(title, `Evidence: the largest row of ${KINDS[alert.plot.kind]}, at every step`);
    if (evidence.isStale(answer)) await drawBoundaries(evidence, answer.items, alert);
  }

  async function showSeries(get, run, other, names) {
    const shown = seriesOf(alert, names);
    if (!shown) return evidence.say("No records bear on this alert.");
    const { field, chosen } = shown;
    const read = (of, name) =>
      get(
        "series",
        { run: of.id, ...name, field, rank: of === run ? alert.rank : null, ...steps.query },
        versionOf(of),
      );
    const runs = other ? [run, other] : [run];
    const answers = await Promise.all(runs.flatMap((of) => chosen.map((name) => read(of, name))));
    const [{ kind, tensor }] = chosen;
    fill(
      title,
      `Evidence: ${kind === "metric" || kind === "signal" ? tensor : `the ${FIELDS[field]} of ${KINDS[kind]}`}`,
    );
    if (!evidence.isStale(...answers)) return;
    const lines = answers
      .flatMap(({ items }) => items)
      .map((each) =>
        each.run_id === run.id
          ? { ...each, name: seriesName(each) }
          : {
              ...each,
              name: `${seriesName(each)} in ${other.name}`,
              colour: colour("faint"),
              dash: "dot",
              nonfinite: [],
            },
      );
    const isMeasured =
      [field, FIELDS[field], tensor].includes(alert.measure) && alert.expected !== null;
    await drawLines(evidence, lines, {
      levels: isMeasured ? [{ name: "expected", value: alert.expected }] : [],
      height: 240,
    });
  }

  return async (get) => {
    alert = await get(`alerts/${id}`);
    const [run, caller] = await Promise.all([get(runPath(alert.run_id)), get("me", {}, 0)]);
    const latest = alert.trigger ?? alert.cause;
    page.title = `${latest.rule} · ${run.name}`;
    const end = Math.max(alert.step, latest.step) + STEPS_AROUND;
    steps.follow([run], [alert], {
      from: Math.max(alert.since - STEPS_AROUND, 0),
      to: end < run.last_step ? end : null,
    });
    const name = h("h1", titleOf(alert), h("span.faint", " in "), runLink(run));
    fill(
      header,
      name,
      severityBadge(alert),
      marksOf(alert),
      h("span.faint", "The run is"),
      stateBadge(run),
    );
    fill(story, storyOf(alert));
    actions.show(alert, caller);
    // An effect need not have passed, if the alert was ended for another reason.
    const followed = alert.effects.map((each) => ({ ...each, resolution: alert.resolution }));
    fill(
      effects,
      followed.length > 0 && card("What followed", null, alertTable(followed, { runId: run.id })),
      alert.earlier.length > 0 &&
        card("Earlier", null, alertTable(alert.earlier, { runId: run.id })),
    );

    const [{ items: names }, { others, lastGood }] = await Promise.all([
      get(runPath(run.id, "names"), {}, versionOf(run)),
      peersOf(get, run),
    ]);
    const other = page.value("beside")
      ? others.find((each) => each.id === page.value("beside"))
      : lastGood;
    fill(
      tools,
      choice(page, "beside", "Beside", ["none", ...runOptions(others)], other?.id ?? "none"),
      other && link(href("compare", { run: [other.id, run.id] }), "Compare the runs"),
    );
    const { kind, field, phase } = alert.plot ?? {};
    const isOfInputs = kind === "input" && alert.plot.layer === null;
    const usual = ["input", "metric", "signal"].includes(kind) ? {} : { kind, field, phase };
    const show = isAtBoundaries(alert) ? showBoundaries : isOfInputs ? showInput : showSeries;
    await Promise.all([
      evidence.guarded(() => show(get, run, other, names)),
      map.show(get, run, names, [alert], { other, rank: String(alert.rank), ...usual }),
    ]);
  };
}

/** The records that the alert names, or the origin's, or a few from all depths, or the loss. */
function seriesOf({ plot, layer: origin }, names) {
  const layer = plot?.layer ?? origin;
  const ofKind = names.filter(
    (each) =>
      each.kind === plot?.kind &&
      [null, each.tensor].includes(plot.tensor) &&
      [null, each.phase].includes(plot.phase),
  );
  const trained = ofKind.filter((each) => each.phase === "train");
  const candidates = trained.length ? trained : ofKind;
  const own = candidates.filter((each) => each.layer === layer);
  const inside = candidates.filter((each) => each.layer.startsWith(`${layer}.`));
  const found = [own, inside, candidates].find((each) => each.length);
  if (found) {
    const stride = Math.ceil(found.length / MOST_LINES);
    return { field: plot.field, chosen: found.filter((_, at) => at % stride === 0) };
  }
  const metrics = names.filter((each) => each.kind === "metric" || each.kind === "signal");
  const loss = metrics.find(
    (each) => each.tensor === mainMetric(metrics.map((name) => name.tensor)),
  );
  return loss && { field: "mean", chosen: [loss] };
}

function storyOf(alert) {
  const hasValues = alert.measure !== null && alert.observed !== null;
  const against = alert.expected === null ? "" : `, against ${number(alert.expected)}`;
  const rows = alert.rows.map(({ index, label }) => (label ? `${index} (${label})` : index));
  return [
    h("p.lead", prose(summaryOf(alert))),
    alert.advice && h("p", prose(alert.advice)),
    facts([
      ["origin", originOf(alert, alert.run_id)],
      ["since step", count(alert.since)],
      ["fired", `at step ${count(alert.step)}, ${when(alert.fired)}`],
      ["resolved", alert.resolved !== null && when(alert.resolved)],
      [alert.measure, hasValues && number(alert.observed) + against],
      ["request", alert.label],
      ["rank", alert.rank],
      ["rows", rows.join(", ")],
      ["features", alert.features.map(({ index, name }) => name ?? index).join(", ")],
    ]),
    remarksOf(alert),
  ];
}
