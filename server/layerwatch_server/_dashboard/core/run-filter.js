// What is typed to filter the runs, as the API's parameters.

import { escaped } from "./glob.js";

const WORD = /(?:"[^"]*"?|[^\s"])+/g;
const CONDITION = /^[^<>!=]+([<>!]?=|[<>])./;

export function filterOf(text) {
  const query = { tag: [], health: [], where: [], owner: null };
  const words = [];
  // Spaces around a sign do not count, unless they are between quotes.
  const tight = text.replace(/("[^"]*")|\s*([<>!]?=|[<>])\s*/g, (_, kept, sign) => kept ?? sign);
  for (const typed of tight.match(WORD) ?? []) {
    const word = typed.replaceAll('"', "");
    const [, key, value] = typed[0] === '"' ? [] : (/^(owner|tag|health):(.+)/.exec(word) ?? []);
    if (key === "owner") query.owner = value;
    else if (key) query[key].push(value);
    else if (CONDITION.test(word) && !/^"[^"]*"$/.test(typed)) query.where.push(word);
    else words.push(word);
  }
  return { ...query, name: nameOf(words) };
}

/** For text that finds nothing as conditions: a name such as lr=0.1, or a tag with a space. */
export function otherReadings(text) {
  const tag = /^tag:([^"]+ [^"]+)$/.exec(text)?.[1];
  if (tag) return [{ tag }];
  return filterOf(text).where.length ? [{ name: nameOf([text]) }] : [];
}

function nameOf(words) {
  // Globs tell case apart, and people who search do not.
  const eitherCase = (letter) => `[${letter.toLowerCase()}${letter.toUpperCase()}]`;
  const globs = words.map((word) => word.split("*").map(escaped).join("*"));
  return words.length ? `*${globs.join("*").replace(/[a-z]/gi, eitherCase)}*` : null;
}
