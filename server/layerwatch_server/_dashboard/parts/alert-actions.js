// Acknowledging, closing and silencing an alert, and who has done so.

import { send } from "../core/api.js";
import { fill, h, table } from "../core/dom.js";
import { timeOf, when } from "../core/format.js";
import { escaped } from "../core/glob.js";
import { recall, remember } from "../core/storage.js";
import { hasLasted } from "./alerts.js";
import { action, field, form, select, writing } from "./controls.js";

const DURATIONS = [
  [3600, "1 hour"],
  [8 * 3600, "8 hours"],
  [86400, "1 day"],
  [7 * 86400, "1 week"],
];
const SCOPES = [
  ["run", "its rules, in this run"],
  ["all", "all rules, in this run"],
  ["project", "its rules, in the project"],
];

/** The forms under one alert. They are built once, so that a refresh keeps what is typed. */
export class AlertActions {
  #page;
  #alert = null;
  #note = h("input", {
    name: "note",
    maxlength: 2000,
    placeholder: "what you are doing about it",
    size: 28,
  });
  #name = field("Your name", h("input", { name: "user", size: 12, value: recall("user") }));
  #silences = h("div");
  #close = h("button", { name: "verb", value: "close" }, "Close");

  constructor(page) {
    this.#page = page;
    const forms = writing(
      form(
        "form.row",
        (values) => this.#remark(values),
        field("Note", this.#note),
        this.#name,
        h("button.primary", { name: "verb", value: "acknowledge" }, "Acknowledge"),
        this.#close,
      ),
      form(
        "form.row.push",
        (values) => this.#silence(values),
        field("Mute", select(SCOPES, "run", { name: "scope" })),
        field("For", select(DURATIONS, 3600, { name: "seconds" })),
        h("button", "Silence"),
      ),
    );
    this.element = h("div.actions", forms, this.#silences);
    // There is nothing to act on until the alert has loaded.
    this.element.hidden = true;
  }

  show(alert, caller) {
    this.element.hidden = false;
    this.#alert = alert;
    this.#name.hidden = caller.user !== null || caller.token !== null;
    this.#close.hidden = !hasLasted(alert);
    const said = ({ rule, until }) =>
      `${rule === "*" ? "All rules are" : `${rule} is`} muted until ${timeOf(until)}.`;
    fill(
      this.#silences,
      alert.silences.map((each) => h("div.row", said(each), ending(this.#page, each))),
    );
  }

  async #remark({ verb, note, user }) {
    remember("user", user.trim() || null);
    await send("POST", `alerts/${this.#alert.id}/${verb}`, { note, user: user.trim() || null });
    this.#note.value = "";
    this.#page.refresh();
  }

  /** Only up to the severity that is on the screen, so that nothing graver is muted unseen. */
  async #silence({ scope, seconds }) {
    const { project, run_id, severity, cause, effects } = this.#alert;
    const run = scope === "project" ? "*" : escaped(run_id);
    const rules = new Map(scope === "all" ? [["*", severity]] : []);
    for (const each of scope === "all" ? [] : [cause, ...effects.filter((e) => e.separate)])
      if (rules.get(each.rule) !== "critical") rules.set(each.rule, each.severity);
    for (const [rule, severity] of rules)
      await send("POST", "silences", { project, run, rule, severity, seconds: Number(seconds) });
    this.#page.refresh();
  }
}

export function ending(page, silence) {
  const end = () => send("DELETE", `silences/${silence.id}`).then(() => page.refresh());
  return writing(action("End", end, { "data-key": `end ${silence.id}` }));
}

export function remarksOf({ acknowledgements, closed }) {
  const row = (verb, { time, user, note }) => [when(time), `${verb} by ${user ?? "someone"}`, note];
  const rows = acknowledgements.map((each) => row("Acknowledged", each));
  if (closed) rows.push(row("Closed", closed));
  return rows.length > 0 && table(["When", "What", "Note"], rows);
}
