// Why a trace has its reward, and what it is compared with.

import { h } from "./dom.js";
import { compact, count, duration, fixed, precise, words } from "./format.js";
import { toNode } from "./nodes.js";
import { card, chip, facts, folded, reward, text } from "./parts.js";
import { link } from "./route.js";

const BLAMED = { agent: "the agent", task: "the task", grader: "the grader", farm: "the farm, a node or a service" };

export function score({ outcome, floored, standing: { step, never_trained } }) {
  const { receipt, timing, answer } = outcome;
  const section = (name, values, format = precise) => {
    const pairs = Object.entries(values).map(([key, value]) => [key, format(value)]);
    return pairs.length > 0 && folded(name, facts(pairs));
  };
  const versions = [...new Set([receipt?.policy_start, receipt?.policy_end])].filter((each) => each != null);
  const pairs = [
    receipt && ["Tokens", `${compact(receipt.input_tokens)} read, ${compact(receipt.output_tokens)} sampled`],
    versions.length > 0 && ["Policy version", versions.join(" to ")],
    step != null && ["Step", h("a", { href: link("rollouts", { step }) }, step)],
    outcome.node && ["Node", outcome.node],
  ];
  return card(
    "Reward",
    reward(outcome.reward),
    h(
      "div.body.score",
      floored && h("p", "This is the taskset's floor, as the rollout could not be graded."),
      parts(outcome),
      answer != null && h("div.answer", h("span.quiet", "Expected answer"), text(answer, "pre")),
      facts(pairs),
      never_trained && h("p.never", `Never trained on: ${never_trained}.`),
      section("Metrics", outcome.metrics),
      section("Behaviour", receipt?.behaviour ?? {}),
      section("Time", timing, duration),
    ),
  );
}

/** Weights are shown where they explain the reward. They do not explain a floor, and format 1 has none. */
function parts({ rewards, weights, reward: total }) {
  const named = Object.entries(rewards);
  const sum = named.reduce((sum, [name, value]) => sum + value * weights[name], 0);
  const weighted = total != null && Math.abs(sum - total) < 1e-6;
  const line = ([name, value]) => {
    const product = weighted && [
      h("td.quiet", `× ${precise(weights[name])}`),
      h("td", `= ${precise(value * weights[name])}`),
    ];
    return h("tr", h("th", name), h("td", precise(value)), product);
  };
  return named.length > 0 && h("table.parts", h("tbody", named.map(line)));
}

export function blame({ outcome }) {
  const { on, evidence } = outcome.blame ?? {};
  return outcome.blame && card("Blame", BLAMED[on] ?? on, h("div.body", text(evidence)));
}

export function mishaps({ outcome }) {
  const mishap = ({ kind, cause, traceback, count: times }) =>
    h(
      "div.verdict",
      h("div.heading", h("b", words(kind)), times > 1 && h("span.quiet.end", `${count(times)} times`)),
      text(cause),
      traceback && folded("Traceback", text(traceback, "pre")),
    );
  return outcome.mishaps.length > 0 && card("Mishaps", null, h("div.body", outcome.mishaps.map(mishap)));
}

export function verdicts({ outcome, trace, place }) {
  const pointer = (turn) => {
    const node = trace?.turns[turn - 1];
    return node != null && h("a", toNode(node, place), `turn ${turn}`);
  };
  const verdict = ({ judge, model, question, value, reason, turn }) =>
    h(
      "div.verdict",
      h("div.heading", h("b", judge), h("span.quiet", model), turn != null && pointer(turn), h("b.end", fixed(value))),
      text(question),
      text(reason, "div.text.quiet"),
    );
  return outcome.verdicts.length > 0 && card("Judges", null, h("div.body", outcome.verdicts.map(verdict)));
}

export function kin({ identity, standing: { group, rollout } }) {
  const at = group.findIndex((each) => each.rollout_id === identity.rollout_id);
  const member = (each, index) => {
    const key = { [at - 1]: ",", [at + 1]: "." }[index];
    const attributes = {
      href: link("trace", { id: each.trace_id }),
      "aria-current": index === at && "true",
      "data-key": key,
    };
    return h("a.button", attributes, each.status === "failed" ? "failed" : reward(each.reward));
  };
  const retried = rollout.some((each) => each.attempt > 1);
  const other = (each) =>
    h(
      "a.other",
      { href: link("trace", { id: each.trace_id }), "aria-current": each.trace_id === identity.trace_id && "true" },
      h("span", each.agent),
      retried && chip(`attempt ${each.attempt}`),
      h("span.end", each.status === "failed" ? chip("failed", "bad") : reward(each.reward)),
    );
  const whole = h("a", { href: link("rollouts", { group_id: identity.group_id }) }, "as a table");
  return [
    group.length > 1 && card("Group", whole, h("div.body.members", group.map(member))),
    rollout.length > 1 && card("Traces of this rollout", null, h("div.body.attempts", rollout.map(other))),
  ];
}
