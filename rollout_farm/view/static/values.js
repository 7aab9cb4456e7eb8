// JSON, laid out for reading: strings without their escapes. Numbers and repeated keys stay as they were written.

import { h } from "./dom.js";
import { output } from "./terminal.js";

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s"[\]{},:]+/g;
const [MOST_TOKENS, DEEPEST] = [400, 6];
const SIDE_OF_EDIT = /^(old|new)_?(str|string|text)$/i;

/** An object as a list of [key, value], where an array's keys are its places. Null for all else, and for a large one. */
export function entriesOf(written) {
  if (!/^\s*\{\s*"/.test(written)) return null;
  try {
    JSON.parse(written);
    const tokens = written.match(TOKEN);
    return tokens.length > MOST_TOKENS ? null : read(tokens.reverse(), 0);
  } catch {
    return null;
  }
}

/** A string, a list of entries, or any other value as `{literal}`. */
function read(tokens, depth) {
  const token = tokens.pop();
  if (token[0] === '"') return JSON.parse(token) || { literal: token };
  if (!"[{".includes(token)) return { literal: token };
  if (depth > DEEPEST) throw new RangeError("too deep to lay out");
  const entries = [];
  while (!"]}".includes(tokens.at(-1))) {
    entries.push([token === "{" ? JSON.parse(tokens.pop()) : entries.length, read(tokens, depth + 1)]);
  }
  const closing = tokens.pop();
  return entries.length ? entries : { literal: token + closing };
}

/** Arguments, or a tool's result: laid out if they are a JSON object, and else as a terminal shows them. */
export function readable(written) {
  const entries = entriesOf(written);
  return entries ? drawn(entries) : output(written);
}

function drawn(value) {
  if (typeof value === "string") return output(value);
  if (!Array.isArray(value)) return h("pre.literal", value.literal);
  const entry = ([key, item]) => {
    const side = { old: "removed", new: "added" }[SIDE_OF_EDIT.exec(key)?.[1].toLowerCase()];
    return [h("dt", key), h("dd", { "data-diff": side }, drawn(item))];
  };
  return h("dl.values", value.map(entry));
}
