// Pieces that several pages share.

import { h } from "./dom.js";
import { count, fixed } from "./format.js";
import { amended, go, here, typed } from "./route.js";

/** A title without its counts, which change as a run grows. */
const keyOf = (title) => (typeof title === "string" ? title.replace(/[\d,]+|s$/g, "") : null);

export const card = (title, hint, ...body) =>
  h("section.card", { key: keyOf(title) }, h("h2", title, hint && h("small", hint)), body);
export const empty = (text) => h("p.empty", text);
export const chip = (text, tone) => h("span.chip", { "data-tone": tone }, text);
export const num = (...content) => h("td.num", ...content);
export const cut = (text, content = text) => h("td.cut", { title: text }, content);
export const bar = (share, tone) => h("span.bar", { "data-tone": tone, style: { "--share": share || 0 } });
export const grade = (label) => label && chip(label.grade, label.grade === "good" ? "good" : "bad");

export const stat = (name, value, hint) =>
  h("div.stat", h("span", name), h("strong", value), h("small", hint ?? "\u00a0"));

/** A heading that starts with ">" is of a column of numbers. */
export function table(headings, rows) {
  const heading = (each) =>
    each instanceof Node ? each : h(each[0] === ">" ? "th.num" : "th", each.replace(/^>/, ""));
  return h("table", h("thead", h("tr", headings.map(heading))), h("tbody", rows));
}

/** A row that opens its first link when it is clicked, and that j and k step through. */
export function row(...cells) {
  const onclick = ({ target, currentTarget }) => {
    if (!target.closest("a") && getSelection().isCollapsed) currentTarget.querySelector("a").click();
  };
  const first = cells
    .flat(Infinity)
    .find((cell) => cell?.querySelector?.("a"))
    .querySelector("a");
  first.dataset.item = "";
  return h("tr.opens", { onclick, key: first.getAttribute("href") }, cells);
}

export function reward(value) {
  if (value == null) return h("span.reward", "–");
  return h("span.reward", { "data-tone": value >= 1 ? "good" : value <= 0 ? "bad" : "warn" }, fixed(value));
}

export function pager({ page, pages }) {
  const step = (text, to, key) => {
    const href = to >= 1 && to <= pages && to !== page && amended({ page: to });
    return h("a.button", { href, "data-key": href && key, title: key && `Key: ${key}` }, text);
  };
  if (pages < 2) return null;
  const place = h("span", `${count(page)} of ${count(pages)}`);
  const steps = [step("First", 1), step("‹ Previous", page - 1, "["), place, step("Next ›", page + 1, "]")];
  return h("nav.pager", { "aria-label": "Pages" }, steps, step("Last", pages));
}

/** Links that set one parameter. `options` has a text for each value, and the first is the default. */
export function tabs(key, options, kept = {}) {
  const current = here().query[key] ?? Object.keys(options)[0];
  const tab = ([value, text]) =>
    h("a", { href: amended({ ...kept, [key]: value }), "aria-current": value === current && "true" }, text);
  return h("nav.tabs", Object.entries(options).map(tab));
}

export function select(key, name, values) {
  const current = here().query[key] ?? "";
  const option = (value) => h("option", { value, selected: value === current }, value || name);
  const onchange = ({ target }) => go(amended({ [key]: target.value }));
  const attributes = { id: `by-${key}`, "aria-label": name, "data-set": !!current, bound: true, onchange };
  return h("select", attributes, [...new Set(["", ...values, current])].map(option));
}

/** A field for one parameter of the address. */
export function field(key, name, more) {
  const oninput = ({ target }) => typed({ [key]: target.value });
  const described = { id: `by-${key}`, placeholder: name, "aria-label": name, autocomplete: "off" };
  return h("input", { ...described, value: here().query[key], bound: true, oninput, ...more });
}

const HEAD = /^(?:[^\n]*\n){1,24}/;
const TAIL = /(?<=\n)(?:[^\n]*\n){0,8}[^\n]*$/;

/**
 * Text as it was written. The middle of a long one is folded, where a search still finds it.
 * `paint` turns each stretch of it into content, in order.
 */
export function text(content, selector = "div.text", paint = (stretch) => stretch) {
  const [first, last] = [content.slice(0, 2000), content.slice(-600)];
  const whole = (at) => at + (content.codePointAt(at - 1) > 0xffff);
  const start = whole((first.match(HEAD)?.[0] ?? first).length);
  const end = whole(content.length - (last.match(TAIL)?.[0] ?? last).length);
  const middle = content.slice(start, end);
  if (middle.length < 1000 && middle.split("\n").length < 16) return h(selector, paint(content));
  return h(selector, paint(content.slice(0, start)), more(middle.length, paint(middle)), paint(content.slice(end)));
}

export const more = (characters, content) =>
  h("details.more", h("summary", `${count(characters)} more characters`), content);

export const folded = (title, ...body) => h("details", { key: keyOf(title) }, h("summary", title), body);
export const facts = (pairs) =>
  h(
    "dl",
    pairs.filter(Boolean).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
