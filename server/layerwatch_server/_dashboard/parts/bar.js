import { hasToken, isFramed, linkForTab, signOut } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { showKeys } from "../core/keys.js";
import { isDark, toggleTheme } from "../core/theme.js";
import { button } from "./controls.js";

const SECTIONS = [
  ["Runs", "#/", /^\/?$|^\/runs|^\/compare/],
  ["Alerts", "#/alerts", /^\/alerts/],
  ["Rules", "#/rules", /^\/rules/],
  ["Detectors", "#/detectors", /^\/detectors/],
];

export function showBar(path, caller) {
  document.body.classList.toggle("framed", isFramed);
  const logo = h("img", {
    src: new URL("../icon.svg", import.meta.url),
    width: 20,
    height: 20,
    alt: "",
  });
  const sections = SECTIONS.map(([name, href, pattern]) =>
    h("a", { href, "aria-current": pattern.test(path) && "page" }, name),
  );
  fill(
    document.getElementById("bar"),
    h("a.brand", { href: "#/" }, logo, "layerwatch"),
    h("nav", { "aria-label": "Sections" }, sections),
    h("span.push.faint", caller?.token && `${caller.user ?? "token"} · ${caller.role}`),
    isFramed
      ? button("Open in a tab", async () => open(await linkForTab(), "_blank", "noopener"))
      : h("a", { href: "docs" }, "API"),
    button("Keys", showKeys),
    button(isDark() ? "Light" : "Dark", toggleTheme, { "data-key": "theme" }),
    hasToken() && button("Sign out", signOut),
  );
}
