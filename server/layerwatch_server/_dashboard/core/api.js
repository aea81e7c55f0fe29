// The public API. Addresses are relative, since a proxy may add a prefix.

import { recall, remember } from "./storage.js";

// The page around a frame could trick a user into a click, so a framed dashboard only reads.
export const isFramed = window.top !== window;

let unauthorized = () => {};

export class ApiError extends Error {
  /** `status` is 0 where the server gave no answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get isPassing() {
    return this.status === 0 || this.status === 429 || this.status > 500;
  }
}

export function onUnauthorized(callback) {
  unauthorized = callback;
}

export function hasToken() {
  return recall("token") !== null;
}

export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new ApiError("A token is one word that begins with lw_.", 401);
  await request("GET", "me", {}, { token });
  remember("token", token);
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

/** Lists repeat their name, and what is null or undefined is left out. */
export function parameters(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value ?? []].flat().map((each) => [name, each]),
  );
  return new URLSearchParams(pairs);
}

async function authorized(method, path, query, options) {
  try {
    return await request(method, path, query, { token: recall("token"), ...options });
  } catch (error) {
    if (error.status === 401) unauthorized(error.message);
    throw error;
  }
}

async function request(method, path, query, { token, body, signal }) {
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  let response, answer;
  try {
    const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
    response = await fetch(`api/v1/${path}?${parameters(query)}`, options);
    answer = response.headers.get("Content-Type")?.includes("json") ? await response.json() : null;
  } catch {
    signal?.throwIfAborted();
    throw new ApiError("The server does not answer.", 0);
  }
  if (response.ok) return answer;
  const cause = answer?.detail ?? `the server answered ${response.status}`;
  throw new ApiError(`${cause[0].toUpperCase()}${cause.slice(1)}.`, response.status);
}
