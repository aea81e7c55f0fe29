import { recall, remember } from "./storage.js";

const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");
let listener = () => {};

export function onThemeChange(callback) {
  listener = callback;
}

export function isDark() {
  return root.dataset.theme === "dark";
}

export function toggleTheme() {
  remember("theme", isDark() ? "light" : "dark");
  apply();
}

export function colour(name) {
  return getComputedStyle(root).getPropertyValue(`--${name}`).trim();
}

export function colours(name) {
  return colour(name).split(/,\s*/);
}

function apply() {
  root.dataset.theme = recall("theme") ?? (system.matches ? "dark" : "light");
  listener();
}

system.addEventListener("change", apply);
apply();
