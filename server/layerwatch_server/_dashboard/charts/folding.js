// Folds a matrix's rows into blocks, by their layers' dotted names.

import { seriesName } from "../core/format.js";
import { isInside } from "../core/glob.js";

// Blocks open by themselves, a level at a time, for as long as this many rows suffice.
const ROOM = 48;
const MOST_CHILDREN = 40;

/**
 * The lines to show, in the order of execution. Each has a `label` and the `members` that it stands
 * for. A folded block has a `key`, and the first line of an open one has that as its `parent`.
 */
export function fold(rows, { opened = [], shut = [], origins = [], isFlat = false }) {
  const root = treeOf(rows);
  const open = isFlat ? null : openByDefault(root);
  const isOrigin = ({ layer }) => origins.some((each) => each === layer || isInside(layer, each));
  const holdsOrigin = (block) => block.members.some((at) => isOrigin(rows[at]));
  const isOpen = (block) =>
    !shut.includes(block.key) &&
    (isFlat || open.has(block) || opened.includes(block.key) || holdsOrigin(block));
  const linesOf = (node) => {
    if (!node.children || (node !== root && !isOpen(node))) return [{ ...node }];
    const lines = node.children.flatMap(linesOf);
    if (node !== root) lines[0].parent ??= node.key;
    return lines;
  };
  return linesOf(root).sort((a, b) => a.members[0] - b.members[0]);
}

function treeOf(rows) {
  const root = { key: "", members: [], children: [] };
  const blocks = new Map();
  rows.forEach((row, at) => {
    let block = root;
    for (const word of row.layer ? row.layer.split(".") : []) {
      const key = block === root ? word : `${block.key}.${word}`;
      if (!blocks.has(key)) {
        blocks.set(key, { key, label: key, members: [], children: [] });
        block.children.push(blocks.get(key));
      }
      block = blocks.get(key);
      block.members.push(at);
    }
    block.children.push({ label: seriesName(row), members: [at] });
  });
  return Object.assign(root, { children: ranged(root.children.map(tidied)) });
}

/** A block with one child is that child. */
function tidied(node) {
  if (!node.children) return node;
  if (node.children.length === 1) return tidied(node.children[0]);
  return { ...node, children: ranged(node.children.map(tidied)) };
}

/** Too many siblings, as in a long `Sequential`, are folded in ranges. */
function ranged(nodes) {
  if (nodes.length <= MOST_CHILDREN) return nodes;
  const size = [5, 10, 25].find((each) => nodes.length <= each * MOST_CHILDREN) ?? MOST_CHILDREN;
  const ranges = Array.from({ length: Math.ceil(nodes.length / size) }, (_, at) => {
    const children = nodes.slice(at * size, (at + 1) * size);
    if (children.length === 1) return children[0];
    const [first, last] = [
      children[0].label.split(" … ")[0],
      children.at(-1).label.split(" … ").at(-1),
    ];
    const stem = first.slice(0, first.lastIndexOf(".") + 1);
    const label = `${first} … ${last.startsWith(stem) ? last.slice(stem.length) : last}`;
    return { key: label, label, children, members: children.flatMap((child) => child.members) };
  });
  return ranged(ranges);
}

function openByDefault(root) {
  const open = new Set();
  for (let shown = root.children; shown.some((node) => node.children); ) {
    const deeper = shown.flatMap((node) => node.children ?? [node]);
    if (deeper.length > ROOM) break;
    for (const node of shown) open.add(node);
    shown = deeper;
  }
  return open;
}
