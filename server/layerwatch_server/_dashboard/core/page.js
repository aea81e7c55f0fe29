// One view's life: its state in the address, its requests, and its live updates.

import { ApiError, get, parameters } from "./api.js";
import { fill, h, prose } from "./dom.js";

const LEAST_PAUSE_MS = 2000;
// A view that is costly to load asks less often, so that open tabs cannot crowd the server.
const PAUSE_PER_LOAD = 5;

export function href(path, query = {}) {
  const text = String(parameters(query));
  return `#/${path}${text && `?${text}`}`;
}

export class Page {
  #main;
  #root = h("div");
  #failure = h("div");
  #path;
  #state;
  #load = () => {};
  #loading = new AbortController();
  #timer = null;
  #isClosed = false;
  #kept = new Map();
  #used = new Set();
  // How far down it was when the user left it, until it is there again.
  #place = history.state?.place ?? 0;
  // What single keys do here.
  keys = {};

  constructor(main) {
    const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
    this.#main = main;
    this.#path = path;
    this.#state = new URLSearchParams(query.join("?"));
    main.replaceChildren(this.#root, this.#failure);
    scrollTo(0, 0);
  }

  /** A view lays the page out, and returns the function that loads it, again and again. */
  start(view, encoded) {
    try {
      this.#load = view(this, ...encoded.map(decodeURIComponent)) ?? this.#load;
    } catch (error) {
      return this.#fail(error);
    }
    this.refresh();
  }

  notePlace() {
    if (!this.#place && history.state?.place !== scrollY)
      history.replaceState({ place: scrollY }, "");
  }

  close() {
    this.#isClosed = true;
    this.#loading.abort();
    clearTimeout(this.#timer);
    for (const plot of this.#root.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
    showBanner("");
  }

  show(title, ...content) {
    this.title = title;
    this.#root.replaceChildren(...content);
  }

  set title(text) {
    document.title = `${text} · layerwatch`;
  }

  value(name, fallback = null) {
    return this.#state.get(name) ?? fallback;
  }

  values(name) {
    return this.#state.getAll(name);
  }

  /** The state if it is among the options, or else the first of them. */
  among(name, options) {
    return options.includes(this.value(name)) ? this.value(name) : options[0];
  }

  count(name) {
    return /^\d{1,15}$/.test(this.value(name, "")) ? Number(this.value(name)) : null;
  }

  set(changes) {
    // A place in one list means nothing in another.
    if (!("pick" in changes || "column" in changes)) this.#state.delete("cursor");
    for (const name of Object.keys(changes)) this.#state.delete(name);
    for (const [name, value] of parameters(changes)) this.#state.append(name, value);
    const text = String(this.#state);
    const address = `#/${this.#path}${text && `?${text}`}`;
    if (address !== location.hash) history.pushState({ place: scrollY }, "", address);
    this.refresh();
  }

  async refresh() {
    if (this.#isClosed) return;
    clearTimeout(this.#timer);
    this.#loading.abort();
    this.#loading = new AbortController();
    const { signal } = this.#loading;
    const started = performance.now();
    this.#main.ariaBusy = "true";
    this.#used.clear();
    try {
      await this.#load((path, query, version) => this.#get(path, query, version, signal));
      signal.throwIfAborted();
      showBanner("");
      if (this.#root.hidden) return this.#recover();
      if (this.#place) scrollTo(0, this.#place);
      this.#place = 0;
      for (const key of this.#kept.keys()) if (!this.#used.has(key)) this.#kept.delete(key);
    } catch (error) {
      if (signal.aborted) return;
      if (error.isPassing)
        showBanner(`${error.message} What you see may be out of date. Trying again…`);
      else if (!this.#fail(error)) return;
    }
    this.#main.ariaBusy = "false";
    this.#wait(Math.max(LEAST_PAUSE_MS, PAUSE_PER_LOAD * (performance.now() - started)));
  }

  /** Plots that were drawn while hidden have no width, so the view begins anew. */
  #recover() {
    dispatchEvent(new HashChangeEvent("hashchange"));
  }

  #wait(milliseconds) {
    const again = () => (document.hidden ? this.#wait(LEAST_PAUSE_MS / 4) : this.refresh());
    this.#timer = setTimeout(again, milliseconds);
  }

  /** With a `version`, the last answer is given again for as long as that stays the same. */
  async #get(path, query = {}, version, signal) {
    const key = `${path}?${parameters(query)}`;
    this.#used.add(key);
    const kept = this.#kept.get(key);
    const isKept = version !== undefined && kept?.version === version;
    const answer = isKept ? kept.answer : await get(path, query, signal);
    signal.throwIfAborted();
    if (version !== undefined) this.#kept.set(key, { version, answer });
    return answer;
  }

  /** Whether to try again. A run's link may be opened before the run has arrived. */
  #fail(error) {
    if (!(error instanceof ApiError || error instanceof URIError)) console.error(error);
    this.#main.ariaBusy = "false";
    const ways = [h("a", { href: "#/" }, "See the runs")];
    if (this.#state.size) ways.push(h("a", { href: `#/${this.#path}` }, "Reset this view"));
    const cause = h("p.problem", { role: "alert" }, prose(error.message));
    const title = error.status === 404 ? "Not found" : "This cannot be shown";
    this.title = title;
    this.#root.hidden = true;
    fill(this.#failure, h("section.card.narrow", h("h1", title), cause, h("p.row", ways)));
    return error.status === 404;
  }
}

function showBanner(text) {
  fill(document.getElementById("banner"), text || null);
}
