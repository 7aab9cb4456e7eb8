// The bar above every page: the pages, the runs, and the state of the one that is shown.

import { h, patch } from "./dom.js";
import { count, lastPart, plural } from "./format.js";
import { chip } from "./parts.js";
import { here, link } from "./route.js";
import { isLive } from "./running.js";

const [header, notice] = ["header", "#notice"].map((selector) => document.querySelector(selector));
const TONES = { running: "good", stopped: "warn", failed: "bad", dead: "bad" };

/** The address at which each page of each run was left, so that its tab leads back to the same filters. */
const left = new Map();

export const shownRun = (runs) => runs.find((run) => run.id === here().query.run) ?? runs[0];

export function drawHeader(runs) {
  const [{ page, query }, run] = [here(), shownRun(runs)];
  const optional = { Training: run.steps > 0, Compare: runs.length > 1, Running: isLive(run) };
  const offered = ([name, useful]) => (useful || name.toLowerCase() === page ? name : []);
  const names = ["Overview", "Rollouts", "Review", ...Object.entries(optional).flatMap(offered)];
  const tabs = names.map((name) => name.toLowerCase());
  const current = tabs.includes(page) ? page : page === "task" ? "training" : query.queue ? "review" : "rollouts";
  left.set(`${run.id} ${page}`, location.hash);
  const tab = (name, at) => {
    const href = (name !== page && left.get(`${run.id} ${name}`)) || link(name);
    return h("a", { href, "aria-current": name === current && "page", "data-key": at + 1 }, names[at]);
  };
  // A run that is shown alone may have a namesake in another window.
  const nameOf = (each) => (runs.length > 1 ? each.name : each.uri.split("/").slice(-2).join("/"));
  const side = (each, at) => {
    const href = link(current, { run: at ? each.id : null });
    const letter = runs.length > 1 && h("b", each.id.toUpperCase());
    return h("a", { href, title: each.uri, "aria-current": each === run && "true" }, letter, nameOf(each));
  };
  const unfinished = run.planned > run.finished && `${count(run.finished)} of ${plural(run.planned, "rollout")}`;
  const size = unfinished || plural(run.traces, "trace");
  const about = [run.command, run.model && lastPart(run.model), size].filter(Boolean);
  const parts = [h("strong", "rollout-farm"), h("nav.pages", tabs.map(tab)), h("span.about", about.join(" · "))];
  patch(header, h("div", parts, run.state && chip(run.state, TONES[run.state]), h("nav.tabs", runs.map(side))));
  document.title = `${nameOf(run)} · ${page}`;

  const reading = runs.find((each) => !each.caught_up);
  tell(
    runs.find((each) => each.fault)?.fault ??
      (reading && `Still reading: this is of the first ${plural(reading.traces, "trace")}.`),
  );
}

export function tell(news) {
  notice.hidden = !news;
  patch(notice, h("span", news));
}
