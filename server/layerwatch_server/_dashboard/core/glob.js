// Globs, as the server reads them.

export function matches(text, glob = "*") {
  const pattern = glob
    .replace(/[.+^${}()|\\]/g, "\\$&")
    .replaceAll("*", ".*")
    .replaceAll("?", ".")
    .replaceAll("[!", "[^");
  try {
    return text === glob || new RegExp(`^${pattern}$`, "s").test(text);
  } catch {
    return false;
  }
}

/** The glob that matches only this text. */
export function escaped(text) {
  return text.replace(/[[*?]/g, "[$&]");
}

/** A container often has no records of its own, and then stands for the layers inside it. */
export function amongLayers(glob, layers) {
  return glob === null || layers.some((layer) => matches(layer, glob)) ? glob : `${glob}.*`;
}

export function isInside(layer, container) {
  return container !== "" && layer.startsWith(`${container}.`);
}
