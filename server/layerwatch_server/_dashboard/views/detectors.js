// The built-in detectors of a project, and a form that tries other settings before they are saved.

import { runPath, send } from "../core/api.js";
import { badge, card, fill, h, link, prose, table } from "../core/dom.js";
import { plural } from "../core/format.js";
import { href } from "../core/page.js";
import { alertTable } from "../parts/alerts.js";
import { action, choice, field, form, select, writing } from "../parts/controls.js";
import { runOptions, SEVERITIES } from "../parts/runs.js";

const MOST_SHOWN = 20;

export default function detectors(page) {
  const [tools, list, editor] = [h("span.row"), h("div"), h("div")];
  page.show("Detectors", editor, h("section.card", h("header", h("h1", "Detectors"), tools), list));
  let edited = null;

  function store(project, name, settings) {
    return send("PUT", `detectors/${name}`, settings, { project });
  }

  function row(project, { name, description, settings, tuned }) {
    const { enabled, severity, ...own } = settings;
    const turn = () =>
      store(project, name, { ...tuned, enabled: !enabled }).then(() => page.refresh());
    const values = Object.entries({ ...own, ...(severity && { severity }) }).map(([key, value]) =>
      h(key in tuned ? "b" : "span.faint", `${key} ${value}`),
    );
    return [
      link(href("detectors", { project, name }), name),
      prose(description.split("\n")[0]),
      h("span.row", values),
      badge(...(enabled ? ["healthy", "on"] : ["warning", "off"])),
      writing(
        action(enabled ? "Turn off" : "Turn on", turn, {
          "aria-label": `Turn ${name} ${enabled ? "off" : "on"}`,
          "data-key": name,
        }),
      ),
    ];
  }

  function editorOf(project, detector, runs) {
    const verdict = h("div");
    const done = () => location.assign(href("detectors", { project }));
    async function submit({ verb, on, ...texts }) {
      const settings = changed(detector, texts);
      if (verb === "save") return store(project, detector.name, settings).then(done);
      fill(verdict, h("p.faint", "Replaying the run…"));
      const replay = (own) =>
        send("POST", runPath(on, "backtest"), { detectors: { [detector.name]: own } });
      try {
        const [now, then] = [
          await replay({ ...detector.settings, enabled: true }),
          await replay({ ...detector.settings, ...settings, enabled: true }),
        ];
        const name = runs.find((run) => run.id === on).name;
        const said = `On ${name}, these settings raise ${plural(then.items.length, "alert")}, and the present ones ${now.items.length}.`;
        const errors = Object.values(then.rule_errors).map((error) => h("p.problem", error));
        fill(
          verdict,
          h("p.lead", said),
          errors,
          then.items.length > 0 && alertTable(then.items.slice(0, MOST_SHOWN), { runId: on }),
        );
      } catch (error) {
        fill(verdict);
        throw error;
      }
    }
    const buttons = h(
      "div.row",
      runs.length > 0 && [
        field("Try it on", select(runOptions(runs), null, { name: "on" })),
        h("button.primary", { name: "verb", value: "try" }, "Backtest"),
      ],
      writing(
        h("button", { name: "verb", value: "save" }, "Save"),
        action("Take all changes back", () => store(project, detector.name, {}).then(done)),
      ),
    );
    const title = `${detector.name}, in ${project === "*" ? "all projects" : project}`;
    return card(
      title,
      null,
      h("p", prose(detector.description)),
      form("form.grid", submit, inputsOf(detector), buttons),
      verdict,
    );
  }

  return async (get) => {
    const [caller, projects] = await Promise.all([get("me", {}, 0), get("projects", {}, 0)]);
    const scopes = [...new Set([...caller.projects, ...projects.items.map((each) => each.name)])];
    const project = page.value("project") ?? scopes[0];
    const { items } = await get("detectors", { project });
    const options = [...new Set([...scopes, project])].map((name) => [
      name,
      name === "*" ? "all" : name,
    ]);
    fill(tools, choice(page, "project", "Project", options, project));
    fill(
      list,
      h(
        "div.incidents",
        table(
          ["Name", "Fires when", "Settings", "", ""],
          items.map((each) => row(project, each)),
        ),
      ),
    );
    const detector = items.find((each) => each.name === page.value("name"));
    // It is built once, so that a refresh keeps what is typed.
    if (detector && edited !== project) {
      const { items: runs } = await get("runs", {
        project: project === "*" ? null : project,
        limit: 100,
      });
      editor.replaceChildren(editorOf(project, detector, runs));
      edited = project;
    }
  };
}

function inputsOf({ settings, settings_schema: { properties } }) {
  return Object.entries(settings).map(([name, value]) => {
    if (name === "enabled")
      return field(
        "In force",
        select(
          [
            ["true", "yes"],
            ["false", "no"],
          ],
          value,
          { name },
        ),
      );
    if (name === "severity")
      return field("Severity", select([["", "its own"], ...SEVERITIES], value ?? "", { name }));
    const input = h("input", { name, value: JSON.stringify(value), required: true });
    return h(
      "div",
      field(name, input),
      h("small.faint", prose(properties[name].description ?? "")),
    );
  });
}

/** What was set before, and what now differs. The rest goes on following the defaults. */
function changed({ settings, tuned }, texts) {
  const read = (text) =>
    text === ""
      ? null
      : /^(true|false|null)$/.test(text)
        ? JSON.parse(text)
        : Number.isFinite(Number(text))
          ? Number(text)
          : text;
  const values = Object.entries(texts).map(([name, text]) => [name, read(text.trim())]);
  return Object.fromEntries(
    values.filter(([name, value]) => name in tuned || value !== settings[name]),
  );
}
