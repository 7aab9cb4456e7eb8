// The table of `rollout-farm compare`, whose cells the server writes, and the tasks behind one of its lines.

import { h } from "./dom.js";
import { count, signed } from "./format.js";
import { card, chip, cut, empty, num, pager, reward, select, table, tabs } from "./parts.js";
import { amended, api, go, link } from "./route.js";

const KINDS = {
  all: "All",
  better: "Up",
  worse: "Down",
  same: "Same",
  failing: "Now failing",
  unpaired: "Not paired",
};
const TONES = { better: "good", worse: "bad", "too few tasks": "warn", "not paired": "warn" };
const WORDS = ["taskset", "harness", "run", "verdict"];

const capital = (text) => text[0].toUpperCase() + text.slice(1);

export async function compare(query, { runs }) {
  const data = await api("compare", query);
  if (!data.results.length) return empty("No rollout has been committed yet. This page follows the runs.");
  const notes = data.notes.length > 0 && h("ul.notes", data.notes.map((note) => h("li", note)));
  const kinds = Object.entries(KINDS).map(([kind, name]) => [kind, `${name} ${count(data.counts[kind])}`]);
  const { run, baseline, taskset, harness } = data.results[data.chosen];
  const title = run === baseline ? run : `${run} against ${baseline}`;
  return [
    choices(data, runs, query),
    card("Scores", "on the paired tasks; a failure is in no mean", results(data), notes),
    h("div.strip", tabs("show", Object.fromEntries(kinds)), pager(data)),
    card(h("span", title), `${taskset} under ${harness}`, data.rows.length ? tasks(data) : empty("No task matches.")),
  ];
}

function choices(data, runs, query) {
  const version = ({ versions }, at) =>
    versions.length > 1 && select(`version_${runs[at].id}`, `Version of ${runs[at].name}`, versions.map(String));
  const onchange = ({ target }) => go(amended({ by_id: target.checked ? 1 : null }));
  const box = h("input", { type: "checkbox", checked: !!query.by_id, bound: true, onchange });
  const byId = data.results.some((each) => each.changed_tasks) && h("label", box, "Pair changed tasks by id");
  const parts = [...data.runs.map(version), byId].filter(Boolean);
  return parts.length > 0 && h("div.strip", { key: "choices" }, parts);
}

function results({ headings, lines, links, results, chosen }) {
  const ends = results.flatMap((each) => each.change_interval ?? each.change ?? []);
  const widest = Math.max(...ends.map(Math.abs)) || 1;
  const line = (cells, at) => {
    const { verdict, change, change_interval, failed } = results[at];
    const href = links[at] && amended({ ...links[at], show: null });
    const cell = (text, column) => {
      const heading = headings[column];
      if (heading === "run" && href) return h("td.name", { title: text }, h("a", { href, "data-item": true }, text));
      if (heading === "verdict") return h("td", chip(text, TONES[verdict]));
      if (WORDS.includes(heading)) return h("td.name", { title: text }, text);
      const [, value, rest] = text.match(/^(\S+)(.*)$/);
      const strong = heading.includes("%") || (heading === "failed" && failed > 0);
      const tone = heading === "failed" && "bad";
      const figure = num(strong ? h("b.toned", { "data-tone": tone }, value) : value, h("span.quiet", rest));
      return [figure, heading.startsWith("change") && h("td.plot", forest(change, change_interval, widest))];
    };
    const starts = at > 0 && results[at].run === results[at].baseline;
    return h("tr", { "aria-current": at === chosen && "true", "data-starts": starts }, cells.map(cell));
  };
  const heading = (text) => (WORDS.includes(text) ? "" : ">") + capital(text);
  const columns = headings.flatMap((text) => (text.startsWith("change") ? [heading(text), ""] : heading(text)));
  return h("div.comparison", table(columns, lines.map(line)));
}

/** A change and its interval, about a line at 0. */
function forest(change, interval, widest) {
  if (change == null) return null;
  const [at, from, to] = [change, ...(interval ?? [change, change])].map((value) => 0.5 + value / widest / 2);
  return h("span.whisker", { style: { "--at": at, "--from": from, "--to": to } });
}

function tasks({ rows, columns, results, chosen }) {
  const { taskset } = results[chosen];
  const widest = Math.max(1, ...rows.map((each) => Math.abs(each.change)));
  const line = ({ task_id, change, changed, scores }) => {
    const cell = (score, at) => {
      if (!score) return num("–");
      const { run, harness } = columns[at];
      const failed = score.failed > 0 && chip(`${score.failed} of ${score.rollouts} failed`, "bad");
      return num(failed, h("a", { href: link("rollouts", { run, taskset, task_id, harness }) }, reward(score.mean)));
    };
    const swing = h("span.swing", { "data-tone": change > 0 ? "good" : "bad", style: { "--by": change / widest } });
    const name = cut(task_id, [changed && chip("task differs", "warn"), task_id]);
    return h("tr", { key: task_id }, name, scores.map(cell), num(h("b", signed(change))), h("td.plot", swing));
  };
  return h("div.by-task", table(["Task", ...columns.map((each) => `>${each.name}`), ">Change", ""], rows.map(line)));
}
