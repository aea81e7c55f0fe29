// Incidents, the newest first, and the silences in force.

import { runPath, send } from "../core/api.js";
import { card, fill, h, link, note, table } from "../core/dom.js";
import { when } from "../core/format.js";
import { href } from "../core/page.js";
import { alertTable } from "../parts/alerts.js";
import { attempt, button, choice, pager } from "../parts/controls.js";
import { runLink } from "../parts/runs.js";

const PAGE = 50;
const LATEST_ENDED = 20;
const STATES = ["firing", "resolved", "all"];

export default function alerts(page) {
  const [tools, list, ended, silences] = [h("span.row"), h("div"), h("div"), h("div")];
  const problem = h("p.problem", { role: "alert", hidden: true });
  const write = h("a.button.push.changes", { href: "#/rules" }, "Write a rule");
  const incidents = h("section.card", h("header", h("h1", "Alerts"), tools, write), list);
  page.show("Alerts", incidents, ended, silences, problem);

  function silenceRow(silence) {
    const end = () =>
      attempt(problem, () => send("DELETE", `silences/${silence.id}`).then(() => page.refresh()));
    const ending = button("End", end, { class: "changes", "data-key": `end ${silence.id}` });
    return [
      silence.project,
      silence.run,
      silence.rule,
      silence.layer,
      silence.severity,
      silence.comment,
      when(silence.until),
      ending,
    ];
  }

  return async (get) => {
    const state = page.among("state", STATES);
    const query = { state: state === "all" ? null : state, order: "desc", limit: PAGE };
    for (const name of ["run", "project", "cursor"]) query[name] = page.value(name);
    const lasted = { ...query, state: null, resolution: "run_ended", limit: LATEST_ENDED };
    const [found, left, held, projects, run] = await Promise.all([
      get("alerts", query),
      state === "firing" && !query.cursor ? get("alerts", lasted) : { items: [] },
      get("silences"),
      get("projects", {}, 0),
      query.run && get(runPath(query.run), {}, 0),
    ]);
    fill(
      tools,
      choice(page, "state", "State", STATES, state),
      run
        ? h("span.field", "of ", runLink(run), link("#/alerts", "(see all runs)"))
        : choice(page, "project", "Project", [
            ["", "all"],
            ...projects.items.map((each) => each.name),
          ]),
    );
    const nothing = note(state === "firing" ? "Nothing is firing." : "There are no such alerts.");
    fill(
      list,
      found.items.length ? alertTable(found.items, { hasRuns: true }) : nothing,
      pager(page, found.next),
    );
    const { run: of, project } = query;
    const more = left.next && link(href("alerts", { run: of, project, state: "all" }), "See all");
    fill(
      ended,
      left.items.length > 0 &&
        card("Fired until their run ended", more, alertTable(left.items, { hasRuns: true })),
    );
    const headings = ["Project", "Run", "Rule", "Layer", "Up to", "Comment", "Ends", ""];
    fill(
      silences,
      held.items.length > 0 && card("Silences", null, table(headings, held.items.map(silenceRow))),
    );
  };
}
