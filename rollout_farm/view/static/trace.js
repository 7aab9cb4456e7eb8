import { conversation } from "./conversation.js";
import { h } from "./dom.js";
import { count, duration, fixed, precise, words } from "./format.js";
import { graph, legend } from "./graph.js";
import { card, chip, empty, facts, folded, reward, tabs, text } from "./parts.js";
import { labelling } from "./review.js";
import { ending } from "./rollouts.js";
import { amended, api, link } from "./route.js";
import { tokens } from "./tokens.js";

export async function trace(query) {
  const [data, queue] = await Promise.all([
    api("trace", { id: query.id }),
    query.queue && api("doubt", { id: query.id }),
  ]);
  const { outcome } = data;
  const { task_id, taskset, harness, agent, trace_id } = outcome.identity;
  const title = h("a", { href: link("rollouts", { taskset, task_id }), title: "Every rollout of this task" }, task_id);
  return [
    h(
      "div.title",
      h("h1", title),
      ending(outcome),
      h("span.quiet", `${taskset} · ${harness} · ${agent}`),
      h("code.quiet.end", trace_id),
    ),
    outcome.error && text(outcome.error, "pre.error"),
    data.trace?.untrainable && text(`Untrainable: ${data.trace.untrainable}`, "pre.error"),
    h(
      "div.trace",
      h("div", await body(data, query)),
      h(
        "aside",
        score(data),
        blame(data),
        mishaps(data),
        verdicts(data),
        data.takes_label && labelling(query.id, data.label, queue),
        kin(data),
        logs(data),
      ),
    ),
  ];
}

async function body({ trace: stored, outcome }, query) {
  if (!stored?.nodes.length) {
    const unanswered = stored?.unanswered.flatMap((index) =>
      stored.messages[index].content.map((part) => part.text ?? ""),
    );
    const why = stored ? "No model call was answered." : "This attempt left no trace.";
    return h(
      "section.card",
      empty(why),
      unanswered?.length > 0 &&
        h(
          "div.body",
          unanswered.map((each) => text(each)),
        ),
    );
  }
  const { lanes, has_tokens } = stored;
  const lane =
    lanes.find((each) => String(each.branch) === query.branch) ?? lanes.find((each) => each.final) ?? lanes[0];
  const content =
    has_tokens && query.view === "tokens"
      ? await tokens(query, lane)
      : conversation(stored, lane, outcome.verdicts, query.node);
  const views = tabs("view", { conversation: "Conversation", ...(has_tokens && { tokens: "Tokens" }) });
  views.querySelector(":not([aria-current])")?.setAttribute("data-key", "t");
  return [card("Branches", legend(), graph(stored, lane)), card(views, `branch ${lane.branch}`, content)];
}

function score({ outcome, step, dropped }) {
  const { receipt, timing } = outcome;
  const listed = (values, format = precise) => Object.entries(values).map(([name, value]) => [name, format(value)]);
  const section = (name, values, format) =>
    Object.keys(values).length > 0 && folded(name, facts(listed(values, format)));
  const versions = [...new Set([receipt?.policy_start, receipt?.policy_end])].filter((each) => each != null);
  const pairs = [
    ...listed(outcome.rewards),
    receipt && ["Tokens", `${count(receipt.input_tokens)} read, ${count(receipt.output_tokens)} sampled`],
    versions.length > 0 && ["Policy version", versions.join(" to ")],
    step != null && ["Step", h("a", { href: link("rollouts", { step }) }, step)],
    outcome.node && ["Node", outcome.node],
    dropped && ["Dropped", words(dropped)],
  ];
  const more = [
    section("Metrics", outcome.metrics),
    section("Behaviour", receipt?.behaviour ?? {}),
    section("Time", timing, duration),
  ];
  return card("Reward", reward(outcome.reward), h("div.body", facts(pairs), more));
}

const BLAMED = { agent: "the agent", task: "the task or its grader", farm: "the farm, a node or a service" };

function blame({ outcome }) {
  const { on, evidence } = outcome.blame ?? {};
  return outcome.blame && card("Blame", BLAMED[on] ?? on, h("div.body", text(evidence)));
}

function mishaps({ outcome }) {
  const mishap = ({ kind, cause, traceback, count: times }) =>
    h(
      "div.verdict",
      h("div.heading", h("b", words(kind)), times > 1 && h("span.quiet.end", `${count(times)} times`)),
      text(cause),
      traceback && folded("Traceback", text(traceback, "pre")),
    );
  return outcome.mishaps.length > 0 && card("Mishaps", null, h("div.body", outcome.mishaps.map(mishap)));
}

function verdicts({ outcome, trace: stored }) {
  const pointer = (turn) => {
    const node = stored?.turns[turn - 1];
    const lane = stored?.lanes.find((each) => each.nodes.includes(node));
    return lane && h("a", { href: amended({ branch: lane.branch, node, view: null }) }, `turn ${turn}`);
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

function kin({ outcome: { identity }, group, rollout }) {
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
    rollout.length > 1 && card("Traces of this rollout", null, h("div.body", rollout.map(other))),
  ];
}

function logs({ outcome, trace: stored }) {
  const refused = (stored?.calls ?? []).flatMap((call, at) => (call.error ? [[`call ${at} failed`, call.error]] : []));
  const entries = [...Object.entries(outcome.logs), ...refused];
  return (
    entries.length > 0 &&
    card(
      "Logs",
      null,
      h(
        "div.body",
        entries.map(([name, log]) => folded(name, text(log, "pre"))),
      ),
    )
  );
}
