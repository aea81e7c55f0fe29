// Shows the view that the address names.

import { onUnauthorized, signInByLink, whoAmI } from "./core/api.js";
import { h } from "./core/dom.js";
import { listenToKeys } from "./core/keys.js";
import { Page } from "./core/page.js";
import { onThemeChange } from "./core/theme.js";
import { showBar } from "./parts/bar.js";
import alert from "./views/alert.js";
import alerts from "./views/alerts.js";
import compare from "./views/compare.js";
import detectors from "./views/detectors.js";
import inputs from "./views/inputs.js";
import internals from "./views/internals.js";
import layer from "./views/layer.js";
import rules from "./views/rules.js";
import run from "./views/run.js";
import runs from "./views/runs.js";
import signIn from "./views/sign-in.js";

const ROUTES = [
  [/^\/?$/, runs],
  [/^\/runs\/([^/]+)$/, run],
  [/^\/runs\/([^/]+)\/layer$/, layer],
  [/^\/runs\/([^/]+)\/inputs$/, inputs],
  [/^\/runs\/([^/]+)\/internals$/, internals],
  [/^\/compare$/, compare],
  [/^\/detectors$/, detectors],
  [/^\/alerts$/, alerts],
  [/^\/alerts\/(\d+)$/, alert],
  [/^\/rules$/, rules],
];

const RESIZE_MS = 200;

let [page, path, caller, resizing] = [null, "", null, null];

function nowhere(page) {
  const back = h("a", { href: "#/" }, "See the runs.");
  page.show("Not found", h("section.card.narrow", h("h1", "There is no such page"), h("p", back)));
}

function open(view, ...parameters) {
  page?.close();
  page = new Page(document.querySelector("main"));
  page.start(view, parameters);
}

async function route() {
  await signInByLink();
  caller = await whoAmI();
  path = location.hash.slice(1).split("?")[0];
  const [pattern, view] = ROUTES.find(([each]) => each.test(path)) ?? [/^/, nowhere];
  open(view, ...pattern.exec(path).slice(1));
  showBar(path, caller);
}

onUnauthorized((refusal) => {
  [path, caller] = ["", null];
  showBar(path, caller);
  open((page) => signIn(page, refusal, route));
});
onThemeChange(() => {
  showBar(path, caller);
  page?.refresh();
});
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(() => page?.refresh(), RESIZE_MS);
});
// A view is empty until it has loaded, so the browser cannot go back to its place by itself.
history.scrollRestoration = "manual";
addEventListener("scrollend", () => page?.notePlace());
addEventListener("click", () => page?.notePlace(), { capture: true });
// Of a view's several requests, only the first to be given up is awaited.
addEventListener("unhandledrejection", (event) => {
  if (event.reason?.name === "AbortError") event.preventDefault();
});
listenToKeys(() => page);
addEventListener("hashchange", () => {
  route();
  document.querySelector("main").focus({ preventScroll: true });
});
route();
