// Inputs whose state is the page's, and forms that say what went wrong.

import { mayWrite } from "../core/api.js";
import { fill, h, prose } from "../core/dom.js";

export function field(label, control) {
  control.ariaLabel = label;
  return h("label.field", h("span", label), control);
}

export function button(text, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, "data-key": text, ...attributes }, text);
}

/** An option is a value, or a value and its label. */
export function select(options, chosen, attributes) {
  const items = options.map((option) => {
    const [value, label = value] = [option].flat();
    return h("option", { value: String(value), selected: String(value) === String(chosen) }, label);
  });
  return h("select", attributes, items);
}

/** It is left out where there is nothing to choose. An empty value stands for none. */
export function choice(page, name, label, options, chosen = page.value(name, "")) {
  const onchange = (event) => page.set({ [name]: event.target.value || null });
  return (
    options.length > 1 && field(label, select(options, chosen, { onchange, "data-key": name }))
  );
}

/** Applied on Enter. */
export function search(page, name, label, placeholder) {
  const onchange = (event) => page.set({ [name]: event.target.value.trim() || null });
  const attributes = { type: "search", placeholder, value: page.value(name, ""), onchange };
  return field(label, h("input", attributes));
}

export function pager(page, next) {
  const first = page.value("cursor") && button("First page", () => page.set({ cursor: null }));
  const later = next && button("Next page", () => page.set({ cursor: next }), { value: next });
  return (first || later) && h("p.row", first, later);
}

/** Controls that change something on the server. A token that may not is told so. */
export function writing(...content) {
  const why = !mayWrite() && h("span.faint", "Your token can only read.");
  return h("fieldset.row.changes", { disabled: !mayWrite() }, content, why);
}

/** A button whose refusal appears beside it. */
export function action(text, act, attributes = {}) {
  const problem = h("span.problem", { role: "alert", hidden: true });
  async function onclick({ currentTarget }) {
    currentTarget.disabled = true;
    await attempt(problem, act);
    currentTarget.disabled = false;
  }
  return h("span.row", button(text, onclick, attributes), problem);
}

/** Adds a value to a list in the page's state. `shown` is that list, or its default. */
export function adder(page, name, label, options, shown) {
  const left = options.filter((option) => !shown.includes([option].flat()[0]));
  const onchange = (event) => page.set({ [name]: [...shown, event.target.value] });
  const picker = select([["", "add…"], ...left], "", { onchange, "data-key": `add ${name}` });
  return left.length > 0 && field(label, picker);
}

/** An empty value stands for a list that the user has emptied. */
export function remover(page, name, value, shown, label = value) {
  const rest = shown.filter((each) => each !== value);
  const remove = () => page.set({ [name]: rest.length ? rest : "" });
  return button("×", remove, { "aria-label": `Remove ${label}`, "data-key": `remove ${value}` });
}

export function labelled(values, labels) {
  return values.map((value) => [value, labels[value]]);
}

/** `act` gets the named inputs' values, and the button's. */
export function form(selector, act, ...content) {
  const problem = h("p.problem", { role: "alert", hidden: true });
  async function onsubmit(event) {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target, event.submitter));
    event.submitter.disabled = true;
    await attempt(problem, () => act(values));
    event.submitter.disabled = false;
  }
  return h(selector, { onsubmit }, content, problem);
}

export async function attempt(problem, act) {
  problem.hidden = true;
  try {
    await act();
  } catch (error) {
    fill(problem, prose(error.message));
    problem.hidden = false;
    problem.scrollIntoView({ block: "nearest" });
  }
}
