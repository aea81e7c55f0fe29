// Every run, to filter, sort and pick from.

import { runPath } from "../core/api.js";
import { badge, fill, h, link, note, table } from "../core/dom.js";
import { count, when } from "../core/format.js";
import { href } from "../core/page.js";
import { sparkline } from "../charts/sparkline.js";
import { button, choice, pager, search } from "../parts/controls.js";
import { healthBadges, mainMetric, runLink, stateBadge, versionOf } from "../parts/runs.js";

const PAGE = 50;
const STATES = ["running", "finished", "failed", "preempted", "lost"];
const HEADINGS = [
  ["Run", "name"],
  ["Project", "project"],
  ["State", "state"],
  ["Health"],
  ["Owner", "owner"],
  ["Last step", "last_step"],
  ["Loss"],
  ["Started", "created"],
];

export default function runs(page) {
  const [choices, picking, list] = [h("span.row"), h("span.push"), h("div")];
  const filter = search(page, "q", "Filter", "name   owner:NAME   tag:NAME   lr<0.01");
  filter.lastChild.size = 40;
  const overview = h("section.card", h("header", h("h1", "Runs"), filter, choices, picking), list);
  const welcome = h("div");
  page.show("Runs", welcome, overview);
  let trends = new Map();

  return async (get) => {
    const picked = page.values("pick");
    const query = { ...conditions(page.value("q", "")), limit: PAGE };
    for (const name of ["project", "state", "sort", "cursor"]) query[name] = page.value(name);
    const compare = () => location.assign(href("compare", { run: picked }));
    const label = picked.length < 2 ? "Pick runs to compare" : `Compare ${picked.length} runs`;
    fill(
      picking,
      button(label, compare, {
        class: "primary",
        disabled: picked.length < 2,
        title: picked.join(),
      }),
    );
    let found;
    try {
      found = await get("runs", query);
    } catch (error) {
      if (error.status !== 422) throw error;
      return fill(list, h("p.note.problem", error.message));
    }
    const { items: projects } = await get("projects", {}, found.items.map((run) => run.id).join());
    overview.hidden = !projects.length;
    fill(welcome, !projects.length && (await firstSteps(get)));
    fill(
      choices,
      choice(page, "project", "Project", [["", "all"], ...projects.map((each) => each.name)]),
      choice(page, "state", "State", [["", "any"], ...STATES]),
    );
    const show = () => fill(list, listOf(page, found, trends));
    show();
    trends = await lossTrends(get, found.items);
    show();
  };
}

function conditions(text) {
  const query = { tag: [], config: [] };
  const words = [];
  for (const word of text
    .replace(/\s*([<>!]?=|[<>])\s*/g, "$1")
    .split(/\s+/)
    .filter(Boolean)) {
    const [, key, value] = /^(owner|tag):(.+)/.exec(word) ?? [];
    if (key === "owner") query.owner = value;
    else if (key === "tag") query.tag.push(value);
    else if (/^[\w./-]+([<>!]?=|[<>])./.test(word)) query.config.push(word);
    else words.push(word.replaceAll("[", "[[]"));
  }
  // Globs tell case apart, and people who search do not.
  const eitherCase = (letter) => `[${letter.toLowerCase()}${letter.toUpperCase()}]`;
  const name = words.length ? `*${words.join("*").replace(/[a-z]/gi, eitherCase)}*` : null;
  return { ...query, name };
}

function listOf(page, { items, next }, trends) {
  const pages = pager(page, next);
  if (!items.length) return [note("No run matches. ", link("#/", "Clear the filters.")), pages];
  const rows = items.map((run) => [
    pickBox(page, run),
    h(
      "span.row",
      runLink(run),
      run.tags.map((tag) => badge("resolved", tag)),
    ),
    run.project,
    stateBadge(run),
    healthBadges(run),
    run.owner,
    count(run.last_step),
    trends.has(run.id) && sparkline(trends.get(run.id)),
    h("span.faint", when(run.created)),
  ]);
  return [table(["", ...HEADINGS.map((each) => heading(page, ...each))], rows), pages];
}

function heading(page, text, key) {
  if (!key) return text;
  const sort = page.value("sort", "-created");
  const order = sort === key ? "ascending" : sort === `-${key}` && "descending";
  const flip = () => page.set({ sort: page.value("sort") === key ? `-${key}` : key });
  const arrow = { ascending: " ↑", descending: " ↓" }[order] ?? "";
  return h("th", { "aria-sort": order }, button(text + arrow, flip, { "data-key": key }));
}

function pickBox(page, run) {
  function onchange({ target }) {
    const others = page.values("pick").filter((id) => id !== run.id);
    page.set({ pick: target.checked ? [...others, run.id] : others });
  }
  const checked = page.values("pick").includes(run.id);
  const names = { "aria-label": `Pick ${run.name}`, "data-key": `pick ${run.id}` };
  return h("input", { type: "checkbox", checked, onchange, ...names });
}

/** Runs that have ended are asked for apart, so that their answer can be kept. */
async function lossTrends(get, runs) {
  const trends = new Map();
  const read = async (group, tensor) => {
    const query = { run: group.map((run) => run.id), layer: "", tensor, points: 80 };
    const { items } = group.length
      ? await get("series", query, versionOf(...group))
      : { items: [] };
    const curves = items.filter(({ kind }) => kind === "metric" || kind === "signal");
    for (const series of curves) trends.set(series.run_id, series);
  };
  const training = runs.filter((run) => run.mode === "train");
  await read(
    training.filter((run) => run.state === "running"),
    "loss",
  );
  await read(
    training.filter((run) => run.state !== "running"),
    "loss",
  );
  for (const run of training.filter((each) => !trends.has(each.id))) {
    const { items } = await get(runPath(run.id, "names"), { kind: "metric" }, versionOf(run));
    const tensor = mainMetric(items.map((name) => name.tensor));
    if (tensor !== undefined) await read([run], tensor);
  }
  return trends;
}

async function firstSteps(get) {
  const [health, caller] = await Promise.all([get("health", {}, 0), get("me", {}, 0)]);
  const options = [`server="tcp://${location.hostname}:${health.ingest_port}"`];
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
    h("p", "Add these lines to a training script, and its run appears here."),
    h("pre", python),
    health.auth && h("p", "Set ", h("code", "LAYERWATCH_TOKEN"), " to a token that may write."),
    h("p.faint", "Or look around first with ", h("code", "layerwatch demo"), "."),
  );
}
