// Giving a label. A note is a draft in the browser's storage until it is stored, and the last change can be undone.

import { h } from "./dom.js";
import { plural } from "./format.js";
import { card, chip, folded, grade, text } from "./parts.js";
import { api, go, here, link, redraw } from "./route.js";

/** The last change that was stored, and what went wrong with a later one. */
let [last, complaint] = [null, null];

/** It rises as a change begins and as it ends, so buttons that were drawn before its end do nothing. */
let epoch = 0;

const draftKey = (id) => `note of ${id}`;
const when = (time) => new Date(1000 * time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

export const doubtChip = (doubt) => chip(doubt.kind === "hack" ? "hack?" : doubt.kind, "warn");

export const given = (label) =>
  h(
    "div.given",
    h(
      "div.heading",
      label.grade ? grade(label) : chip("removed"),
      h("b", label.by),
      h("small.quiet.end", when(label.time)),
    ),
    label.note && text(label.note),
  );

/** A button that acts once for a double click or a held key, and only on the page that it was drawn for. */
function once(name, attributes, act) {
  const [drawnAt, id] = [epoch, here().query.id];
  const onclick = (event) => {
    if (event.detail < 2 && epoch === drawnAt && epoch % 2 === 0 && here().query.id === id) act(event);
  };
  const onkeydown = (event) => event.repeat && event.key === "Enter" && event.preventDefault();
  return h("button", { key: name, ...attributes, disabled: epoch % 2 === 1, onclick, onkeydown }, name);
}

/** `then` gets the label as it was stored. */
async function store(run, label, then) {
  [epoch, complaint] = [epoch + 1, null];
  try {
    then(await api("label", { run }, label));
  } catch (error) {
    complaint = { id: here().query.id, text: `The label was not stored: ${error.message}` };
  }
  epoch++;
  redraw();
}

export function lastChange() {
  const refused = complaint && complaint.id === here().query.id && h("p.error", { role: "status" }, complaint.text);
  if (!last) return refused;
  const { run, address, before, after } = last;
  const { trace_id, by, time } = after;
  const undo = () =>
    store(run, { trace_id, by, grade: before?.grade ?? null, note: before?.note, replaces: time }, () => {
      if (!before && after.note) localStorage.setItem(draftKey(trace_id), after.note);
      last = null;
      go(address);
    });
  const which = trace_id === here().query.id ? "this trace" : trace_id.slice(0, 8);
  const done = after.grade ? `Labelled ${which} ${after.grade}.` : `Removed the label of ${which}.`;
  return [
    refused,
    h("p.undo", { role: "status" }, done, once("Undo", { "data-key": "U", title: "Key: Shift+U" }, undo)),
  ];
}

/** `queue` is there if the trace was opened from the queue. A first label then leads on to the next. */
export function labelling(id, { held, history, login }, queue) {
  const person = () => localStorage.getItem("name")?.trim() || login;
  const own = () => held.find((label) => !label.by || label.by === person());
  const note = () => localStorage.getItem(draftKey(id)) ?? own()?.note ?? "";
  const unsaved = () => note() !== (own()?.note ?? "");
  const onward = queue && (queue.next ? link("trace", { id: queue.next, queue: 1 }) : link("review"));

  const change = (chosen) => {
    const [before, written, address, { run }] = [own(), note(), location.hash, here().query];
    if (chosen === before?.grade && !unsaved()) return;
    const label = { trace_id: id, by: person(), grade: chosen, note: chosen ? written : "", replaces: before?.time };
    store(run, label, (after) => {
      if (localStorage.getItem(draftKey(id)) === after.note) localStorage.removeItem(draftKey(id));
      last = { run, address, before, after };
      if (onward && !before && here().query.id === id) go(onward);
    });
  };
  // Capitals, so that a stray key labels nothing. A click that a key made is not trusted.
  const button = (chosen, key = chosen[0].toUpperCase()) => {
    const [name, pressed] = [key + chosen.slice(1), own()?.grade === chosen];
    return once(
      name,
      { "data-key": key, title: `Key: Shift+${key}`, "aria-pressed": String(pressed) },
      ({ isTrusted }) => {
        if (isTrusted || !own() || pressed) return change(chosen);
        complaint = { id, text: `A key does not change a label. Click ${name} to change it.` };
        redraw();
      },
    );
  };
  const oninput = ({ target }) => {
    localStorage.setItem(draftKey(id), target.value);
    target.closest(".labelling").toggleAttribute("data-unsaved", unsaved());
  };
  const field = h("textarea", {
    rows: 2,
    maxlength: 10000,
    placeholder: "Note",
    "aria-label": "Note",
    bound: true,
    oninput,
  });
  field.value = note();
  const others = held.filter((label) => label !== own());
  const body = h(
    "div.body.labelling",
    { "data-unsaved": unsaved() },
    queue?.doubt && h("p.doubt", doubtChip(queue.doubt), queue.doubt.reasons.join("; ")),
    others.length > 0 && h("div.others", others.map(given)),
    history.length > held.length &&
      folded(`History: ${plural(history.length, "change")}`, history.toReversed().map(given)),
    lastChange(),
    field,
    h(
      "div.strip.draft",
      h("small.quiet", own() ? "The note has changed." : "The note is stored with a grade."),
      own() && once("Save note", {}, () => change(own().grade)),
    ),
    h(
      "fieldset",
      ["good", "bad", "hack"].map((chosen) => button(chosen)),
      own() && once("Remove", {}, () => change(null)),
      onward && h("a.button", { href: onward, "data-key": "S", title: "Key: Shift+S" }, "Skip"),
    ),
  );
  return card("Label", nameField(login), body);
}

function nameField(login) {
  const oninput = ({ target }) => localStorage.setItem("name", target.value);
  const attributes = { placeholder: login, "aria-label": "Your name", maxlength: 100, oninput, onchange: redraw };
  return h("label", "as ", h("input.name", { ...attributes, value: localStorage.getItem("name") }));
}
