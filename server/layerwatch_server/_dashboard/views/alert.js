// One incident with its evidence. Notifications link here.

import { WIDE_MARGIN } from "../charts/heatmap.js";
import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { isDiscarded, Steps } from "../charts/steps.js";
import { runPath } from "../core/api.js";
import { card, facts, fill, h, link, prose, table } from "../core/dom.js";
import { count, FIELDS, KINDS, number, seriesName, when } from "../core/format.js";
import { href } from "../core/page.js";
import { colour } from "../core/theme.js";
import { AlertActions, remarksOf } from "../parts/alert-actions.js";
import {
  alertTable,
  marksOf,
  originOf,
  severityBadge,
  summaryOf,
  titleOf,
} from "../parts/alerts.js";
import { BoundaryMaps, drawBoundaries, isAtBoundaries } from "../parts/boundaries.js";
import { choice } from "../parts/controls.js";
import { drawFeature } from "../parts/input-feature.js";
import { LayerMap } from "../parts/layer-map.js";
import {
  layerHref,
  mainMetric,
  peersOf,
  reportButton,
  runLink,
  runOptions,
  scopeChoices,
  stateBadge,
  versionOf,
} from "../parts/runs.js";
import { StepSignals } from "../parts/step-signals.js";
import { tableCard } from "../parts/tables.js";

// The features of inputs, by what alerts call them.
const MEASURES = {
  "share of zeros": "zero_share",
  "difference between neighbours": "roughness",
  "share of repeats": "roughness",
};
// A fault of one step is looked at more closely.
const [STEPS_AROUND, CLOSE_STEPS] = [300, 60];
const MOST_BOUNDARY_STEPS = 1000;
const MOST_LINES = 4;
const NONFINITE_SCORE = 1e300;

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
  const [boundaries, signals] = [new BoundaryMaps(page, steps), new StepSignals(steps)];
  const [scope, columns] = [h("div.row"), h("div.stack")];
  const evidenceCard = card(title, tools, evidence.element);
  const rank = () => (page.value("rank") === null ? alert.rank : page.count("rank"));
  page.show(
    "Alert",
    header,
    h("section.card", story, actions.element),
    scope,
    columns,
    evidenceCard,
    boundaries.element,
    signals.element,
    card("Layers", map.tools, map.element),
    effects,
  );

  async function showInput(get, run) {
    const query = { rank: rank(), ...steps.query };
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

  /** Of a wider range than one page holds, those around the onset. */
  function readBoundaries(get, run) {
    const [from, to] = steps.range;
    const near = Math.min(alert.since - MOST_BOUNDARY_STEPS / 2, to + 1 - MOST_BOUNDARY_STEPS);
    const query = {
      ...steps.query,
      min_step: Math.max(from, near),
      rank: rank(),
      limit: MOST_BOUNDARY_STEPS,
    };
    return get(runPath(run.id, "boundaries"), query, versionOf(run));
  }

  /** The columns that it names, or the scores, beside their baseline. */
  async function showColumns(get, run) {
    const kinds =
      { unfamiliar_inputs: ["scores"], output_shift: ["predictions"] }[alert.rule] ??
      (alert.features.length ? ["columns", "channels"] : []);
    const query = { rank: rank(), limit: MOST_LINES + alert.features.length, ...steps.query };
    const { items } = kinds.length
      ? await get(runPath(run.id, "inputs/tables"), query, versionOf(run))
      : { items: [] };
    const shown = items.filter((each) => kinds.includes(each.kind));
    fill(columns, shown.map(tableCard));
    columns.hidden = !shown.length;
    return shown.length > 0;
  }

  async function showBoundaries(get, run) {
    const answer = await readBoundaries(get, run);
    fill(title, `Evidence: the largest row of ${KINDS[alert.plot.kind]}, at every step`);
    if (evidence.isStale(answer)) await drawBoundaries(evidence, answer.items, alert);
  }

  async function showSeries(get, run, other, names) {
    const shown = seriesOf(alert, names);
    if (!shown) return evidence.say("No records bear on this alert.");
    const { field, chosen } = shown;
    const sources = [{ of: run, scope: { rank: rank() } }];
    if (alert.rule === "rank_difference") {
      const peer = rank() ? 0 : 1;
      sources.push({ of: run, scope: { rank: peer }, place: `on rank ${peer}` });
    } else if (other) {
      sources.push({ of: other, scope: { attempt: null }, place: `in ${other.name}` });
    }
    const read = ({ of, scope }, name) =>
      get("series", { run: of.id, ...name, field, ...steps.query, ...scope }, versionOf(of));
    const asked = sources.flatMap((source) => chosen.map((name) => [source, name]));
    const answers = await Promise.all(asked.map((each) => read(...each)));
    const [{ kind, tensor }] = chosen;
    fill(
      title,
      `Evidence: ${kind === "metric" || kind === "signal" ? tensor : `the ${FIELDS[field]} of ${KINDS[kind]}`}`,
    );
    if (!evidence.isStale(...answers)) return;
    const faint = { colour: colour("faint"), dash: "dot", nonfinite: [] };
    const lines = asked.flatMap(([{ place }], at) =>
      answers[at].items.map((each) =>
        place
          ? { ...each, ...faint, name: `${seriesName(each)} ${place}` }
          : { ...each, name: seriesName(each) },
      ),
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
    const around = isAtBoundaries(alert) ? CLOSE_STEPS : STEPS_AROUND;
    const end = Math.max(alert.step, latest.step) + around;
    const attempt = isDiscarded(run, alert)
      ? run.attempts.find((x) => x.attempt === alert.attempt)
      : null;
    const range = {
      from: Math.max(alert.since - around, 0),
      to: end < (attempt ?? run).last_step ? end : null,
    };
    steps.follow([run], [alert], range, attempt?.attempt);
    fill(scope, scopeChoices(page, run, steps, rank()), steps.buttons());
    const name = h("h1", titleOf(alert), h("span.faint", " in "), runLink(run));
    fill(
      header,
      name,
      severityBadge(alert),
      marksOf(alert),
      h("span.faint", "The run is"),
      stateBadge(run),
      h("span.push", reportButton(run, alert)),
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
    const hrefOf = (row) => layerHref(run.id, { layer: row.layer }, steps.state);
    evidenceCard.hidden = await showColumns(get, run);
    await Promise.all([
      evidenceCard.hidden || evidence.guarded(() => show(get, run, other, names)),
      run.mode === "train" &&
        readBoundaries(get, run).then((answer) => boundaries.show(answer, alert, hrefOf)),
      signals.show(get, run, names, rank()),
      map.show(get, run, names, [alert], {
        other,
        rank: String(alert.rank),
        hasRanks: false,
        ...usual,
      }),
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
  const scoreOf = (score) => (score >= NONFINITE_SCORE ? "not finite" : `${number(score)} times`);
  const rows = alert.rows.map(({ index, label, score }) => [
    count(index),
    label ?? "–",
    scoreOf(score),
  ]);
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
      ["attempt", alert.attempt > 0 && alert.attempt],
      ["features", alert.features.map(({ index, name }) => name ?? index).join(", ")],
    ]),
    rows.length > 0 &&
      h("div.fitted", table(["Row of the batch", "Label", "Differs from the median row"], rows)),
    remarksOf(alert),
  ];
}
