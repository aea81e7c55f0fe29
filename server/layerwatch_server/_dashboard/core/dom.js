// Builds elements. Strings only ever become text nodes, so no name can become markup.

const SVG = new Set(["svg", "path", "text", "title"]);

/** h("a.button", { href }, "text", child, [more]). The attributes may be left out. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(content));
  return element;
}

const filledWith = new WeakMap();

/** Leaves content that is the same alone, and gives the focus back by `data-key`. */
export function fill(container, ...content) {
  const draft = h("div", null, content);
  if (filledWith.get(container) === draft.innerHTML) return;
  filledWith.set(container, draft.innerHTML);
  const key = container.contains(document.activeElement) && document.activeElement.dataset.key;
  container.replaceChildren(...draft.childNodes);
  if (key) container.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus();
}

export function link(href, ...content) {
  return h("a", { href, "data-key": href }, content);
}

export function card(title, tools, ...content) {
  return h("section.card", h("header", h("h2", title), tools), content);
}

export function note(...content) {
  return h("p.note", null, content);
}

export function badge(tone, text) {
  return h(`span.badge.${tone}`, text);
}

/** A heading is text, or a whole `th`. */
export function table(headings, rows) {
  const head = headings.map((each) => (each instanceof Node ? each : h("th", each)));
  const body = rows.map((cells) =>
    h(
      "tr",
      null,
      cells.map((cell) => h("td", null, cell)),
    ),
  );
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function facts(pairs) {
  const given = pairs.filter(([, value]) => isPresent(value) && value !== "");
  return h(
    "dl.facts",
    given.map(([name, value]) => h("div", h("dt", name), h("dd", null, value))),
  );
}

/** The server's messages put names between backticks. */
export function prose(text) {
  return text.split(/`([^`]*)`/).map((piece, at) => (at % 2 ? h("code", piece) : piece));
}

function nodes(content) {
  return content.flat(Infinity).filter(isPresent);
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}
