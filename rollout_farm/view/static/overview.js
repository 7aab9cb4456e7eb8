import { extent, stepChart, whisker } from "./chart.js";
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

export async function overview(_, { run }) {
  const data = await api("overview");
  if (!data.attempts) return [state(run), empty("No rollout has been committed yet. This page follows the run.")];
  return [
    state(run),
    totals(data),
    card("Scores", "last attempts; a failure is in no mean", scores(data.results)),
    data.set_aside.length > 0 && card("Tasks set aside", "they are in no mean", setAside(data.set_aside)),
    h(
      "div.columns",
      rewardByStep(data.steps),
      card("Time by phase", "mean of an attempt", phases(data)),
      card("Where tokens went", null, fates(data), agents(data.agents)),
      card("Failures by component", null, failures(data.failures)),
    ),
    h("section.card", folded("Config", h("pre", JSON.stringify(data.config, null, 2)))),
  ];
}

/** What an unfinished run is waiting for, or why it ended. */
function state({ state: name, planned, finished, running, waiting_for, error, budget_spent }) {
  const share = planned ? `${count(finished)} of ${plural(planned, "planned rollout")}` : plural(finished, "rollout");
  const ended = `${share} ended`;
  const waiting = waiting_for && ` It is waiting for ${waiting_for}.`;
  const watch = running > 0 && h("a", { href: link("running") }, `Watch the ${count(running)} under way.`);
  const why = budget_spent ? "because its [budget] was spent" : "because it was interrupted or drained";
  const [tone, ...said] =
    {
      starting: [null, "The run is starting.", waiting],
      running: [null, `The run is going on, with ${ended}.`, waiting, " ", watch],
      stopped: ["warn", `The run stopped ${why}, with ${ended}.`],
      failed: ["bad", `The run failed, with ${ended}.`, error && ` ${error}`],
      dead: ["bad", `The run's driver fell silent, with ${ended}. The same command resumes it.`],
    }[name] ?? [];
  return said.length > 0 && h("p.run-state", { "data-tone": tone }, said);
}

function rewardByStep(steps) {
  const points = steps.filter((each) => each.mean_reward != null).map((each) => [each.step, each.mean_reward]);
  if (!points.length) return null;
  const href = (step) => link("rollouts", { step });
  const chart = stepChart("Mean reward", [{ name: "Mean reward", hue: 0, points }], { href });
  return card("Reward by step", h("a", { href: link("training") }, "by taskset, with length and waste"), chart);
}

function totals({ results, attempts, steps, agents, dollars }) {
  const own = results.filter((each) => each.version == null);
  const [scored, failed] = [sum(own, (each) => each.scored), sum(own, (each) => each.failed)];
  const [rollouts, all] = [own, results].map((rows) => sum(rows, (each) => each.scored + each.failed + each.unscored));
  const mean = scored ? sum(own, (each) => each.scored * each.mean_reward) / scored : null;
  const aside = sum([...new Map(own.map((each) => [each.taskset, each])).values()], (each) => each.set_aside);
  const heldOut = `and ${count(all - rollouts)} held out`;
  const samples = sum(steps, (each) => each.samples);
  const without = aside ? `, ${plural(aside, "task")} set aside` : "";
  const unpriced = dollars?.unpriced.join(", ");
  return h(
    "div.stats",
    stat("Mean reward", fixed(mean, 3), `of ${count(scored)} scored${without}`),
    stat("Rollouts", count(rollouts), all > rollouts ? heldOut : `in ${plural(attempts, "attempt")}`),
    stat("Failed", count(failed), `${percent(failed / rollouts || 0)} of rollouts`),
    dollars && stat("Spent", dollars.total, unpriced ? `no price for ${unpriced}` : "on models"),
    stat(
      "Tokens sampled",
      compact(sum(agents, (each) => each.output)),
      `${compact(sum(agents, (each) => each.input))} read`,
    ),
    steps.length > 0 && stat("Steps", count(steps.length), plural(samples, "sample")),
  );
}

function scores(results) {
  if (!results.length) return empty("No rollout has an attempt that counts.");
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
  const list = (rows) => table([...headings, ...ks.map((k) => `>pass@${k}`)], rows.map(line));
  const latest = new Map(results.map((each) => [each.taskset, each.version]));
  const { true: now, false: earlier } = Object.groupBy(results, (each) => each.version === latest.get(each.taskset));
  return [list(now), earlier && folded("Earlier versions of the held-out tasksets", list(earlier))];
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

const FATES = {
  trained: "in a step",
  truncated: "in a step, but cut short",
  stale: "weights too old",
  equal_rewards: "dropped",
  too_few: "group too small",
  untrainable: "no tokens for a step",
  flagged: "held back by a judge",
  changed: "the config changed",
  rolled_back: "step abandoned",
  failed: "retried or not",
  held_out: "only measured",
};

function fates({ fates: rows, zero_advantage_tokens: zero }) {
  if (!rows.length) return null;
  const total = sum(rows, (each) => each.output);
  const line = (name, title, rollouts, output) =>
    h("tr", cut(title, name), num(count(rollouts)), num(compact(output)), h("td.plot", bar(output / total)));
  const fate = ({ name, rollouts, output }) =>
    line([words(name), h("span.quiet", ` · ${FATES[name] ?? ""}`)], FATES[name], rollouts, output);
  const inSteps = ({ name }) => name === "trained" || name === "truncated";
  const idle = zero != null && line(h("span.quiet", "in a step, with advantage 0"), null, null, zero);
  const lines = [rows.filter(inSteps).map(fate), idle, rows.filter((each) => !inSteps(each)).map(fate)];
  return h("div.even.fates", table(["Fate, as in summary.json", ">Rollouts", ">Sampled", ""], lines));
}

function agents(rows) {
  const total = sum(rows, (each) => each.output);
  const line = ({ name, input, output }) =>
    h("tr", cut(words(name)), num(compact(input)), num(compact(output)), h("td.plot", bar(output / total)));
  return h("div.even", table(["Agent", ">Read", ">Sampled", ""], rows.map(line)));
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
