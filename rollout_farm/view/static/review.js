import { h } from "./dom.js";
import { count, fixed, percent, plural } from "./format.js";
import { card, chip, cut, empty, grade, num, pager, reward, row, table, text } from "./parts.js";
import { api, go, link } from "./route.js";

const kind = (doubt) => chip(doubt.kind === "hack" ? "hack?" : doubt.kind, "warn");

export async function review(query, { again }) {
  const data = await api("review", query);
  if (data.searched < 1) again();
  const searching = data.searched < 1 ? `, with ${percent(data.searched)} of the scores read` : "";
  const line = ({ identity, ...doubt }) =>
    row(
      h(
        "td.cut.id",
        h("a", { href: link("trace", { id: identity.trace_id, queue: 1 }) }, identity.trace_id.slice(0, 8)),
      ),
      cut(identity.task_id),
      num(reward(doubt.reward)),
      h("td", kind(doubt)),
      h("td.wide", doubt.reasons.join("; ")),
    );
  const agreed = (each) =>
    h(
      "tr",
      cut(each.judge),
      [count(each.compared), percent(each.agreed), fixed(each.kappa), count(each.false_passes)].map((value) =>
        num(value),
      ),
    );
  const agreement = table(["Judge", ">Compared", ">Agreed", ">Kappa", ">False passes"], data.agreement.map(agreed));
  const queue = table(["Trace", "Task", ">Reward", "Doubt", "Why"], data.rows.map(line));
  return [
    data.agreement.length > 0 && card("Agreement with the labels", null, agreement),
    h(
      "div.strip",
      h("span.total", `${plural(data.total, "trace")} to review, ${count(data.labelled)} labelled`, searching),
      pager(data),
    ),
    h("section.card", data.total ? queue : empty("No trace is in doubt. Any trace can be labelled from its own page.")),
  ];
}

/** `queue` is there if the trace was opened from the queue. A label then leads on to the next. */
export function labelling(id, label, queue) {
  const note = h("textarea", { rows: 2, maxlength: 10000, placeholder: "Note", "aria-label": "Note" });
  const standing = h("div.standing", { role: "status" });
  const show = (stored) => standing.replaceChildren(h("div", grade(stored), text(stored.note, "span.text")));
  const onward = queue && (queue.next ? link("trace", { id: queue.next, queue: 1 }) : link("review"));
  const store = async (chosen) => {
    if (buttons.disabled) return;
    buttons.disabled = true;
    try {
      show(await api("label", {}, { trace_id: id, grade: chosen, note: note.value }));
      if (onward) return go(onward);
    } catch (error) {
      standing.replaceChildren(h("p.error", `The label was not stored: ${error.message}`));
    }
    buttons.disabled = false;
  };
  // Capitals, so that a stray key labels nothing.
  const button = (name, key = name[0].toUpperCase()) =>
    h("button", { onclick: () => store(name), "data-key": key, title: `Key: Shift+${key}` }, key + name.slice(1));
  const skip = onward && h("a.button", { href: onward, "data-key": "S", title: "Key: Shift+S" }, "Skip");
  const buttons = h(
    "fieldset",
    ["good", "bad", "hack"].map((name) => button(name)),
    skip,
  );
  if (label) show(label);
  const doubt = queue?.doubt && h("p.doubt", kind(queue.doubt), queue.doubt.reasons.join("; "));
  return card("Label", null, h("div.body.labelling", { keep: id }, doubt, standing, note, buttons));
}
