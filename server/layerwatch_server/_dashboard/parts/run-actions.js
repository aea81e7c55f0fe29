// Renaming, tagging, annotating and deleting one run or several.

import { runPath, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { action, field, form, writing } from "./controls.js";

const MOST_NAMED = 10;

/** It is built once, so that a refresh keeps what is typed. */
export class RunActions {
  #page;
  #runs = [];
  #name = h("input", { name: "name", required: true, size: 22 });
  #note = h("input", { name: "note", maxlength: 10_000, size: 30 });
  #renaming;

  /** `onDelete` gets the ids of the runs that are gone. */
  constructor(page, onDelete) {
    this.#page = page;
    const tagging = ({ tag, how }) => this.#change({ [how]: [tag.trim()] });
    this.#renaming = form(
      "form.row",
      ({ name }) => this.#change({ name: name.trim() }),
      field("Name", this.#name),
      h("button", "Rename"),
    );
    this.element = writing(
      this.#renaming,
      form(
        "form.row",
        tagging,
        field("Tag", h("input", { name: "tag", required: true, size: 12 })),
        h("button", { name: "how", value: "add_tags" }, "Add tag"),
        h("button", { name: "how", value: "remove_tags" }, "Remove tag"),
      ),
      form(
        "form.row",
        ({ note }) => this.#change({ note }),
        field("Note", this.#note),
        h("button", "Save note"),
      ),
      action("Delete", () => this.#delete(onDelete), { class: "critical" }),
    );
    this.element.hidden = true;
  }

  show(runs) {
    const idsOf = (some) => some.map((run) => run.id).join();
    if (idsOf(runs) !== idsOf(this.#runs)) {
      this.#name.value = runs[0]?.name ?? "";
      this.#note.value = runs.every((run) => run.note === runs[0].note)
        ? (runs[0]?.note ?? "")
        : "";
    }
    this.#runs = runs;
    this.element.hidden = !runs.length;
    this.#renaming.hidden = runs.length !== 1;
  }

  async #change(change) {
    const { refusal } = await this.#forEach((run) => send("PATCH", runPath(run.id), change));
    this.#page.refresh();
    if (refusal) throw refusal;
  }

  async #delete(onDelete) {
    const names = this.#runs.slice(0, MOST_NAMED).map((run) => run.name);
    const more = this.#runs.length > MOST_NAMED ? ", …" : "";
    const what = `${plural(this.#runs.length, "run")} (${names.join(", ")}${more})`;
    if (!confirm(`Delete ${what} for good, with all records and alerts?`)) return;
    const { done, refusal } = await this.#forEach((run) => send("DELETE", runPath(run.id)));
    if (done.length) onDelete(done);
    if (refusal) throw refusal;
  }

  /** One run's refusal does not keep the others from their change. */
  async #forEach(act) {
    const [done, causes] = [[], []];
    for (const run of this.#runs) {
      await act(run).then(
        () => done.push(run.id),
        (error) => causes.push(`${run.name}: ${error.message}`),
      );
    }
    const more = causes.length > MOST_NAMED ? ` And ${causes.length - MOST_NAMED} more.` : "";
    return {
      done,
      refusal: causes.length && new Error(causes.slice(0, MOST_NAMED).join(" ") + more),
    };
  }
}
