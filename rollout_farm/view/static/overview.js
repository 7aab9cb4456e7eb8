import { extent, rewardByStep, whisker } from "./chart.js";
import { h } from "./dom.js";
import { cause, compact, count, duration, fixed, percent, plural, words } from "./format.js";
import { bar, card, chip, cut, empty, folded, num, row, stat, table } from "./parts.js";
import { api, link } from "./route.js";

// Each stage's name, and how deep it lies within those above it.
const STAGES = new Map([
  ["total", ["Whole attempt", 0]],
  ["setup", ["Set-up", 1]],
  ["run", ["Episode", 1]],
  ["slot", ["Waiting for a slot", 2]],
  ["agent", ["Agent", 2]],
  ["engine", ["Waiting for the engine", 3]],
  ["score", ["Rewards", 1]],
  ["judge", ["Judges", 1]],
]);

const sum = (rows, value) => rows.reduce((total, each) => total + value(each), 0);

export async function overview() {
  const data = await api("overview");
  if (!data.attempts) return empty("No rollout has been committed yet. This page follows the run.");
  const steps = data.steps.filter((step) => step.mean_reward != null);
  return [
    totals(data),
    card("Scores", "last attempts; a failure is in no mean", scores(data.results)),
    data.set_aside.length > 0 && card("Tasks set aside", "they are in no mean", setAside(data.set_aside)),
    h(
      "div.columns",
      steps.length > 0 && card("Reward by step", "of the traces in each step", rewardByStep(steps)),
      card("Time by phase", "mean of an attempt", phases(data)),
      card("Where tokens went", null, tokens(data.fates, "Fate"), tokens(data.agents, "Agent")),
      card("Failures by component", null, failures(data.failures)),
    ),
    h("section.card", folded("Config", h("pre", JSON.stringify(data.config, null, 2)))),
  ];
}

function totals({ results, attempts, steps, agents }) {
  const own = results.filter((each) => each.version == null);
  const [scored, failed] = [sum(own, (each) => each.scored), sum(results, (each) => each.failed)];
  const rollouts = sum(results, (each) => each.scored + each.failed + each.unscored);
  const mean = scored ? sum(own, (each) => each.scored * each.mean_reward) / scored : null;
  const aside = sum([...new Map(own.map((each) => [each.taskset, each])).values()], (each) => each.set_aside);
  const without = aside ? `, ${plural(aside, "task")} set aside` : "";
  return h(
    "div.stats",
    stat("Mean reward", fixed(mean, 3), `of ${count(scored)} scored${without}`),
    stat("Rollouts", count(rollouts), `in ${plural(attempts, "attempt")}`),
    stat("Failed", count(failed), `${percent(failed / rollouts)} of rollouts`),
    stat(
      "Tokens sampled",
      compact(sum(agents, (each) => each.output)),
      `${compact(sum(agents, (each) => each.input))} read`,
    ),
    stat(
      "Steps",
      count(steps.length),
      plural(
        sum(steps, (each) => each.samples),
        "sample",
      ),
    ),
  );
}

function scores(results) {
  const range = extent(
    results.flatMap((each) => each.interval ?? each.mean_reward ?? []),
    [0, 1],
  );
  const known = [...new Set(results.flatMap((each) => Object.keys(each.pass_at_k)))].sort((a, b) => a - b);
  const ks = known.filter((_, at) => at === 0 || at === known.length - 1);
  const anyAside = results.some((each) => each.set_aside > 0);
  const line = ({ taskset, harness, version, mean_reward, interval, ...rest }) =>
    row(
      cut(taskset, [
        h("a", { href: link("rollouts", { taskset, harness }) }, taskset),
        version != null && chip(`held out, version ${version}`),
      ]),
      cut(harness),
      anyAside && num(tasksScored(rest)),
      num(count(rest.scored)),
      num(count(rest.failed)),
      num(h("b", fixed(mean_reward, 3))),
      h("td.num.quiet", interval ? `${fixed(interval[0], 3)} to ${fixed(interval[1], 3)}` : "–"),
      h("td.plot", whisker(mean_reward, interval, range)),
      ks.map((k) => num(fixed(rest.pass_at_k[k], 3))),
    );
  const names = ["Taskset", "Harness", ...(anyAside ? [">Tasks"] : [])];
  const headings = [...names, ">Scored", ">Failed", ">Mean reward", ">95% interval", ""];
  return table([...headings, ...ks.map((k) => `>pass@${k}`)], results.map(line));
}

function tasksScored({ tasks, set_aside }) {
  if (tasks == null) return set_aside ? `all but ${count(set_aside)}` : "all";
  return `${count(tasks - set_aside)} of ${count(tasks)}`;
}

function setAside(tasks) {
  const line = ({ taskset, task_id, refused, evidence }) =>
    h("tr", cut(taskset), cut(task_id), h("td", refused ? "refused" : "broken"), cut(evidence));
  return folded(`List ${plural(tasks.length, "task")}`, table(["Taskset", "Task", "Kind", "Cause"], tasks.map(line)));
}

function phases({ seconds, attempts }) {
  const names = [...new Set([...STAGES.keys(), ...Object.keys(seconds)])].filter((name) => name in seconds);
  if (!names.length) return empty("No times were recorded.");
  const longest = Math.max(...Object.values(seconds));
  const line = (name) => {
    const [title, depth] = STAGES.get(name) ?? [words(name), 1];
    const cell = h("td.cut.nested", { style: { "--depth": depth } }, title);
    return h("tr", cell, num(duration(seconds[name] / attempts)), h("td.plot", bar(seconds[name] / longest)));
  };
  return table(["Phase", ">Time", ""], names.map(line));
}

function tokens(rows, title) {
  const total = sum(rows, (each) => each.output);
  const line = ({ name, input, output }) =>
    h("tr", cut(words(name)), num(compact(input)), num(compact(output)), h("td.plot", bar(output / total)));
  return h("div.even", table([title, ">Read", ">Sampled", ""], rows.map(line)));
}

function failures(rows) {
  if (!rows.length) return empty("No attempt failed.");
  const line = ({ component, attempts, final, error }) => {
    const href = link("rollouts", { status: "failed", component, attempts: "all" });
    const name = h("td", h("a", { href }, component ?? "unknown"));
    return row(name, num(count(attempts)), num(count(final)), cut(error, cause(error)));
  };
  return table(["Component", ">Attempts", ">Not retried", "Commonest error"], rows.map(line));
}
