// The Markdown that models write, as elements. HTML in it stays text, a link shows its address, and nothing is loaded.

import { h } from "./dom.js";
import { more } from "./parts.js";
import { diffLength, output } from "./terminal.js";

const SHOWN_CHARACTERS = 2500;

// Emphasis needs a boundary on each side, so that 2*3*4 and a**b**c stay as they are. So does __init__.
const INLINE = new RegExp(
  [
    /(?<!`)(?<ticks>`{1,2})(?<code>[^`\n](?:[^\n]{0,500}?[^`\n])??)\k<ticks>(?!`)/,
    /(?<![^\s("'])\*\*(?<bold>[^\s*/](?:[^\n]{0,500}?[^\s/])??)\*\*(?![\w*/])/,
    /(?<![^\s("'])\*(?<italic>\p{L}(?:[^*\n]{0,500}[^\s*])?)\*(?![\w*/])/,
    /\[(?<title>[^[\]\n]{1,200})\]\((?<address>https?:[^\s()]{1,500})\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);

export function markdown(content, selector = "div.markdown") {
  const [lines, shown, rest] = [content.split(/\r?\n/), [], []];
  let [read, hidden] = [0, 0];
  for (let at = 0; at < lines.length;) {
    const [length, made] = block(lines, at);
    const size = lines.slice(at, (at += length)).join("\n").length + 1;
    const folds = rest.length || (read > SHOWN_CHARACTERS && content.length - read > SHOWN_CHARACTERS / 2);
    (folds ? rest : shown).push(made);
    [read, hidden] = [read + size, hidden + (folds ? size : 0)];
  }
  return h(selector, shown, rest.length > 0 && more(hidden, rest));
}

/** How many lines the block that begins here has, and its element. */
function block(lines, at) {
  const line = lines[at];
  const until = (ends, from) => {
    while (from < lines.length && !ends(lines[from])) from++;
    return from;
  };
  let found;
  if ((found = line.match(/^ {0,8}(`{3,}|~{3,}(?!~))([^`]*)$/))) {
    const [, fence, language] = found;
    const end = until((each) => each.trim().startsWith(fence) && !each.trim().replaceAll(fence[0], ""), at + 1);
    const code = output(lines.slice(at + 1, end).join("\n"), /^(diff|patch)$/.test(language));
    return [end + 1 - at, h("div.code", language && h("small", language), code)];
  }
  if ((found = diffLength(lines, at))) return [found, h("div.code", output(lines.slice(at, at + found).join("\n")))];
  if (line.includes("|") && isRuleOfTable(lines[at + 1])) {
    const end = until((each) => !each.includes("|"), at + 2);
    const row = (written, tag) =>
      h(
        "tr",
        cellsOf(written).map((cell) => h(tag, inline(cell))),
      );
    const body = lines.slice(at + 2, end).map((each) => row(each, "td"));
    return [end - at, h("div.table", h("table", h("thead", row(line, "th")), h("tbody", body)))];
  }
  return [1, single(line)];
}

function single(line) {
  let found;
  if (!line.trim()) return h("p.gap");
  if ((found = line.match(/^(#{1,6}) (.+)/s))) return h(found[1].length < 3 ? "h3" : "h4", inline(found[2]));
  if (/^(-{3,}|\*{3,})$/.test(line)) return h("hr");
  if (line.startsWith("> ")) return h("blockquote.text", inline(line.slice(2)));
  if ((found = line.match(/^( {0,16})(?:[-*]|(\d{1,4}[.)])) (.*)/s))) {
    const [, indent, number, item] = found;
    return h(
      "p.item",
      { style: { "--indent": indent.length } },
      h("span", number ?? "•", " "),
      h("span.text", inline(item)),
    );
  }
  return h("p.text", inline(line));
}

const cellsOf = (line) =>
  line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/)
    .map((cell) => cell.trim());
const isRuleOfTable = (line) => line?.includes("|") && cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));

function inline(written) {
  const made = [];
  let done = 0;
  for (const { 0: all, index, groups } of written.matchAll(INLINE)) {
    const { code, bold, italic, title, address } = groups;
    made.push(written.slice(done, index));
    if (code) made.push(h("code", code));
    else if (title) made.push(h("u", title), h("span.quiet", ` (${address})`));
    else made.push(h(bold ? "strong" : "em", inline(bold ?? italic)));
    done = index + all.length;
  }
  return [made, written.slice(done)];
}
