// Every turn of every branch, in a list that stays in view and shows where the reader is.

import { h } from "./dom.js";
import { count, fixed, plural } from "./format.js";
import { CAUSES, nameOf, toNode } from "./nodes.js";
import { amended, go } from "./route.js";
import { entriesOf } from "./values.js";

const [FEWEST_TURNS, GIST_CHARACTERS] = [3, 120];
let followed = null;

export function outline(reading) {
  const { trace, place } = reading;
  if (trace.turns.length < FEWEST_TURNS) return null;
  const seen = new Set();
  const listed = (node) => {
    const { message, call } = trace.nodes[node];
    return (
      call != null ||
      trace.turnOf.has(node) ||
      (trace.said(node).role === "user" && !seen.has(message) && seen.add(message))
    );
  };
  const branch = (lane) => [
    trace.lanes.length > 1 && h("h3", { title: CAUSES[lane.cause] }, nameOf(lane)),
    lane.nodes.filter(listed).map((node) => line(reading, node)),
  ];
  const failed = [...trace.failures.keys()].sort((a, b) => a - b);
  const next = failed.find((node) => node > (place.sought ?? -1)) ?? failed[0];
  const toFailure = { ...toNode(next, place), "data-key": "f", title: "The next failed command. Key: f" };
  return h(
    "nav.outline.card",
    { "aria-label": "Outline" },
    h(
      "h2",
      plural(trace.turns.length, "turn"),
      failed.length > 0 && h("a.end", toFailure, `${count(failed.length)} failed`),
    ),
    h("div.lines", trace.lanes.map(branch)),
  );
}

function line({ trace, place, hits, outcome, values }, node) {
  const [said, turn, failure] = [trace.said(node), trace.turnOf.get(node), trace.failures.get(node)];
  const [name, gist] = gistOf(said);
  const hit = hits.some((each) => each === node || (trace.said(each).role === "tool" && trace.askerOf(each) === node));
  const judged = turn && outcome?.verdicts.some((verdict) => verdict.turn === turn);
  const value = values.find((each) => each.turn === turn);
  const about = { "data-role": said.role, "data-to": node, "data-failed": !!failure, "data-hit": hit };
  return h(
    "a",
    { key: node, ...toNode(node, place), ...about, title: [failure, name, gist].filter(Boolean).join(": ") },
    h("small", turn),
    h("span", name && h("b", name, " "), gist),
    value && h("i", { title: "The value after this turn" }, fixed(value.value)),
    judged && h("i.judged", { title: "A judge points to this turn" }, "◆"),
    failure && h("i.failed", { "aria-label": "failed" }, "✕"),
  );
}

function gistOf({ role, content, reasoning, tool_calls: [call, ...others] }) {
  const start = (written) =>
    written
      .slice(0, GIST_CHARACTERS)
      .replace(/^[\s#]+|\*\*|`/g, "")
      .toWellFormed();
  if (!call) {
    const texts = content.map((part) => part.text).filter(Boolean);
    // Harnesses put their own notes, in tags, around what was asked.
    return [role === "user" && role, start(texts.find((each) => each[0] !== "<") ?? texts[0] ?? reasoning)];
  }
  const first = entriesOf(call.arguments)?.find(([, value]) => typeof value === "string")?.[1];
  return [call.name + (others.length ? ` +${others.length}` : ""), start(first ?? call.arguments)];
}

/** The node that is being read: the one that was sought while it is in view, or else the first. Null at the top. */
function nodeInView() {
  const top = document.querySelector(".toolbar")?.getBoundingClientRect().bottom;
  const articles = [...document.querySelectorAll("article[data-node]")];
  const shown = articles.filter((each) => {
    const box = each.getBoundingClientRect();
    return box.bottom > top + 24 && box.top < innerHeight;
  });
  const read = shown.find((each) => each.ariaCurrent) ?? (scrollY > 0 ? shown[0] : null);
  return read ? Number(read.dataset.node) : null;
}

/** A link's attributes, to this page with some changes, and at the message that is being read when it is clicked. */
export function keepingPlace(place, changes) {
  const onclick = (event) => {
    const node = nodeInView();
    if (node == null || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(toNode(node, place, changes).href);
  };
  return { href: amended(changes), onclick };
}

export function followReader() {
  const list = document.querySelector(".outline .lines");
  if (!list) return;
  let article = document.querySelector(`article[data-node="${nodeInView()}"]`);
  const lineOf = () => list.querySelector(`[data-to="${article.dataset.node}"]`);
  while (article && !lineOf()) article = article.previousElementSibling;
  const current = article && lineOf();
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  current?.setAttribute("aria-current", "true");
  if (current && current !== followed) {
    const below = current.offsetTop - list.scrollTop;
    if (below < 0 || below > list.clientHeight - 80) list.scrollTop = current.offsetTop - list.clientHeight / 3;
  }
  followed = current;
}

addEventListener("scroll", followReader, { passive: true });
