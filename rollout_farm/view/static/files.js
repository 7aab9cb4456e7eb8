// What an attempt kept beside its trace: its artifacts, such as a patch, and its logs.

import { h } from "./dom.js";
import { compact, plural } from "./format.js";
import { image } from "./message.js";
import { keepingPlace } from "./outline.js";
import { card, empty, folded } from "./parts.js";
import { amended, api } from "./route.js";
import { output } from "./terminal.js";

const [LISTED, MOST_BYTES] = [6, 2 ** 20];
const fetched = new WeakMap();

function logsOf({ outcome, trace }) {
  const refused = (trace?.calls ?? []).flatMap((call, at) => (call.error ? [[`call ${at} failed`, call.error]] : []));
  return [...Object.entries(outcome?.logs ?? {}), ...refused];
}

export function fileList(reading) {
  const { files, query, place } = reading;
  const line = (name, size, { file = null, log = null }) => {
    const current = file == null ? log === query.log : String(file) === query.file;
    const attributes = { ...keepingPlace(place, { file, log }), "aria-current": current && "true", title: name };
    return h("a.other", attributes, h("span", name), h("span.quiet.end", size));
  };
  const kept = files.map(({ name, bytes }, file) => line(name, `${compact(bytes)} bytes`, { file }));
  const rest = kept.splice(LISTED);
  const lines = [
    ...kept,
    ...(rest.length ? [folded(plural(rest.length, "more file"), rest)] : []),
    ...logsOf(reading).map(([log]) => line(log, "log", { log })),
  ];
  return lines.length > 0 && card("Files and logs", null, h("div.body", lines));
}

/** The file or the log that the address names, if it names one. */
export async function openFile(reading) {
  const { files, query } = reading;
  if (!query.file && !query.log) return null;
  const [file, log] = [query.file && files[query.file], logsOf(reading).find(([name]) => name === query.log)];
  const close = h("a", { href: amended({ file: null, log: null }), "data-key": "Escape" }, "Back to the trace");
  const frame = (name, tools, body) =>
    h(
      "section.card.file",
      { key: name },
      h("h2.sought", h("span.text", name), h("small", tools, close)),
      h("div.body", body),
    );
  if (log) return frame(log[0], null, output(log[1]));
  if (!file?.name) return frame("No such file", null, empty("This attempt kept no such file or log."));

  if (!fetched.has(file)) fetched.set(file, (await api("artifact", { id: query.id, file: query.file })).base64);
  const bytes = Uint8Array.from(atob(fetched.get(file)), (character) => character.charCodeAt(0));
  const download = h("button", { onclick: () => save(file.name, bytes) }, "Download");
  return frame(file.name, download, shown(file.name, bytes, fetched.get(file)));
}

function shown(name, bytes, base64) {
  const picture = name.toLowerCase().match(/\.(png|jpe?g|gif|webp)$/)?.[1];
  if (picture) return image(`data:image/${picture.replace("jpg", "jpeg")};base64,${base64}`);
  if (!bytes.length) return empty("This file is empty.");
  if (bytes.includes(0) || bytes.length > MOST_BYTES) return empty("This file is binary, or too long to show.");
  const made = output(new TextDecoder().decode(bytes));
  made.querySelector("details")?.setAttribute("open", "");
  return made;
}

function save(name, bytes) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href, download: name.split("/").at(-1) }).click();
  URL.revokeObjectURL(href);
}
