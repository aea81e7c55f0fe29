// A browser may deny storage to a framed page. Then things last until it is reloaded.

const held = new Map();

export function recall(name) {
  try {
    return localStorage.getItem(keyOf(name));
  } catch {
    return held.get(name) ?? null;
  }
}

export function remember(name, value) {
  held.set(name, value);
  try {
    if (value === null) localStorage.removeItem(keyOf(name));
    else localStorage.setItem(keyOf(name), value);
  } catch {}
}

// One proxy may serve several servers, each under a prefix.
function keyOf(name) {
  return `layerwatch ${location.pathname} ${name}`;
}
