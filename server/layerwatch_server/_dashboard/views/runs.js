// Every run, to filter, sort, pick from and change.

import { sparkline } from "../charts/sparkline.js";
import { badge, fill, h, link, note, prose, table } from "../core/dom.js";
import { count, when } from "../core/format.js";
import { href } from "../core/page.js";
import { filterOf, otherReadings } from "../core/run-filter.js";
import { adder, button, choice, pager, remover, search } from "../parts/controls.js";
import { RunActions } from "../parts/run-actions.js";
import { cellOf, columnOptions, partsOf, titleOf, usualColumns } from "../parts/run-columns.js";
import { healthBadges, runLink, stateBadge, versionOf } from "../parts/runs.js";

const PAGE = 100;
// The most runs that one request names.
const MOST_PICKED = 200;
const STATES = ["running", "finished", "failed", "preempted", "lost"];
const HEALTHS = ["healthy", ["partial", "partly watched"], "warning", "critical"];

export default function runs(page) {
  const [choices, picking, list] = [h("span.row"), h("span.push"), h("div.runs")];
  const filter = search(page, "q", "Filter", 'name   tag:"a b"   lr<0.01   best.loss<0.2');
  filter.lastChild.size = 38;
  const actions = new RunActions(page, (gone) =>
    page.set({ pick: page.values("pick").filter((id) => !gone.includes(id)) }),
  );
  const header = h("header", h("h1", "Runs"), filter, choices, picking);
  const overview = h("section.card", header, actions.element, list);
  const welcome = h("div");
  page.show("Runs", welcome, overview);
  let trends = new Map();

  return async (get) => {
    const picked = page.values("pick").slice(0, MOST_PICKED);
    const compare = () => location.assign(href("compare", { run: picked }));
    const label = picked.length < 2 ? "Pick runs to compare" : `Compare ${picked.length} runs`;
    const look = { class: "primary", disabled: picked.length < 2, title: picked.join() };
    fill(picking, button(label, compare, look));
    let found;
    try {
      found = await matching(page, get);
    } catch (error) {
      if (error.status !== 422) throw error;
      return fill(list, h("p.note.problem", prose(error.message)));
    }
    const { items: projects } = await get("projects", {}, found.items.map((run) => run.id).join());
    overview.hidden = !projects.length;
    fill(welcome, !projects.length && (await firstSteps(get)));
    const chosen = page.values("column");
    const columns = chosen.length ? chosen.filter(Boolean) : usualColumns(found.items);
    const sorted = page.value("sort", "").replace(/^-/, "");
    if (sorted.includes(".") && !chosen.length && !columns.includes(sorted)) columns.push(sorted);
    fill(
      choices,
      choice(page, "project", "Project", [["", "all"], ...projects.map((each) => each.name)]),
      choice(page, "state", "State", [["", "any"], ...STATES]),
      choice(page, "health", "Health", [["", "any"], ...HEALTHS]),
      adder(page, "column", "Column", columnOptions(found.items), columns),
    );
    const curve = columns.find((column) => column.startsWith("last."));
    const show = () => fill(list, listOf(page, found, columns, curve, trends));
    show();
    actions.show(picked.length ? (await get("runs", { id: picked })).items : []);
    trends = await trendsOf(get, found.items, curve);
    show();
  };
}

async function matching(page, get) {
  const [text, query] = [page.value("q", ""), { limit: PAGE, details: true }];
  for (const name of ["project", "state", "sort", "cursor"]) query[name] = page.value(name);
  const ask = ({ health = [], ...filter }) =>
    get("runs", { ...query, ...filter, health: health.length ? health : page.value("health") });
  const typed = await ask(filterOf(text)).catch((error) => {
    if (error.status !== 422) throw error;
    return { items: [], error };
  });
  for (const reading of typed.items.length ? [] : otherReadings(text)) {
    const found = await ask(reading);
    if (found.items.length) return found;
  }
  if (typed.error) throw typed.error;
  return typed;
}

function listOf(page, { items, next }, columns, curve, trends) {
  const pages = pager(page, next);
  if (!items.length) return [note("No run matches. ", link("#/", "Clear the filters.")), pages];
  const trendOf = (run) => trends.get(`${curve} ${run.id}`);
  const rows = items.map((run) => [
    pickBox(page, [run], `Pick ${run.name}`),
    [
      h(
        "span.row",
        runLink(run),
        run.tags.map((tag) => badge("resolved", tag)),
      ),
      run.note && h("div.faint.brief", { title: run.note }, run.note),
    ].filter(Boolean),
    run.project,
    stateBadge(run),
    healthBadges(run),
    ...columns.map((column) =>
      column === curve && trendOf(run)
        ? h("span.field", sparkline(trendOf(run)), cellOf(run, column))
        : cellOf(run, column),
    ),
    run.owner,
    count(run.last_step),
    h("span.faint.brief", when(run.created)),
  ]);
  const fixed = (...pairs) => pairs.map(([text, key]) => heading(page, text, key));
  const own = (column) => remover(page, "column", column, columns, titleOf(column));
  const headings = [
    h("th", pickBox(page, items, "Pick all of these")),
    ...fixed(["Run", "name"], ["Project", "project"], ["State", "state"], ["Health", "health"]),
    ...columns.map((column) => heading(page, titleOf(column), column, own(column))),
    ...fixed(["Owner", "owner"], ["Last step", "last_step"], ["Started", "created"]),
  ];
  return [table(headings, rows), pages];
}

function heading(page, text, key, more = null) {
  const sort = page.value("sort", "-created");
  const order = sort === key ? "ascending" : sort === `-${key}` && "descending";
  const flip = () => page.set({ sort: page.value("sort") === key ? `-${key}` : key });
  const arrow = { ascending: " ↑", descending: " ↓" }[order] ?? "";
  return h("th", { "aria-sort": order }, button(text + arrow, flip, { "data-key": key }), more);
}

function pickBox(page, runs, label) {
  const ids = runs.map((run) => run.id);
  function onchange({ target }) {
    const others = page.values("pick").filter((id) => !ids.includes(id));
    page.set({ pick: target.checked ? [...others, ...ids].slice(0, MOST_PICKED) : others });
  }
  const checked = ids.every((id) => page.values("pick").includes(id));
  const names = { "aria-label": label, "data-key": `pick ${ids.join()}` };
  return h("input", { type: "checkbox", checked, onchange, ...names });
}

/** Runs that have ended are asked for apart, so that their answer can be kept. */
async function trendsOf(get, runs, column) {
  const [trends, [, tensor]] = [new Map(), partsOf(column ?? "")];
  const having = runs.filter((run) => column && Object.hasOwn(run.metrics, tensor));
  for (const isLive of [true, false]) {
    const group = having.filter((run) => (run.state === "running") === isLive);
    if (!group.length) continue;
    const query = { run: group.map((run) => run.id), layer: "", tensor, points: 80 };
    const { items } = await get("series", query, versionOf(...group));
    for (const series of items.filter(({ kind }) => kind === "metric" || kind === "signal"))
      trends.set(`${column} ${series.run_id}`, series);
  }
  return trends;
}

async function firstSteps(get) {
  const [health, caller] = await Promise.all([get("health", {}, 0), get("me", {}, 0)]);
  const address = `tcp://${location.hostname}:${health.ingest_port}`;
  const options = [`server="${address}"`];
  if (!caller.projects.includes("*")) options.push(`project=${JSON.stringify(caller.projects[0])}`);
  const python = `import layerwatch

with layerwatch.watch(model, optimizer, ${options.join(", ")}) as run:
    for x, y in loader:
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)`;
  return h(
    "section.card.narrow",
    h("h1", "No runs yet"),
    h(
      "p",
      "Start your script with ",
      h("code", `layerwatch run --server ${address}`),
      ", or add these lines to it.",
    ),
    h("pre", python),
    health.auth && h("p", "Set ", h("code", "LAYERWATCH_TOKEN"), " to a token that may write."),
    h("p.faint", "Or look around first with ", h("code", "layerwatch demo"), "."),
  );
}
