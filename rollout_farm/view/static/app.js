// Draws the page that the address names, and draws it again as the run grows.

import { compare } from "./compare.js";
import { h, patch } from "./dom.js";
import { drawHeader, shownRun, tell } from "./header.js";
import { overview } from "./overview.js";
import { review } from "./review.js";
import { rollouts } from "./rollouts.js";
import { api, go, here, link, parsed } from "./route.js";
import { running } from "./running.js";
import { trace } from "./trace.js";
import { task, training } from "./training.js";

const PAGES = new Map(Object.entries({ overview, rollouts, review, training, task, running, compare, trace }));
const main = document.querySelector("main");

let runs = [];
let drawn = { runs: "", seconds: 0, failed: false, subject: "", page: "", query: {} };
let [latest, drawing, timer] = [0, false, null];

/** How far down each entry of the browser's history was left. */
const scrolls = new Map();
let [entry, arriving] = [null, true];

/** A page function gives its content. If that is not final, it calls `again`, with the seconds to wait if any. */
async function draw() {
  clearTimeout(timer);
  const [turn, started, { page, query }] = [++latest, performance.now(), here()];
  const subject = [page, query.run, query.id, shownRun(runs).run_id].join();
  const now = { runs: JSON.stringify(runs), failed: false, subject, page, query };
  let [content, pause] = [null, null];
  drawing = true;
  try {
    if (!PAGES.has(page)) throw new Error(`There is no page called “${page}”.`);
    content = await PAGES.get(page)(query, { runs, run: shownRun(runs), again: (seconds = 0) => (pause = seconds) });
  } catch (error) {
    [content, now.failed] = [h("p.error", { role: "alert" }, error.message), true];
  }
  if (turn !== latest) return;
  // A page that cannot be renewed stays, with what was typed into it.
  if (now.failed && !drawn.failed && now.subject === drawn.subject) main.firstChild.prepend(content);
  else if (!now.failed || now.subject !== drawn.subject) patch(main, h("div", { key: now.subject }, content));
  else main.querySelector("[role=alert]").replaceWith(content);
  if (arriving) arrive(now.subject !== drawn.subject || query.page !== drawn.query.page);
  [drawing, main.ariaBusy] = [false, "false"];
  drawn = { ...now, seconds: (performance.now() - started) / 1000 };
  if (pause != null) timer = setTimeout(draw, pause && 1000 * Math.max(pause, 3 * drawn.seconds));
}

function arrive(elsewhere) {
  arriving = false;
  if (scrolls.has(entry)) return scrollTo(0, scrolls.get(entry));
  if (elsewhere) scrollTo(0, 0);
  main.querySelector(".sought")?.scrollIntoView();
}

function navigate() {
  if (!arriving) scrolls.set(entry, scrollY);
  if (!history.state) history.replaceState(Math.random(), "");
  [entry, arriving, main.ariaBusy] = [history.state, true, "true"];
  if (!runs.length) return;
  drawHeader(runs);
  draw();
}

/** An answer that is on its way is of an older address, and is dropped. */
function drawSoon({ detail }) {
  clearTimeout(timer);
  [latest, drawing] = [latest + 1, true];
  timer = setTimeout(draw, 1000 * (detail?.seconds ?? 0));
  drawHeader(runs);
}

async function follow() {
  try {
    runs = await api("runs", { run: null });
    drawHeader(runs);
    if (!drawing && (drawn.failed || JSON.stringify(runs) !== drawn.runs)) await draw();
  } catch (error) {
    tell(error.message);
  }
  const rest = runs.every((run) => run.caught_up || run.fault) ? 2 : 0.5;
  setTimeout(follow, 1000 * Math.min(Math.max(rest, 3 * drawn.seconds), 10));
}

/** A link to this page that was drawn before the latest typing keeps that typing. */
function followLink(event) {
  const href = event.target.closest("main a[href^='#']")?.getAttribute("href");
  if (!href || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const [to, { page, query }] = [parsed(href), here()];
  const since = Object.keys({ ...drawn.query, ...query }).filter((key) => query[key] !== drawn.query[key]);
  if (to.page !== page || page !== drawn.page || query.id !== to.query.id || !since.length) return;
  for (const key of since) if (to.query[key] === drawn.query[key]) to.query[key] = query[key];
  event.preventDefault();
  go(link(page, to.query));
}

function press(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const items = [...main.querySelectorAll("[data-item]")];
  const move = { j: 1, k: -1 }[event.key];
  const target = move
    ? items[Math.max(items.indexOf(document.activeElement) + move, 0)]
    : document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (move || target.matches("input, textarea")) target.focus();
  else if (!event.repeat) target.click();
}

history.scrollRestoration = "manual";
addEventListener("keydown", press);
addEventListener("click", followLink);
addEventListener("hashchange", navigate);
addEventListener("redraw", drawSoon);
navigate();
follow();
