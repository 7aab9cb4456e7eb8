// The rollouts that began at one another's turns, as a tree.

import { h } from "./dom.js";
import { fixed, plural } from "./format.js";
import { bar, card, reward } from "./parts.js";
import { link } from "./route.js";

const everyTrace = (tree) => [tree, ...tree.turns.flatMap((turn) => turn.endings.flatMap(everyTrace))];

/** The turns of one trace that others began from. */
export const valuesOf = (trees, id) =>
  trees.flatMap(everyTrace).flatMap((each) => (each.trace_id === id ? each.turns : []));

export function forks(trees, id, runs) {
  if (!trees.length) return null;
  const values = trees.flatMap(everyTrace).flatMap((each) => each.turns.map((turn) => turn.value ?? 0));
  const [least, most] = [Math.min(0, ...values), Math.max(1, ...values)];
  const address = ({ trace_id, run }, turn) =>
    run && link("trace", { run: run === runs[0].id ? null : run, id: trace_id, turn });
  const ending = (each, turn) =>
    h(
      "a.button",
      { href: address(each, turn), "aria-current": each.trace_id === id && "true", title: each.trace_id },
      each.status === "failed" ? "failed" : reward(each.reward),
    );
  const fork = (parent, { turn, value, ways, endings }) => {
    const named = h("a", { href: address(parent, turn) }, turn ? `after turn ${turn}` : "from the start");
    const worth = h("b", { title: `The mean of ${plural(ways, "way")} on from here` }, fixed(value));
    const leaves = endings.filter((each) => !each.turns.length).map((each) => ending(each, turn + 1));
    return h(
      "li",
      h("div.fork", named, worth, bar((value - least) / (most - least)), h("span.members", leaves)),
      endings.filter((each) => each.turns.length).map((each) => h("ul", h("li", branching(each, turn + 1)))),
    );
  };
  const branching = (each, turn) => {
    const about = each.run ? plural(each.num_turns ?? 0, "turn") : "in a run that is not being viewed";
    const forked = each.turns.map((at) => fork(each, at));
    const name = h("code", each.trace_id.slice(0, 8));
    return [h("div.forked", each.run && ending(each, turn), name, h("span.quiet", about)), h("ul", forked)];
  };
  const hint = "each turn's value, and the rewards of its endings";
  return card(
    "Forks",
    hint,
    h(
      "div.body.forks",
      trees.map((tree) => branching(tree)),
    ),
  );
}
