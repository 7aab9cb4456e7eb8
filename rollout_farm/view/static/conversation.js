// One branch, message by message.

import { h } from "./dom.js";
import { mark } from "./find.js";
import { count, duration, fixed, plural, signed, words } from "./format.js";
import { content } from "./message.js";
import { CAUSES, nameOf, toNode } from "./nodes.js";
import { chip, folded, text } from "./parts.js";

export function conversation(reading) {
  const { trace, place } = reading;
  const tools = trace.tool_lists[trace.nodes[[...place.path][0]].tools] ?? [];
  return h(
    "div.conversation",
    tools.length > 0 && folded(`${plural(tools.length, "tool")} on offer`, tools.map(tool)),
    [...place.path].map((node) => [beginning(reading, node), message(reading, node)]),
    sequel(reading),
  );
}

/** A message's frame, in the conversation and among the tokens. Its role is its link. */
export function article({ trace, place }, node, { key, marks, found }, ...body) {
  const { role, failure } = trace.said(node);
  const turn = trace.turnOf.get(node);
  const name = h("a.link", { ...toNode(node, place, { find: null }), title: "A link to this message" }, h("b", role));
  const heading = h(
    "div.heading",
    name,
    turn && h("span.quiet", `turn ${turn}`),
    failure && chip(failure, "bad"),
    marks,
  );
  const sought = node === place.sought;
  if (sought) (found ?? heading).classList.add("sought");
  const attributes = {
    "data-role": role,
    "data-node": node,
    "data-failed": !!failure,
    "aria-current": sought && "true",
  };
  return h("article", { key: `${node} ${key}`, ...attributes, "data-item": true, tabindex: -1 }, heading, body);
}

function message(reading, node) {
  const { trace, place, query, outcome, values } = reading;
  const { excluded, original, call, unanswered } = trace.nodes[node];
  const [said, turn, raw] = [trace.said(node), trace.turnOf.get(node), query.view === "raw"];
  const subagents = (at) =>
    trace.lanes
      .filter(({ errand }) => errand?.node === node && errand.call === at)
      .map((lane) => h("a.end", toNode(lane.nodes[0], place), `${nameOf(lane)} →`));
  const body = content(said, raw, subagents);
  const found = query.find ? mark(body, query.find) : null;
  const ofTurn = (list = []) => list.filter((each) => turn && each.turn === turn);
  const marks = [
    said.role === "tool" && h("span.quiet", toolOf(trace, node)),
    unanswered && chip("got no reply"),
    excluded && chip(`no loss: ${words(excluded)}`, "warn"),
    original != null && chip("rewritten", "warn"),
    ofTurn(outcome?.turn_rewards).map(({ name, value, weight }) => chip(`${name} ${signed(value * weight)}`)),
    ofTurn(values).map(({ value }) => chip(`value ${fixed(value)}`)),
    call != null && callFacts(trace.calls[call]),
  ];
  return article(
    reading,
    node,
    { key: `${raw} ${found && query.find}`, marks, found },
    body,
    original != null && folded("Before the rewrite", content(trace.messages[original], raw)),
    ofTurn(outcome?.verdicts).map(remark),
  );
}

function toolOf(trace, node) {
  const [id, asker] = [trace.said(node).tool_call_id, trace.askerOf(node)];
  const calls = asker == null ? [] : trace.said(asker).tool_calls;
  const name = calls.find((call) => call.id === id)?.name;
  return name && calls.length === 1 ? name : `${name ?? ""} ${id}`;
}

/** Why a branch begins at this node, with the way back. */
function beginning({ trace, place }, node) {
  const { nodes, cause, errand } = trace.laneOf.get(node);
  if (nodes[0] !== node || !cause) return null;
  const before = errand?.node ?? (cause === "after_compaction" ? trace.turns.findLast((turn) => turn < node) : null);
  const back = before != null && h("a", toNode(before, place), `← turn ${trace.turnOf.get(before)}`);
  return h("p.cause", { key: node }, h("b", words(cause)), `: ${CAUSES[cause]}`, back);
}

/** Where the work goes on, if not in this branch. */
function sequel({ trace, place }) {
  const { lane } = place;
  const later = trace.turns.find((node) => node > lane.nodes.at(-1));
  const node = lane.errand?.node ?? (lane.final ? null : later);
  const way = lane.errand ? "Back to its call in" : "On to";
  return node != null && h("p", h("a", toNode(node, place), `${way} turn ${trace.turnOf.get(node)}`));
}

function callFacts({ kind, finish, usage, seconds, sampling, malformed_calls }) {
  const settings = Object.entries(sampling)
    .filter(([, value]) => value != null)
    .map((pair) => pair.join(" "));
  const cost = `${count(usage.input_tokens)} read · ${count(usage.output_tokens)} sampled · ${duration(seconds)}`;
  return [
    kind !== "main" && chip(kind),
    (finish === "length" || finish === "refusal") && chip(finish === "length" ? "cut off" : finish, "warn"),
    malformed_calls > 0 && chip(plural(malformed_calls, "malformed call"), "bad"),
    h("span.quiet.end", { title: settings.join(", ") }, cost),
  ];
}

const tool = ({ name, description, parameters }) =>
  h("div.call", h("b", name), text(description), text(JSON.stringify(parameters), "pre.quiet"));

const remark = ({ judge, value, reason }) => h("div.remark", h("b", `${judge} gave ${fixed(value)}`), text(reason));
