// The users' rules, and a form that tries a new one on a stored run before it is saved.

import { runPath, send } from "../core/api.js";
import { card, fill, h, link, note, table } from "../core/dom.js";
import { FIELDS, KINDS, count, plural, seriesName } from "../core/format.js";
import { href } from "../core/page.js";
import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { alertTable } from "../parts/alerts.js";
import { attempt, button, field, form, select } from "../parts/controls.js";
import { SEVERITIES, runOptions, versionOf } from "../parts/runs.js";

const CONDITIONS = {
  above: "is above",
  below: "is below",
  ratio_above: "is above its baseline times",
  ratio_below: "is below its baseline times",
  absent: "stops coming",
};
const DRAFT = [
  "name",
  "project",
  "run",
  "layer",
  "kind",
  "tensor",
  "field",
  "when",
  "limit",
  "for_steps",
  "severity",
  "advice",
  "on",
];
const MOST_LINES = 6;

export default function rules(page) {
  const steps = new Steps(page);
  const [list, editor, verdict] = [h("div"), h("div"), h("div")];
  const problem = h("p.problem", { role: "alert", hidden: true });
  const plot = new Plot(steps, "Backtest");
  const save = button("Save the rule", () => attempt(problem, store), { class: "primary push" });
  const trial = card("Backtest", save, verdict, plot.element);
  const writing = h("section.card.changes", h("header", h("h2", "Write a rule")), editor);
  trial.hidden = true;
  page.show(
    "Rules",
    h("section.card", h("header", h("h1", "Rules")), list),
    writing,
    trial,
    problem,
  );
  const draft = () => Object.fromEntries(DRAFT.map((name) => [name, page.value(name, "")]));
  // Only what has been tried is saved.
  let [tried, isEdited] = [null, false];
  editor.addEventListener("input", () => (save.disabled = isEdited = true));

  async function store() {
    await send("POST", "rules", ruleOf(draft()));
    location.assign("#/rules");
  }

  function submit(values) {
    [tried, isEdited] = [null, false];
    page.set(Object.fromEntries(DRAFT.map((name) => [name, values[name]?.trim() || null])));
  }

  function row(rule) {
    const path = `rules/${encodeURIComponent(rule.name)}`;
    const remove = () =>
      confirm(`Delete the rule ${rule.name}?`) &&
      attempt(problem, () =>
        send("DELETE", path, undefined, { project: rule.project }).then(() => page.refresh()),
      );
    const draft = draftOf(rule);
    const actions = h(
      "span.row.changes",
      draft && link(href("rules", draft), "Edit"),
      button("Delete", remove, { "data-key": `${rule.project} ${rule.name}` }),
    );
    const scope = `${rule.project} / ${rule.run}${rule.tags.map((tag) => ` #${tag}`).join("")}`;
    const severity = rule.enabled ? rule.severity : "disabled";
    return [
      rule.name,
      scope,
      sentence(rule),
      severity,
      rule.source === "api" ? actions : "in the config file",
    ];
  }

  async function backtest(get) {
    const [rule, id] = [ruleOf(draft()), page.value("on")];
    if (!id) {
      save.disabled = isEdited;
      fill(verdict, h("p", `It fires when ${sentence(rule)}.`));
      return plot.say("There is no run to try it on.");
    }
    const key = JSON.stringify([rule, id]);
    if (tried?.key !== key) {
      save.disabled = true;
      fill(verdict, h("p.faint", "Replaying the run…"));
      const answer = send("POST", runPath(id, "backtest"), { rules: [rule] });
      tried = { key, answer: answer };
    }
    const [run, { items, rule_errors: errors }] = await Promise.all([
      get(runPath(id)),
      tried.answer,
    ]);
    save.disabled = isEdited || tried?.key !== key;
    const isSelected =
      ["*", run.project].includes(rule.project ?? "*") &&
      [run.name, run.id].some((text) => matches(text, rule.run));
    const outcome = items.length ? `raised ${plural(items.length, "alert")}` : "stayed quiet";
    fill(
      verdict,
      h("p.lead", `On ${run.name}, it would have ${outcome}.`),
      !isSelected && h("p.warning", "But its project and runs do not select this run."),
      Object.values(errors).map((error) => h("p.problem", error)),
      items.length > 0 && alertTable(items.slice(0, 20), { runId: id }),
    );
    steps.follow([run], items);
    const names = await likeliest(get, run, rule, items);
    const read = (name) =>
      get("series", { run: id, ...name, field: rule.field, ...steps.query }, versionOf(run));
    const answers = await Promise.all(names.map(read));
    if (!plot.isStale(...answers, key)) return;
    const label = (each) =>
      `${seriesName(each)} (${each.kind}${each.phase === "eval" ? ", eval" : ""})`;
    const lines = answers
      .flatMap(({ items }) => items)
      .map((each) => ({ ...each, name: label(each) }));
    const limit = rule.above ?? rule.below;
    const empty = "The rule selects no records of this run. Check its layer, kind and tensor.";
    await drawLines(plot, lines, {
      levels: limit === undefined ? [] : [{ name: "limit", value: limit }],
      empty,
    });
  }

  return async (get) => {
    const [inForce, recent, caller, projects] = await Promise.all([
      get("rules"),
      get("runs", { limit: 100 }, 0),
      get("me", {}, 0),
      get("projects", {}, 0),
    ]);
    const none = note("There are no rules of your own. The built-in detectors need none.");
    fill(
      list,
      inForce.items.length
        ? table(["Name", "Runs", "Fires when", "Severity", ""], inForce.items.map(row))
        : none,
    );
    if (!editor.firstChild) {
      const scopes = new Set([
        ...caller.projects,
        ...projects.items.map((each) => each.name),
        page.value("project"),
      ]);
      editor.append(ruleForm(draft(), [...scopes].filter(Boolean), recent.items, submit));
    }
    trial.hidden = !page.value("name") || (!page.value("on") && recent.items.length > 0);
    if (trial.hidden) return;
    try {
      await backtest(get);
    } catch (error) {
      if (error.isPassing) tried = null;
      if (![403, 404, 422].includes(error.status)) throw error;
      fill(verdict, h("p.problem", { role: "alert" }, error.message));
      plot.say("");
    }
  };
}

/** The series that fired, and then those that came nearest. */
async function likeliest(get, run, rule, alerts) {
  const read = async (rest, query) =>
    (
      await get(
        runPath(run.id, rest),
        { layer: rule.layer, kind: rule.kind, ...query },
        versionOf(run),
      )
    ).items;
  const order = "below" in rule || "ratio_below" in rule ? "asc" : "desc";
  const found = await Promise.all([
    read("top", { field: rule.field, order, limit: 200 }),
    read("names"),
  ]);
  const selected = found.flat().filter((each) => matches(each.tensor, rule.tensor));
  const names = [...alerts.map((alert) => alert.plot).filter(Boolean), ...selected].map(
    ({ phase, layer, kind, tensor }) => JSON.stringify({ phase, layer, kind, tensor }),
  );
  return [...new Set(names)].slice(0, MOST_LINES).map((text) => JSON.parse(text));
}

function ruleForm(draft, projects, runs, submit) {
  const input = (name, label, attributes = {}) =>
    field(label, h("input", { name, value: draft[name], ...attributes }));
  const menu = (name, label, options, usual) =>
    field(label, select(options, draft[name] || usual, { name }));
  return form(
    "form.grid",
    submit,
    input("name", "Name", { required: true, placeholder: "loud-attention" }),
    menu(
      "project",
      "Project",
      projects.map((name) => [name, name === "*" ? "all" : name]),
    ),
    input("run", "Runs", { placeholder: "* (a glob)" }),
    input("layer", "Layers", { placeholder: "* (a glob, as in *.attn)" }),
    menu(
      "kind",
      "Kind",
      [["", "any"], ...Object.entries(KINDS), ["metric", "metrics"]],
      draft.name ? "" : "output",
    ),
    input("tensor", "Tensor or metric", { placeholder: "* (a glob)" }),
    menu("field", "Statistic", Object.entries(FIELDS), "mean"),
    menu("when", "Condition", Object.entries(CONDITIONS)),
    input("limit", "Limit", { type: "number", step: "any" }),
    input("for_steps", "For steps", { type: "number", min: 0, placeholder: "0" }),
    menu("severity", "Severity", SEVERITIES, "warning"),
    input("advice", "Advice", { maxlength: 500, placeholder: "ends the message" }),
    h(
      "div.row",
      runs.length > 0 && menu("on", "Try it on", runOptions(runs)),
      h("button.primary", "Backtest"),
    ),
  );
}

function ruleOf({ when, limit, for_steps, on, ...texts }) {
  const rule = Object.fromEntries(Object.entries(texts).filter(([, text]) => text));
  const condition = when === "absent" ? true : limit === "" ? undefined : Number(limit);
  return { field: "mean", ...rule, [when || "above"]: condition, for_steps: Number(for_steps) };
}

/** Null for a rule that says more than the form can. */
function draftOf(rule) {
  const [when, ...more] = conditionsOf(rule);
  const isPlain =
    !more.length && !rule.tags.length && !rule.phase && !rule.for_seconds && rule.layer;
  if (!isPlain || !rule.enabled || rule.baseline_records !== 20) return null;
  const fields = Object.fromEntries(DRAFT.map((name) => [name, rule[name]]));
  return { ...fields, when, limit: when === "absent" ? null : rule[when] };
}

function conditionsOf(rule) {
  return Object.keys(CONDITIONS).filter((name) => (rule[name] ?? false) !== false);
}

function sentence(rule) {
  const conditions = conditionsOf(rule).map(
    (name) => `${CONDITIONS[name]}${name === "absent" ? "" : ` ${rule[name]}`}`,
  );
  const [layer, tensor] = [rule.layer ?? "*", rule.tensor ?? "*"];
  const records = [
    KINDS[rule.kind] ?? rule.kind ?? "records",
    tensor !== "*" && tensor,
    layer !== "*" && `in ${layer || "the model"}`,
  ];
  const lasting = [
    rule.for_steps && ` for ${plural(rule.for_steps, "step")}`,
    rule.for_seconds && ` for ${count(rule.for_seconds)} s`,
  ];
  return `the ${FIELDS[rule.field]} of ${records.filter(Boolean).join(" ")} ${conditions.join(" or ")}${lasting.filter(Boolean).join("")}`;
}

function matches(text, glob = "*") {
  const pattern = glob
    .replace(/[.+^${}()|\\]/g, "\\$&")
    .replaceAll("*", ".*")
    .replaceAll("?", ".")
    .replaceAll("[!", "[^");
  try {
    return text === glob || new RegExp(`^${pattern}$`, "s").test(text);
  } catch {
    return false;
  }
}
