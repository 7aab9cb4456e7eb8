// The page of one trace, stored or still running. Its parts share a `reading`: the trace, and the place in it.

import { conversation } from "./conversation.js";
import { h } from "./dom.js";
import { fileList, openFile } from "./files.js";
import { finder, hitsOf } from "./find.js";
import { forks, valuesOf } from "./forks.js";
import { graph } from "./graph.js";
import { labelling } from "./labels.js";
import { Nodes } from "./nodes.js";
import { followReader, keepingPlace, outline } from "./outline.js";
import { card, chip, empty, text } from "./parts.js";
import { ending } from "./rollouts.js";
import { api, link } from "./route.js";
import { blame, kin, mishaps, score, verdicts } from "./score.js";
import { tokens } from "./tokens.js";

const POLL_SECONDS = 2;

/** The trace that was last fetched. A stored one never changes. */
let held = {};

export async function trace(query, { runs, run, again }) {
  const [standing, queue] = await Promise.all([
    api("standing", { id: query.id }),
    query.queue && api("doubt", { id: query.id }),
  ]);
  const data = await fetched(query.id, run, standing);
  const place = data.trace?.lanes.length ? data.trace.place(query) : null;
  const trees = standing?.forks ?? [];
  const [hits, values] = [place ? hitsOf(data.trace, query.find) : [], valuesOf(trees, query.id)];
  const reading = { ...data, standing, query, place, hits, values };
  const middle = (await openFile(reading)) ?? [forks(trees, query.id, runs), await branch(reading)];

  if (!standing) again(POLL_SECONDS);
  const atEnd = !standing && scrollY > 0 && scrollY + innerHeight > document.body.scrollHeight - 4;
  const watching = atEnd && document.querySelector("main").ariaBusy === "false";
  requestAnimationFrame(() => (watching ? scrollTo(0, document.body.scrollHeight) : followReader()));
  return [
    title(reading, run),
    data.outcome?.error && text(data.outcome.error, "pre.error"),
    data.trace?.untrainable && text(`Untrainable: ${data.trace.untrainable}`, "pre.error"),
    h("div.trace", place && outline(reading), h("div.middle", middle), h("aside", side(reading, queue))),
  ];
}

async function fetched(id, run, standing) {
  const key = [id, run.uri, run.run_id].join();
  const known = held.key === key;
  if (known && standing && held.file === standing.file) return held.data;
  let data = standing ? null : await api("under_way", { id, log: known ? held.data.log : null });
  // A trace leaves its proxy's log a moment before the viewer has read its score.
  if (!data && !standing && known && !held.file) return { ...held.data, left: true };
  data ??= await api("trace", { id });
  data.trace &&= new Nodes(data.trace);
  held = { key, file: standing?.file, data };
  return data;
}

function title({ identity, outcome, left }, run) {
  const { task_id, taskset, harness, agent, trace_id } = identity;
  const name = h("a", { href: link("rollouts", { taskset, task_id }), title: "Every rollout of this task" }, task_id);
  const stopped = left || (run.state && !["starting", "running"].includes(run.state));
  return h(
    "div.title",
    h("h1", name),
    outcome ? ending(outcome) : stopped ? chip("not scored", "warn") : chip("running", "good"),
    h("span.quiet", `${taskset} · ${harness} · ${agent}`),
    h("code.quiet.end", trace_id),
  );
}

function side(reading, queue) {
  const { standing, query } = reading;
  if (!standing) {
    const news =
      "This rollout has no score yet. Its turns appear as they are logged, and a tool's result with the next reply.";
    return [card("Reward", null, h("div.body.quiet", news)), fileList(reading)];
  }
  const cards = [score, blame, mishaps, verdicts, fileList, kin].map((draw) => draw(reading));
  return [cards, standing.labels && labelling(query.id, standing.labels, queue)];
}

async function branch(reading) {
  const { trace: nodes, place, query, standing } = reading;
  if (!place) return h("section.card", empty(nodes ? "No model call was answered." : "This attempt left no trace."));
  const view = query.view === "raw" || (query.view === "tokens" && nodes.has_tokens && standing) ? query.view : null;
  const { tools, pages, body } = view === "tokens" ? await tokens(reading) : { body: conversation(reading) };
  const toolbar = h(
    "div.toolbar",
    h("div.strip", views(reading, view), view === "tokens" ? pages : finder(reading)),
    tools,
  );
  return [graph(reading), h("section.card.branch", toolbar, body)];
}

function views({ trace: nodes, place }, current) {
  const tab = (view, name, key) => {
    const attributes = { ...keepingPlace(place, { view }), "data-key": key, title: key && `Key: ${key}` };
    return h("a", { ...attributes, "aria-current": view === current && "true" }, name);
  };
  return h(
    "nav.tabs",
    tab(null, "Conversation", { raw: "r", tokens: "t" }[current]),
    tab("raw", "Raw", current !== "raw" && "r"),
    nodes.has_tokens && tab("tokens", "Tokens", current !== "tokens" && "t"),
  );
}
