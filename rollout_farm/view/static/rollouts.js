import { h } from "./dom.js";
import { cause, count, duration, fixed, percent, plural, words } from "./format.js";
import { chip, cut, empty, field, grade, num, pager, reward, row, select, table } from "./parts.js";
import { amended, api, go, link } from "./route.js";

const NUMBERS = {
  reward: "Reward",
  num_turns: "Turns",
  branches: "Branches",
  input_tokens: "Read",
  output_tokens: "Sampled",
  seconds: "Time",
};
const PINNED = { task_id: "task", group_id: "group", step: "step" };

/** A number that is still being typed, such as "-", filters nothing. */
const finished = (number) => (Number.isFinite(Number(number)) ? number?.trim() : null);

export async function rollouts(query, { run, again }) {
  const data = await api("rollouts", { ...query, min: finished(query.min), max: finished(query.max) });
  if (data.searched < 1) again();
  const searching = data.searched < 1 ? `, with ${percent(data.searched)} of the messages searched` : "";
  const headings = [
    sorter(query, "order", "Trace", "th"),
    sorter(query, "task_id", "Task", "th"),
    "Outcome",
    ...Object.entries(NUMBERS).map(([key, name]) => sorter(query, key, name, "th.num")),
  ];
  const noun = query.agent ? "trace" : query.attempts === "all" ? "attempt" : "rollout";
  const members = Map.groupBy(data.rows, (each) => each.group_id);
  const grouped = !query.flat && data.groups.some((group) => group.size > 1);
  const whole = new Map(data.groups.map((group) => [group.id, group]));
  const text = query.q?.trim();
  const lines = (rows) => rows.map((each) => [line(each, grouped, text), each.snippet && snippet(each, text)]);
  const group = ([id, own]) => [groupLine(whole.get(id), own, run), lines(own)];
  const rows = grouped ? [...members].map(group) : lines(data.rows);
  return [
    filters(query, data.facets),
    h("div.strip", h("span.total", plural(data.total, noun), searching), toggles(query), pins(query, run), pager(data)),
    h("section.card.rollouts", data.total ? table(headings, rows) : empty("No rollout matches.")),
    h("div.strip", h("span.quiet", "j and k move, Enter opens, [ and ] turn the page, / searches"), pager(data)),
  ];
}

function filters(query, facets) {
  const bound = (key, name) => {
    const invalid = query[key] && finished(query[key]) == null && "true";
    return field(key, name, { inputmode: "decimal", placeholder: key, "aria-invalid": invalid });
  };
  const useful = ([key, values]) => values.length > (key === "component" ? 0 : 1) || query[key];
  return h(
    "div.filters",
    field("q", "Search tasks, errors and messages", { type: "search", "data-key": "/" }),
    select("role", "Any role", ["system", "user", "assistant", "tool"]),
    Object.entries(facets)
      .filter(useful)
      .map(([key, values]) => select(key, key[0].toUpperCase() + key.slice(1), values)),
    select("label", "Label", ["good", "bad", "hack"]),
    h("span.range", "Reward", bound("min", "Min reward"), "to", bound("max", "Max reward")),
  );
}

function toggles(query) {
  const toggle = (key, value, name) => {
    const onchange = ({ target }) => go(amended({ [key]: target.checked ? value : null }));
    const box = h("input", { id: `by-${key}`, type: "checkbox", checked: query[key] === value, bound: true, onchange });
    return h("label", box, name);
  };
  return [
    toggle("flagged", "1", "Only held back"),
    toggle("attempts", "all", "Retried too"),
    toggle("flat", "1", "Ungrouped"),
  ];
}

function pins(query, run) {
  const pin = ([key, name]) =>
    h("a.chip", { href: amended({ [key]: null }), title: "Remove" }, `× ${name} ${query[key]}`);
  const { taskset, task_id } = query;
  const history = run.steps > 0 && taskset && task_id && link("task", { taskset, task_id });
  const pinned = Object.entries(PINNED).filter(([key]) => query[key]);
  return [pinned.map(pin), history && h("a", { href: history }, "This task over the steps")];
}

function sorter(query, key, name, selector) {
  const [current, down] = [(query.sort ?? "order") === key, query.order === "down"];
  const href = amended({ sort: key, order: (current ? !down : key in NUMBERS) ? "down" : "up" });
  return h(selector, { "aria-sort": current && (down ? "descending" : "ascending") }, h("a", { href }, name));
}

/** `shown` are the members that pass the filters. The mean is of all. */
function groupLine({ size, mean }, shown, run) {
  const { group_id, task_id, taskset, harness, step } = shown[0];
  const part = shown.length < size && `${count(shown.length)} of ${count(size)} shown`;
  const about = [taskset, harness, step != null && `step ${step}`, part].filter(Boolean).join(" · ");
  const name = h("a", { href: link("rollouts", { group_id }), title: "The whole group" }, task_id);
  const history = run.steps > 0 && [" · ", h("a", { href: link("task", { taskset, task_id }) }, "history")];
  return h(
    "tr.group",
    { key: group_id },
    h("td.cut", { colspan: 3 }, name, h("span.quiet", about, history)),
    num({ title: "The mean of the whole group" }, fixed(mean)),
    h("td", { colspan: 5 }),
  );
}

export function ending({ status, stop, component, flagged }) {
  return [
    status === "failed" ? chip(`failed: ${component}`, "bad") : stop && stop !== "done" && chip(words(stop), "warn"),
    status === "unscored" && chip("unscored"),
    flagged && chip("held back", "warn"),
  ];
}

/** A row that a search found in a message opens at that message. */
const address = ({ trace_id, snippet: found }, find) =>
  link("trace", { id: trace_id, ...(found && { message: found.message, find }) });

function snippet(each, text) {
  const { role, messages, before, found, after } = each.snippet;
  const flat = (part) => part.replace(/\s+/g, " ");
  const said = h("a", { href: address(each, text), tabindex: -1 }, flat(before), h("mark", found), flat(after));
  const where = chip(messages > 1 ? `${role}, first of ${count(messages)} messages` : role);
  return h("tr.found", { key: each.trace_id }, h("td"), h("td.cut", { colspan: 8 }, where, said));
}

function line(each, grouped, text) {
  const source = `${each.taskset} · ${each.harness}`;
  const marks = [
    ending(each),
    each.agent !== "main" && chip(each.agent),
    each.attempt > 1 && chip(`attempt ${each.attempt}`),
    grade(each.label),
  ];
  return row(
    h("td.cut.id", h("a", { href: address(each, text) }, each.trace_id.slice(0, 8))),
    cut(`${each.task_id} · ${source}`, [each.task_id, !grouped && h("span.quiet", ` · ${source}`)]),
    cut(each.error, [marks, h("span.quiet", cause(each.error) ?? (each.stop === "done" && "done"))]),
    num(reward(each.reward)),
    [each.num_turns, each.branches, each.input_tokens, each.output_tokens].map((value) => num(count(value))),
    num(duration(each.seconds)),
  );
}
