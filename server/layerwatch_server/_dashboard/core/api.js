// The public API. Addresses are relative, since a proxy may add a prefix.

import { recall, remember } from "./storage.js";

// The page around a frame could trick a user into a click, so a framed dashboard only reads.
export const isFramed = window.top !== window;

// The token's id, for the user of a private server.
const OWNER = "owner";
const KEPT_FILE_MS = 60_000;

let unauthorized = () => {};
let caller = null;

export class ApiError extends Error {
  /** `status` is 0 where the server gave no answer. `isPrivate` is whether it has an owner. */
  constructor(message, status, isPrivate = false) {
    super(message);
    this.status = status;
    this.isPrivate = isPrivate;
  }

  get isPassing() {
    return this.status === 0 || this.status === 429 || this.status > 500;
  }
}

export function onUnauthorized(callback) {
  unauthorized = callback;
}

/** Whose token is in use, or null. It is asked once. */
export async function whoAmI() {
  if (hasToken())
    caller ??= await request("GET", "api/v1/me", {}, { token: recall("token") }).catch(() => null);
  return caller;
}

export function mayWrite() {
  return caller?.role !== "read";
}

export function hasToken() {
  return recall("token") !== null;
}

export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new ApiError("A token is one word that begins with lw_.", 401);
  caller = await request("GET", "api/v1/me", {}, { token });
  remember("token", caller.token === OWNER ? (await ticketsFor(token)).browser : token);
}

/** A link to a private server carries a brief ticket, which is traded for the browser's own. */
export async function signInByLink() {
  const [path, ...rest] = location.hash.split("?");
  const query = new URLSearchParams(rest.join("?"));
  const ticket = query.get("ticket");
  if (ticket === null) return;
  query.delete("ticket");
  history.replaceState(null, "", query.size ? `${path}?${query}` : path);
  try {
    remember("token", (await ticketsFor(ticket)).browser);
  } catch {
    // The link is an old one, and this browser may still be signed in.
  }
}

/** A frame's storage is not a tab's, so the owner's link takes a ticket along. */
export async function linkForTab() {
  if (caller?.token !== OWNER) return location.href;
  const { link } = await ticketsFor(recall("token"));
  const hash = location.hash || "#/";
  return new URL(`${hash}${hash.includes("?") ? "&" : "?"}ticket=${link}`, location.href).href;
}

function ticketsFor(token) {
  return request("POST", "tickets", {}, { token });
}

export function signOut() {
  remember("token", null);
  location.reload();
}

export function runPath(id, rest = "") {
  return `runs/${encodeURIComponent(id)}${rest && `/${rest}`}`;
}

export function get(path, query = {}, signal = undefined) {
  return authorized("GET", path, query, { signal });
}

export async function send(method, path, body = undefined, query = {}) {
  if (isFramed) throw new ApiError("Open the dashboard in a tab of its own to do this.", 403);
  return authorized(method, path, query, { body });
}

/** Saves the answer as a file. A plain link could not send the token. */
export async function download(path, query, name) {
  const href = URL.createObjectURL(await authorized("GET", path, query, { isFile: true }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_FILE_MS);
}

/** Lists repeat their name, and what is null or undefined is left out. */
export function parameters(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value ?? []].flat().map((each) => [name, each]),
  );
  return new URLSearchParams(pairs);
}

async function authorized(method, path, query, options) {
  try {
    return await request(method, `api/v1/${path}`, query, { token: recall("token"), ...options });
  } catch (error) {
    if (error.status === 401) {
      caller = null;
      unauthorized(error);
    }
    throw error;
  }
}

async function request(method, path, query, { token, body, signal, isFile }) {
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  let response, answer;
  try {
    const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
    response = await fetch(`${path}?${parameters(query)}`, options);
    if (response.status === 204) return null;
    if (isFile && response.ok) return await response.blob();
    answer = response.headers.get("Content-Type")?.includes("json") ? await response.json() : null;
  } catch {
    signal?.throwIfAborted();
    throw new ApiError("The server does not answer.", 0);
  }
  if (response.ok) return answer;
  const cause = answer?.detail ?? `the server answered ${response.status}`;
  const isPrivate = response.headers.get("WWW-Authenticate")?.includes(`realm="${OWNER}"`);
  throw new ApiError(`${cause[0].toUpperCase()}${cause.slice(1)}.`, response.status, isPrivate);
}
