import { h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { chip, cut, empty, num, pager, row, table } from "./parts.js";
import { api, link } from "./route.js";

export const isLive = (run) => run.state === "running" || run.state === "starting";

export async function running(query, { run, again }) {
  const data = await api("running", query);
  if (run.state == null || isLive(run)) again(2);
  const since = (time) => (time == null || !isLive(run) ? "–" : duration(Math.max(Date.now() / 1000 - time, 0)));
  const line = ({ identity: who, ...each }) =>
    row(
      h("td.cut.id", h("a", { href: link("trace", { id: who.trace_id }) }, who.trace_id.slice(0, 8))),
      cut(who.task_id, [who.task_id, who.agent !== "main" && chip(who.agent)]),
      cut(`${who.taskset} · ${who.harness}`),
      h("td.cut.latest", each.started == null ? chip("awaits its score") : h("code", each.latest)),
      [each.turns, each.output_tokens].map((value) => num(count(value))),
      [each.started, each.answered].map((time) => num(since(time))),
    );
  const headings = ["Trace", "Task", "Taskset", "Latest reply", ">Turns", ">Sampled", ">Age", ">Since its reply"];
  const total = plural(data.total, "trace") + (run.state == null || isLive(run) ? " under way" : " left unfinished");
  const hint = "A rollout is listed from its first model call until its score is stored.";
  return [
    h("div.strip", h("span.total", total), h("span.quiet", hint), pager(data)),
    h("section.card.rollouts", data.total ? table(headings, data.rows.map(line)) : empty("Nothing is under way.")),
  ];
}
