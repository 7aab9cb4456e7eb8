// A training run over its steps, and one task over them.

import { colour, stepChart } from "./chart.js";
import { h } from "./dom.js";
import { compact, count, fixed, percent, plural, precise, words } from "./format.js";
import { card, chip, cut, empty, num, reward, table } from "./parts.js";
import { amended, api, link } from "./route.js";

// Each figure's title, what it is of, and how its values are written.
const FIGURES = {
  reward: ["Reward", "mean of the traces in each step", precise],
  waste: ["Waste", "share of sampled tokens that failed, were dropped or had advantage 0", percent],
  tokens: ["Length", "tokens sampled in a rollout", compact],
  turns: ["Turns", "in a rollout", precise],
  tool_errors: ["Tool errors", "exceptions and malformed calls in a rollout", precise],
  staleness: ["Staleness", "steps since a trace's oldest weights", precise],
};

const setting = ([key, value]) => (value === null ? `${key} removed` : `${key} = ${JSON.stringify(value)}`);
const marksOf = (changes) => changes.map(({ step, settings }) => ({ step, text: settings.map(setting).join("\n") }));

export async function training(query) {
  const { steps, tasksets, held_out, changes } = await api("training");
  if (!steps.length) return empty("This run has no steps yet. `generate` and `serve` make them.");
  const marks = marksOf(changes);
  const href = (step) => link("rollouts", { step, taskset: query.taskset });
  const shown = tasksets.map((each, hue) => ({ ...each, hue })).filter(({ name }) => (query.taskset ?? name) === name);
  const figure = ([key, [title, hint, format]]) => {
    const lines = shown.map(({ name, hue, [key]: values = [] }) => ({
      name,
      hue,
      points: values.map((value, at) => [steps[at], value]),
    }));
    const known = lines.some((line) => line.points.some(([, value]) => value != null));
    return known && card(title, hint, stepChart(title, lines, { marks, format, href, span: steps }));
  };
  const choice = ({ name }, hue) => {
    const chosen = query.taskset === name;
    const attributes = { href: amended({ taskset: chosen ? null : name }), "aria-current": chosen && "true" };
    const title = chosen ? "Show every taskset" : "Show only this taskset";
    return h("a", { ...attributes, title }, swatch(name, hue));
  };
  const [first, ...rest] = Object.entries(FIGURES).map(figure);
  return [
    h(
      "div.strip",
      h("span.total", plural(steps.length, "step")),
      h("nav.tabs.tasksets", tasksets.map(choice)),
      h("span.quiet.end", "Point at a step for its values, and click for its rollouts."),
    ),
    h("div.columns", first, heldOut(held_out, tasksets.length, marks, steps), rest, changeList(changes)),
  ];
}

const swatch = (name, hue) => h("span.series", { style: colour(hue) }, name);

function heldOut(results, firstHue, marks, span) {
  if (!results.length) return null;
  const byName = Map.groupBy(results, (each) => `${each.taskset} · ${each.harness}`);
  const lines = [...byName].map(([name, rows], at) => ({
    name,
    hue: firstHue + at,
    points: rows.map((each) => [each.version, each.mean_reward]),
  }));
  const legend = lines.map(({ name, hue }) => swatch(name, hue));
  return card("Held-out reward", legend, stepChart("Held-out reward", lines, { marks, span, noun: "Version" }));
}

function changeList(changes) {
  const line = ({ step, settings }) =>
    h(
      "tr",
      num(count(step)),
      h(
        "td.wide",
        settings.map((each) => h("div", h("code", setting(each)))),
      ),
    );
  const list = table([">From step", "Settings"], changes.map(line));
  return changes.length > 0 && card("Changes to the config", "the dashed lines", list);
}

export async function task({ taskset, task_id }) {
  const { groups, changes } = await api("task", { taskset, task_id });
  const all = h("a.end", { href: link("rollouts", { taskset, task_id }) }, "Its rollouts as a table");
  const about = h("span.quiet", `${taskset} · ${plural(groups.length, "group")}`);
  const title = h("div.title", h("h1", task_id), about, all);
  if (!groups.length) return [title, empty("No rollout of this task has been committed.")];
  const placed = groups.filter((group) => group.step != null);
  const lines = [...Map.groupBy(placed, (group) => group.harness)].map(([name, own], hue) => ({
    name,
    hue,
    points: [...Map.groupBy(own, (group) => group.step)].map(([step, some]) => [step, mean(some, "reward")]),
  }));
  const legend = lines.map(({ name, hue }) => swatch(name, hue));
  const chart = placed.length > 0 && stepChart("Mean reward", lines, { marks: marksOf(changes), wide: true });
  const headings = [">Step", "Fate", "Harness", ">Mean reward", "Rollouts", ">Turns", ">Sampled"];
  return [
    title,
    chart && card("Mean reward by step", legend, chart),
    h("section.card.history", table(headings, groups.map(groupLine))),
    changeList(changes),
  ];
}

function mean(groups, key) {
  const values = groups.flatMap((group) => group.rollouts).flatMap((each) => (each.reward == null ? [] : each[key]));
  return values.length ? values.reduce((a, b) => a + b) / values.length : null;
}

function groupLine(group) {
  const member = ({ trace_id, status, reward: value }) => {
    const shown = status === "failed" ? h("span.quiet", "failed") : reward(value);
    return h("a", { href: link("trace", { id: trace_id }), "data-item": true }, shown);
  };
  const dropped = group.fate && !["trained", "held_out"].includes(group.fate);
  return h(
    "tr",
    { key: group.group_id },
    num(count(group.step)),
    h("td", dropped ? chip(`dropped: ${words(group.fate)}`, "warn") : words(group.fate ?? "in no step")),
    cut(group.harness),
    num(h("b", fixed(mean([group], "reward")))),
    h("td.wide", group.rollouts.map(member)),
    num(fixed(mean([group], "num_turns"), 1)),
    num(compact(mean([group], "output_tokens"))),
  );
}
