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

export async function rollouts(query, { again }) {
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
  const groups = [...Map.groupBy(data.rows, (each) => each.group_id).values()];
  const grouped = !query.flat && groups.some((members) => members.length > 1);
  const rows = grouped ? groups.map((members) => [groupLine(members), members.map(line)]) : data.rows.map(line);
  return [
    filters(query, data.facets),
    h("div.strip", h("span.total", plural(data.total, noun), searching), toggles(query), pins(query), pager(data)),
    h("section.card.rollouts", data.total ? table(headings, rows) : empty("No rollout matches.")),
    h("div.strip", h("span.quiet", "j and k move, Enter opens, [ and ] turn the page, / searches"), pager(data)),
  ];
}

function filters(query, facets) {
  const useful = ([key, values]) => values.length > (key === "component" ? 0 : 1) || query[key];
  return h(
    "div.filters",
    field("q", "Search tasks, errors and messages", { type: "search", "data-key": "/" }),
    Object.entries(facets)
      .filter(useful)
      .map(([key, values]) => select(key, key[0].toUpperCase() + key.slice(1), values)),
    select("label", "Label", ["good", "bad", "hack"]),
    field("min", "Min reward", { inputmode: "decimal" }),
    field("max", "Max reward", { inputmode: "decimal" }),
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

function pins(query) {
  const pin = ([key, name]) =>
    h("a.chip", { href: amended({ [key]: null }), title: "Remove" }, `× ${name} ${query[key]}`);
  return Object.entries(PINNED)
    .filter(([key]) => query[key])
    .map(pin);
}

function sorter(query, key, name, selector) {
  const [current, down] = [(query.sort ?? "order") === key, query.order === "down"];
  const href = amended({ sort: key, order: (current ? !down : key in NUMBERS) ? "down" : "up" });
  return h(selector, { "aria-sort": current && (down ? "descending" : "ascending") }, h("a", { href }, name));
}

function groupLine(members) {
  const { group_id, task_id, taskset, harness, step } = members[0];
  const rewards = members.map((each) => each.reward).filter((each) => each != null);
  const mean = rewards.length ? rewards.reduce((a, b) => a + b) / rewards.length : null;
  const about = [taskset, harness, step != null && `step ${step}`].filter(Boolean).join(" · ");
  const name = h("a", { href: link("rollouts", { group_id }), title: "The whole group" }, task_id);
  return h(
    "tr.group",
    { key: group_id },
    h("td.cut", { colspan: 3 }, name, h("span.quiet", about)),
    num(fixed(mean)),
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

function line(each) {
  const marks = [
    ending(each),
    each.agent !== "main" && chip(each.agent),
    each.attempt > 1 && chip(`attempt ${each.attempt}`),
    grade(each.label),
  ];
  return row(
    h("td.cut.id", h("a", { href: link("trace", { id: each.trace_id }) }, each.trace_id.slice(0, 8))),
    cut(`${each.taskset} · ${each.harness} · ${each.task_id}`, each.task_id),
    cut(each.error, [marks, h("span.quiet", cause(each.error) ?? (each.stop === "done" && "done"))]),
    num(reward(each.reward)),
    [each.num_turns, each.branches, each.input_tokens, each.output_tokens].map((value) => num(count(value))),
    num(duration(each.seconds)),
  );
}
