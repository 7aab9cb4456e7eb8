// The message graph: one lane for each branch, from where it leaves its parent to its leaf.

import { h, svg } from "./dom.js";
import { compact, words } from "./format.js";
import { CAUSES, nameOf, toLane, toNode } from "./nodes.js";
import { card } from "./parts.js";

const [LANE, MARGIN, WIDTH] = [28, 14, 300];

export function graph(reading) {
  const { trace } = reading;
  if (trace.lanes.length < 2) return null;
  const names = trace.lanes.map((lane) => name(reading, lane));
  return card("Branches", legend(), h("div.graph", h("nav", names), h("div", drawing(reading))));
}

function drawing({ trace, place }) {
  const depths = [];
  for (const { parent } of trace.nodes) depths.push(parent == null ? 0 : depths[parent] + 1);
  const deepest = depths.reduce((a, b) => Math.max(a, b), 0);
  const gap = Math.min(36, WIDTH / (deepest + 1));
  const rows = new Map(trace.lanes.map((lane, at) => [lane, LANE * (at + 0.5)]));
  const [x, y] = [(node) => MARGIN + gap * depths[node], (node) => rows.get(trace.laneOf.get(node))];

  const edge = ({ parent }, node) => {
    if (parent == null) return null;
    const [middle, bend] = [x(node) - gap / 2, Math.min(gap / 2, 9)];
    const fork = `H${middle - bend} q${bend} 0 ${bend} ${bend} V${y(node) - bend} q0 ${bend} ${bend} ${bend}`;
    return svg(place.path.has(node) ? "path.lit" : "path", {
      d: `M${x(parent)} ${y(parent)} ${y(parent) === y(node) ? "" : fork} H${x(node)}`,
    });
  };
  const dot = ({ call, excluded }, node) => {
    const { role } = trace.said(node);
    const { nodes } = trace.laneOf.get(node);
    // A long branch has room only for its ends.
    if (gap < 8 && node !== nodes[0] && node !== nodes.at(-1)) return null;
    const centre = { cx: x(node), cy: y(node), r: gap < 8 ? 3.5 : Math.min(5, gap / 3) };
    return svg(
      "a",
      { ...toNode(node, place), tabindex: -1 },
      svg("title", `${role}${excluded ? `, no loss (${words(excluded)})` : ""}`),
      svg(`circle${call == null ? "" : excluded ? ".excluded" : ".sampled"}`, { ...centre, "data-role": role }),
    );
  };
  const edges = trace.nodes
    .map(edge)
    .filter(Boolean)
    .sort((a, b) => a.classList.length - b.classList.length);
  const size = { width: 2 * MARGIN + gap * deepest, height: LANE * trace.lanes.length };
  return svg("svg", { ...size, role: "img", "aria-label": "The message graph" }, edges, trace.nodes.map(dot));
}

function name({ trace, place, standing }, lane) {
  const loss = standing?.never_trained ? "" : `loss on ${compact(lane.loss_tokens)} of `;
  return h(
    "a",
    { href: toLane(lane), "aria-current": lane === place.lane && "true", title: CAUSES[lane.cause] },
    h("b", lane.branch),
    h("span", nameOf(lane), lane.final && h("small", " · final")),
    trace.has_tokens && h("small", loss, compact(lane.tokens), !loss && " tokens"),
  );
}

const legend = () =>
  h(
    "span.legend",
    ["system", "user", "tool", "assistant"].map((role) => h("span", { "data-role": role }, role)),
    ["sampled", "excluded"].map((kind) => h(`span.${kind}`, { "data-role": "assistant" }, kind)),
  );
