// What programs print: colours and diffs are drawn. Any other escape sequence is spelled out, so none can hide text.

import { h } from "./dom.js";
import { text } from "./parts.js";

// A change of style, or the "erase to the end of the line" that grep and gcc add to each.
const STYLE = /\x1b\[([\d;]*)m|\x1b\[0?K/;
const BASIC = ["gray", "red", "green", "goldenrod", "royalblue", "magenta", "darkcyan", "gray"];

const DIFF_START = /^(diff --git |@@ -\d|--- .*\n\+\+\+ |\*\*\* Begin Patch)/m;
const DIFF_LINES = Object.entries({
  file: /^(diff |index |(new|deleted) file |(old|new) mode |similarity |rename |Binary |\*\*\* )/,
  hunk: /^@@/,
  added: /^\+/,
  removed: /^-/,
  same: /^[ \\\n]/,
});

export function output(content, isDiff = false) {
  const painter = STYLE.test(content) ? colours() : isDiff || DIFF_START.test(content) ? diff(isDiff) : undefined;
  return text(content.replace(/\r+\n?/g, "\n"), "pre", painter);
}

/** How many of these lines, from the first, are a diff. */
export function diffLength(lines, from) {
  if (DIFF_START.exec(`${lines[from]}\n${lines[from + 1]}`)?.index !== 0) return 0;
  let end = from;
  while (lines[end] && kindOf(lines[end])) end++;
  return end - from;
}

const kindOf = (line) => DIFF_LINES.find(([, pattern]) => pattern.test(line))?.[0];

function diff(inside) {
  let naming = false;
  const line = (written, at, lines) => {
    const pair = written + (lines[at + 1] ?? "");
    const names = /^--- .*\n\+\+\+ /.test(pair);
    const kind = names || naming ? "file" : kindOf(written);
    naming = names;
    inside = kind && (inside || DIFF_START.exec(pair)?.index === 0);
    return inside ? h("span.line", { "data-diff": kind }, written) : written;
  };
  return (stretch) => stretch.split(/(?<=\n)/).map(line);
}

function colours() {
  let style = {};
  const piece = (written, at) => {
    if (at % 2) style = written == null ? style : restyled(style, written.split(";").map(Number));
    if (at % 2 || !written) return null;
    const { ink, paper, bold, faint, italic, underline } = style;
    const flags = Object.entries({ ink, paper, bold, faint, italic, underline }).filter(([, set]) => set);
    const attributes = { "data-ansi": flags.map(([name]) => name).join(" "), style: { "--fg": ink, "--bg": paper } };
    return flags.length ? h("span", attributes, written) : written;
  };
  return (stretch) => stretch.split(STYLE).map(piece);
}

const SWITCHES = {
  1: { bold: true },
  2: { faint: true },
  3: { italic: true },
  4: { underline: true },
  22: { bold: false, faint: false },
  23: { italic: false },
  24: { underline: false },
  39: { ink: null },
  49: { paper: null },
};

function restyled(style, codes) {
  for (let code; (code = codes.shift()) != null;) {
    const layer = { 3: "ink", 9: "ink", 4: "paper", 10: "paper" }[Math.floor(code / 10)];
    if (code === 0) style = {};
    else if (code in SWITCHES) style = { ...style, ...SWITCHES[code] };
    else if (layer && code % 10 < 8) style = { ...style, [layer]: BASIC[code % 10] };
    else if (layer)
      style = { ...style, [layer]: codes.shift() === 2 ? rgb(codes.splice(0, 3)) : indexed(codes.shift()) };
  }
  return style;
}

const rgb = (channels) => `rgb(${channels.join(" ")})`;

/** Of xterm's 256 colours: the basic ones twice, a cube of six levels, and greys. */
function indexed(number) {
  if (number < 16) return BASIC[number % 8];
  return number < 232 ? rgb([36, 6, 1].map((unit) => 51 * (Math.floor((number - 16) / unit) % 6))) : "gray";
}
