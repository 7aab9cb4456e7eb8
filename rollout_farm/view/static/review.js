// The traces that await a label, those that have one, and how well the judges agree with the labels.

import { h } from "./dom.js";
import { count, fixed, percent, plural } from "./format.js";
import { doubtChip, given, lastChange } from "./labels.js";
import { card, cut, empty, num, pager, reward, row, table, tabs } from "./parts.js";
import { api, link } from "./route.js";

const opener = (id, queue) => h("td.cut.id", h("a", { href: link("trace", { id, queue }) }, id.slice(0, 8)));

export async function review(query, { again }) {
  const [data, done] = await Promise.all([api("review", query), query.list === "labelled" && api("labelled", query)]);
  if (data.searched < 1) again();
  const searching = data.searched < 1 ? `, with ${percent(data.searched)} of the scores read` : "";
  return [
    data.agreement.length > 0 && card("Agreement with the labels", null, agreement(data.agreement)),
    h(
      "div.strip",
      tabs("list", { waiting: "To review", labelled: "Labelled" }),
      h("span.total", `${plural(data.total, "trace")} to review, ${count(data.labelled)} labelled`, searching),
      lastChange(),
      pager(done || data),
    ),
    h("section.card", done ? labelled(done.rows) : waiting(data.rows)),
  ];
}

function agreement(rows) {
  const line = ({ judge, compared, agreed, kappa, false_passes }) =>
    h("tr", cut(judge), num(count(compared)), num(percent(agreed)), num(fixed(kappa)), num(count(false_passes)));
  return table(["Judge", ">Compared", ">Agreed", ">Kappa", ">False passes"], rows.map(line));
}

function waiting(rows) {
  if (!rows.length) return empty("No trace is in doubt. Any trace can be labelled from its own page.");
  const line = ({ identity, ...doubt }) =>
    row(
      opener(identity.trace_id, 1),
      cut(identity.task_id),
      num(reward(doubt.reward)),
      h("td", doubtChip(doubt)),
      h("td.wide", doubt.reasons.join("; ")),
    );
  return table(["Trace", "Task", ">Reward", "Doubt", "Why"], rows.map(line));
}

function labelled(rows) {
  if (!rows.length) return empty("No trace has a label yet.");
  const line = (each) =>
    row(opener(each.trace_id), cut(each.task_id), num(reward(each.reward)), h("td.wide", each.labels.map(given)));
  return table(["Trace", "Task", ">Reward", "Labels"], rows.map(line));
}
