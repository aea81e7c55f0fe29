// A rule as a form's texts, as the API's object, and as a sentence.

import { h } from "../core/dom.js";
import { count, FIELDS, KINDS, plural } from "../core/format.js";
import { field, form, select } from "./controls.js";
import { runOptions, SEVERITIES } from "./runs.js";

const CONDITIONS = {
  above: "is above",
  below: "is below",
  ratio_above: "is above its baseline times",
  ratio_below: "is below its baseline times",
  absent: "stops coming",
};
// An empty text stands for any layer, so the model itself needs a word.
const MODEL = "(model)";
const TEXTS = ["name", "project", "run", "kind", "tensor", "phase", "field", "severity", "advice"];
const NUMBERS = ["for_steps", "for_seconds", "baseline_records"];
export const DRAFT = [
  ...TEXTS,
  ...NUMBERS,
  "layer",
  "tags",
  "when",
  "limit",
  "lower",
  "enabled",
  "on",
];

export function ruleForm(draft, projects, runs, submit) {
  const input = (name, label, attributes = {}) =>
    field(label, h("input", { name, value: draft[name], ...attributes }));
  const numeric = (name, label, placeholder, step = "any") =>
    input(name, label, { type: "number", step, placeholder });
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
    input("tags", "With the tags", { placeholder: "separated by commas" }),
    input("layer", "Layers", { placeholder: `* (a glob, or ${MODEL})` }),
    menu(
      "kind",
      "Kind",
      [["", "any"], ...Object.entries(KINDS), ["metric", "metrics"]],
      draft.name ? "" : "output",
    ),
    input("tensor", "Tensor or metric", { placeholder: "* (a glob)" }),
    menu("phase", "Phase", [["", "any"], "train", "eval"]),
    menu("field", "Statistic", Object.entries(FIELDS), "mean"),
    menu("when", "Condition", Object.entries(CONDITIONS)),
    numeric("limit", "Limit", ""),
    numeric("lower", "Or below", "for a range"),
    numeric("baseline_records", "Records in the baseline", "20", 1),
    numeric("for_steps", "For steps", "0", 1),
    numeric("for_seconds", "For seconds", "0"),
    menu("severity", "Severity", SEVERITIES, "warning"),
    input("advice", "Advice", { maxlength: 500, placeholder: "ends the message" }),
    menu("enabled", "In force", [["", "yes"], "no"]),
    h(
      "div.row",
      runs.length > 0 && menu("on", "Try it on", runOptions(runs)),
      h("button.primary", "Backtest"),
    ),
  );
}

export function ruleOf(draft) {
  const given = (names, read) =>
    names.filter((name) => draft[name]).map((name) => [name, read(draft[name])]);
  const rule = {
    field: "mean",
    ...Object.fromEntries([...given(TEXTS, String), ...given(NUMBERS, Number)]),
  };
  const when = draft.when || "above";
  if (draft.layer) rule.layer = draft.layer === MODEL ? "" : draft.layer;
  if (when === "absent") rule.absent = true;
  else if (draft.limit) rule[when] = Number(draft.limit);
  if (draft.lower && when.endsWith("above"))
    rule[when.replace("above", "below")] = Number(draft.lower);
  return { ...rule, tags: tagsOf(draft.tags), enabled: draft.enabled !== "no" };
}

export function draftOf(rule) {
  const [when, other] = conditionsOf(rule);
  return {
    ...Object.fromEntries([...TEXTS, ...NUMBERS].map((name) => [name, rule[name] || null])),
    layer: rule.layer || MODEL,
    tags:
      rule.tags.map((tag) => (/[,"]|^\s|\s$/.test(tag) ? JSON.stringify(tag) : tag)).join(", ") ||
      null,
    when,
    limit: when === "absent" ? null : rule[when],
    lower: other ? rule[other] : null,
    enabled: rule.enabled ? null : "no",
  };
}

/** One with a comma in it stands between quotes. */
function tagsOf(text) {
  const words = text.match(/"(?:\\.|[^"\\])*"|[^,\s][^,]*/g) ?? [];
  return words.map((word) => (/^".*"$/.test(word) ? JSON.parse(word) : word.trim()));
}

function conditionsOf(rule) {
  return Object.keys(CONDITIONS).filter((name) => (rule[name] ?? false) !== false);
}

export function sentence(rule) {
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
