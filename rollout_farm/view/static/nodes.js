// A trace as its page reads it: the turn and the branch of each node, and the place that an address names.

import { words } from "./format.js";
import { amended } from "./route.js";

export const CAUSES = {
  compaction: "the history was summarised",
  after_compaction: "the agent goes on from a summary",
  subagent: "a subagent began",
  side_call: "a call beside the task, which takes no loss",
  resampled: "the same prompt was answered again",
  tools_changed: "the list of tools changed",
  history_edited: "the harness changed or dropped an earlier message",
  template: "the same messages rendered to other tokens",
  rewritten: "a rule replaced a reply",
  new_conversation: "another conversation began",
};

export const nameOf = ({ cause, errand }) => (errand ? `subagent: ${errand.title}` : cause ? words(cause) : "main");

export class Nodes {
  constructor(stored) {
    Object.assign(this, stored);
    this.#addUnanswered();
    this.laneOf = new Map(this.lanes.flatMap((lane) => lane.nodes.map((node) => [node, lane])));
    this.turnOf = new Map(this.turns.map((node, at) => [node, at + 1]));
    // What a rule delivered in place of a reply is the node after it, and stands for its turn.
    for (const node of this.turns) {
      if (this.nodes[node].excluded === "rewritten") this.turnOf.set(node + 1, this.turnOf.get(node));
    }
    this.#noteFailures();
  }

  /** They become nodes too, so that each has a link. */
  #addUnanswered() {
    if (!this.lanes.length && this.unanswered.length) this.lanes.push({ nodes: [], branch: 0, final: true });
    for (const message of this.unanswered) {
      this.last.nodes.push(this.nodes.push({ parent: this.last.nodes.at(-1), message, unanswered: true }) - 1);
    }
  }

  /** A result may follow a copy of its call, in a later branch, so a reply is known by its calls. */
  #noteFailures() {
    const callsOf = (node) => JSON.stringify(this.said(node).tool_calls);
    const replies = new Map();
    this.failures = new Map();
    this.nodes.forEach((_, node) => {
      if (this.turnOf.has(node)) replies.set(callsOf(node), node);
      const { failure } = this.said(node);
      const asker = failure && this.askerOf(node);
      if (failure && asker != null)
        this.failures.set(this.turnOf.has(asker) ? asker : replies.get(callsOf(asker)), failure);
    });
    this.failures.delete(undefined);
  }

  /** The branch in which the main agent ended. */
  get last() {
    return this.lanes.find((lane) => lane.final) ?? this.lanes[0];
  }

  said(node) {
    return this.messages[this.nodes[node].message];
  }

  /** The reply that a tool's result answers. */
  askerOf(node) {
    while (node != null && this.said(node).role !== "assistant") node = this.nodes[node].parent;
    return node;
  }

  path(lane) {
    const path = [];
    for (let node = lane.nodes.at(-1); node != null; node = this.nodes[node].parent) path.push(node);
    return path.reverse();
  }

  /** An address names a `node`, a `turn` or a `message`, and may name a `branch` that has it. */
  place({ node, turn, message, branch }) {
    const first = message && this.nodes.findIndex((each) => [each.message, each.original].includes(Number(message)));
    const named = node ? Number(node) : turn ? this.turns[turn - 1] : first;
    const sought = this.laneOf.has(named) ? named : null;
    const chosen = this.lanes.find((lane) => String(lane.branch) === branch) ?? this.last;
    const lane = sought == null || this.path(chosen).includes(sought) ? chosen : this.laneOf.get(sought);
    return { lane, sought, path: new Set(this.path(lane)) };
  }
}

/** A link's attributes, to a node of the trace that is open. It stays in the branch of `place` if that has the node. */
export function toNode(node, place, changes) {
  const branch = place.path.has(node) ? place.lane.branch : null;
  const href = amended({ branch, node, turn: null, message: null, file: null, log: null, ...changes });
  const again = () => href === location.hash && document.querySelector(".sought")?.scrollIntoView();
  return { href, onclick: again };
}

export const toLane = (lane) =>
  amended({ branch: lane.branch, node: null, turn: null, message: null, file: null, log: null });
