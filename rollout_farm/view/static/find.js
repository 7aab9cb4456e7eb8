// Search within one trace, through all its branches. It ignores case and takes its text literally.

import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { content } from "./message.js";
import { toNode } from "./nodes.js";
import { field } from "./parts.js";
import { go } from "./route.js";

const MOST_MARKS = 300;
const searchable = new WeakMap();

const patternOf = (sought, flags = "") => new RegExp(sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), `iu${flags}`);

/** Without the titles of what is folded, which are ours. */
function textNodes(element) {
  const [walker, found] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode()) if (!walker.currentNode.parentElement.closest("summary")) found.push(walker.currentNode);
  return found;
}

const joined = (nodes) => nodes.map((node) => node.data).join("");

/** Both as it is drawn and as it was written. */
function textOf(message) {
  if (!searchable.has(message)) {
    searchable.set(message, [false, true].map((raw) => joined(textNodes(content(message, raw)))).join("\0"));
  }
  return searchable.get(message);
}

/** The nodes whose message has the text. Of a message that later branches repeat, only the first. */
export function hitsOf(trace, sought) {
  if (!sought) return [];
  const [pattern, seen] = [patternOf(sought), new Map()];
  return [...trace.nodes.keys()].filter((node) => {
    const { message, call } = trace.nodes[node];
    if (!seen.has(message)) seen.set(message, trace.laneOf.get(node));
    return (call != null || seen.get(message) === trace.laneOf.get(node)) && pattern.test(textOf(trace.said(node)));
  });
}

/** Marks each match in an element that is not yet on the page, even across styles, and unfolds it. Gives the first. */
export function mark(element, sought) {
  const nodes = textNodes(element);
  const matches = [...joined(nodes).matchAll(patternOf(sought, "g")).take(MOST_MARKS)];
  let [offset, first] = [0, null];
  for (const node of nodes) {
    const [written, pieces] = [node.data, []];
    let done = 0;
    for (const { 0: found, index } of matches) {
      const [from, to] = [Math.max(index - offset, 0), Math.min(index + found.length - offset, written.length)];
      if (from >= to) continue;
      pieces.push(written.slice(done, from), h("mark", written.slice(from, (done = to))));
    }
    offset += written.length;
    if (!pieces.length) continue;
    first ??= pieces[1];
    for (let fold = node; (fold = fold.parentElement?.closest("details"));) fold.open = true;
    node.replaceWith(...pieces, written.slice(done));
  }
  return first;
}

function neighbour(hits, node, back) {
  if (back) return hits.findLast((hit) => hit < node) ?? hits.at(-1);
  return hits.find((hit) => hit > (node ?? -1)) ?? hits[0];
}

export function finder({ trace, place, hits, query }) {
  const step = (back, sign, name, key) => {
    const attributes = { "data-key": key, "aria-label": name, title: `Key: ${key}` };
    return h("a.button", { ...toNode(neighbour(hits, place.sought, back), place), ...attributes }, sign);
  };
  // The page may not yet be drawn for what was typed.
  const onkeydown = ({ key, shiftKey, target }) => {
    const node = key === "Enter" ? neighbour(hitsOf(trace, target.value), place.sought, shiftKey) : null;
    if (node == null) return;
    const { href, onclick } = toNode(node, place);
    onclick();
    go(href);
  };
  const at = hits.indexOf(place.sought);
  const found = at < 0 ? plural(hits.length, "message") : `${count(at + 1)} of ${count(hits.length)}`;
  return h(
    "div.finder",
    field("find", "Find in this trace", { type: "search", "data-key": "/", onkeydown }),
    query.find && h("span.quiet", { role: "status" }, found),
    hits.length > 0 && [step(true, "↑", "Previous match", "N"), step(false, "↓", "Next match", "n")],
  );
}
