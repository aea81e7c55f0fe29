// The users' rules, and a form that tries a new one on a stored run before it is saved.

import { drawLines } from "../charts/lines.js";
import { Plot } from "../charts/plot.js";
import { Steps } from "../charts/steps.js";
import { runPath, send } from "../core/api.js";
import { card, fill, h, link, note, table } from "../core/dom.js";
import { plural, seriesName } from "../core/format.js";
import { matches } from "../core/glob.js";
import { href } from "../core/page.js";
import { alertTable } from "../parts/alerts.js";
import { action, writing } from "../parts/controls.js";
import { DRAFT, draftOf, ruleForm, ruleOf, sentence } from "../parts/rule-form.js";
import { versionOf } from "../parts/runs.js";

const MOST_LINES = 6;

export default function rules(page) {
  const steps = new Steps(page);
  const [list, editor, verdict] = [h("div"), h("div"), h("div")];
  const plot = new Plot(steps, "Backtest");
  const saving = action("Save the rule", store, { class: "primary" });
  const save = saving.firstChild;
  const trial = card("Backtest", h("span.push", writing(saving)), verdict, plot.element);
  // The project and the name of the rule that is being edited.
  const original = page.value("was") && { project: page.value("was_in"), name: page.value("was") };
  const title = original ? `Edit the rule ${original.name}` : "Write a rule";
  const composing = h("section.card.changes", h("header", h("h2", title)), editor);
  trial.hidden = true;
  page.show("Rules", h("section.card", h("header", h("h1", "Rules")), list), composing, trial);
  const draft = () => Object.fromEntries(DRAFT.map((name) => [name, page.value(name, "")]));
  // Only what has been tried is saved.
  let [tried, isEdited] = [null, false];
  editor.addEventListener("input", () => {
    [save.disabled, isEdited] = [true, true];
  });

  async function store() {
    const rule = ruleOf(draft());
    const replace = original?.name === rule.name && original.project === rule.project;
    await send("POST", "rules", rule, { replace });
    if (original && !replace) await remove(original);
    location.assign("#/rules");
  }

  function remove({ project, name }) {
    return send("DELETE", `rules/${encodeURIComponent(name)}`, undefined, { project });
  }

  function submit(values) {
    [tried, isEdited] = [null, false];
    page.set(Object.fromEntries(DRAFT.map((name) => [name, values[name]?.trim() || null])));
  }

  function row(rule) {
    const drop = () =>
      confirm(`Delete the rule ${rule.name}?`) && remove(rule).then(() => page.refresh());
    const actions = h(
      "span.row.changes",
      link(href("rules", { ...draftOf(rule), was: rule.name, was_in: rule.project }), "Edit"),
      writing(action("Delete", drop, { "data-key": `${rule.project} ${rule.name}` })),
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
    const none = note(
      "There are no rules of your own. ",
      link("#/detectors", "The built-in detectors"),
      " need none.",
    );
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
