import { h, table } from "./dom.js";
import { toggleTheme } from "./theme.js";

const HELP = [
  ["r", "Runs"],
  ["a", "Alerts"],
  ["/", "Filter"],
  ["+ −", "Zoom in and out"],
  [", .", "Earlier and later steps"],
  ["0", "All steps"],
  ["j k", "The next and the previous layer"],
  ["t", "Light or dark"],
  ["?", "This list"],
];

const EVERYWHERE = {
  r: () => location.assign("#/"),
  a: () => location.assign("#/alerts"),
  t: toggleTheme,
  "/": () => document.querySelector("input[type=search]")?.focus(),
  "?": showKeys,
};

export function listenToKeys(currentPage) {
  addEventListener("keydown", (event) => {
    const isTyping = event.target.closest?.("input:not([type=checkbox]), select, dialog");
    const action = currentPage()?.keys[event.key] ?? EVERYWHERE[event.key];
    if (action && !(isTyping || event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      action();
    }
  });
}

export function showKeys() {
  const rows = HELP.map(([keys, effect]) => [h("kbd", keys), effect]);
  const dialog = h(
    "dialog",
    { "aria-label": "Keys", onclose: () => dialog.remove() },
    table(["Key", ""], rows),
    h("p.faint", "Drag across a plot to zoom, and double-click to see all steps."),
    h("button", { onclick: () => dialog.close() }, "Close"),
  );
  document.body.append(dialog);
  dialog.showModal();
}
