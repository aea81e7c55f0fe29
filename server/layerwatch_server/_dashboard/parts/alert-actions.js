// Acknowledging, closing and silencing an alert, and who has done so.

import { send } from "../core/api.js";
import { h, table } from "../core/dom.js";
import { when } from "../core/format.js";
import { recall, remember } from "../core/storage.js";
import { hasLasted } from "./alerts.js";
import { field, form, select } from "./controls.js";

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
  #close = h("button", { name: "action", value: "close" }, "Close");

  constructor(page) {
    this.#page = page;
    this.element = h(
      "div.row.actions.changes",
      form(
        "form.row",
        (values) => this.#remark(values),
        field("Note", this.#note),
        this.#name,
        h("button.primary", { name: "action", value: "acknowledge" }, "Acknowledge"),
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
    // There is nothing to act on until the alert has loaded.
    this.element.hidden = true;
  }

  show(alert, caller) {
    this.element.hidden = false;
    this.#alert = alert;
    this.#name.hidden = caller.user !== null || caller.token !== null;
    this.#close.hidden = !hasLasted(alert);
  }

  async #remark({ action, note, user }) {
    remember("user", user.trim() || null);
    await send("POST", `alerts/${this.#alert.id}/${action}`, { note, user: user.trim() || null });
    this.#note.value = "";
    this.#page.refresh();
  }

  /** Only up to the severity that is on the screen, so that nothing graver is muted unseen. */
  async #silence({ scope, seconds }) {
    const { project, run_id, severity, cause, effects } = this.#alert;
    const run = scope === "project" ? "*" : run_id.replace(/[[*?]/g, "[$&]");
    const rules = new Map(scope === "all" ? [["*", severity]] : []);
    for (const each of scope === "all" ? [] : [cause, ...effects.filter((e) => e.separate)])
      if (rules.get(each.rule) !== "critical") rules.set(each.rule, each.severity);
    for (const [rule, severity] of rules)
      await send("POST", "silences", { project, run, rule, severity, seconds: Number(seconds) });
    this.#page.refresh();
  }
}

export function remarksOf({ acknowledgements, closed }) {
  const row = (verb, { time, user, note }) => [when(time), `${verb} by ${user ?? "someone"}`, note];
  const rows = acknowledgements.map((each) => row("Acknowledged", each));
  if (closed) rows.push(row("Closed", closed));
  return rows.length > 0 && table(["When", "What", "Note"], rows);
}
