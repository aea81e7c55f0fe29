// Incidents, the newest first, the silences in force, and how delivery is going.

import { runPath } from "../core/api.js";
import { badge, card, fill, h, link, note, table } from "../core/dom.js";
import { count, when } from "../core/format.js";
import { href } from "../core/page.js";
import { ending } from "../parts/alert-actions.js";
import { alertTable } from "../parts/alerts.js";
import { choice, pager } from "../parts/controls.js";
import { runLink } from "../parts/runs.js";

const PAGE = 50;
const LATEST_ENDED = 20;
const MOST_NAMED_RUNS = 100;
const DELIVERY = {
  ok: ["healthy", "working"],
  retrying: ["warning", "failing, and trying again"],
  gone: ["critical", "refused for good"],
};
const STATES = ["firing", "resolved", "all"];

export default function alerts(page) {
  const [tools, list, ended, silences] = [h("span.row"), h("div"), h("div"), h("div")];
  const [failing, deliveries] = [h("div"), h("div")];
  const write = h("a.button.push.changes", { href: "#/rules" }, "Write a rule");
  const incidents = h("section.card", h("header", h("h1", "Alerts"), tools, write), list);
  page.show("Alerts", failing, incidents, ended, silences, deliveries);

  return async (get) => {
    const state = page.among("state", STATES);
    const query = { state: state === "all" ? null : state, order: "desc", limit: PAGE };
    for (const name of ["run", "project", "cursor"]) query[name] = page.value(name);
    const lasted = { ...query, state: null, resolution: "run_ended", limit: LATEST_ENDED };
    const [found, left, held, destinations, projects, run] = await Promise.all([
      get("alerts", query),
      state === "firing" && !query.cursor ? get("alerts", lasted) : { items: [] },
      get("silences"),
      get("destinations"),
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
    fill(silences, held.items.length > 0 && (await silenceCard(page, get, held.items)));
    const broken = destinations.items
      .filter((each) => each.state !== "ok")
      .map((each) => each.name);
    const warning = h(
      "p.problem",
      `Alerts are not reaching ${broken.join(", ")}. See Delivery below.`,
    );
    fill(failing, broken.length > 0 && h("section.card", warning));
    fill(deliveries, destinations.items.length > 0 && deliveryCard(destinations.items));
  };
}

async function silenceCard(page, get, silences) {
  const id = [...new Set(silences.map((each) => each.run))].slice(0, MOST_NAMED_RUNS);
  const runs = new Map((await get("runs", { id }, 0)).items.map((run) => [run.id, run]));
  const any = (glob) => (glob === "*" ? "all" : glob);
  const rows = silences.map((each) => [
    any(each.project),
    runs.has(each.run) ? runLink(runs.get(each.run)) : any(each.run),
    any(each.rule),
    any(each.layer),
    each.severity,
    each.comment,
    when(each.until),
    ending(page, each),
  ]);
  const headings = ["Project", "Run", "Rule", "Layer", "Up to", "Comment", "Ends", ""];
  return card("Silences", null, table(headings, rows));
}

function deliveryCard(destinations) {
  const rows = destinations.map((each) => [
    each.name,
    each.type,
    badge(...DELIVERY[each.state]),
    count(each.delivered),
    each.failed ? h("span.problem", count(each.failed)) : "0",
    each.last_error,
  ]);
  return card(
    "Delivery",
    null,
    table(["Destination", "Type", "State", "Delivered", "Given up", "Last error"], rows),
  );
}
