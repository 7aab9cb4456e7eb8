// One branch, token by token.

import { article } from "./conversation.js";
import { h } from "./dom.js";
import { count, fixed, percent } from "./format.js";
import { pager, tabs } from "./parts.js";
import { api } from "./route.js";

const COLOURS = { loss: "Loss mask", logprob: "Logprob", version: "Policy version" };
const swatch = (attributes, name) => h("span.token", attributes, name);
const hue = (at) => ({ "data-paint": "version", style: { "--hue": (250 + 137 * at) % 360 } });
const doubt = (logprob) => ({ "data-paint": "logprob", style: { "--doubt": 1 - (Math.exp(logprob) || 0) } });

/** What the loss mask means for this trace, by paint. */
function meanings({ never_trained, step }) {
  if (never_trained) return { never: "sampled, never trained on" };
  return { loss: step == null ? "would take loss" : "takes loss", "no-loss": "sampled, no loss here" };
}

/** What stays in view above them, and the tokens. */
export async function tokens(reading) {
  const { query, place, standing } = reading;
  const data = await api("tokens", { id: query.id, branch: place.lane.branch, page: query.page, node: place.sought });
  const [colour, meant] = [Object.hasOwn(COLOURS, query.colour) ? query.colour : "loss", meanings(standing)];
  const lossOf = (at) => (standing.never_trained ? "never" : data.loss_mask[at] ? "loss" : "no-loss");
  const paint = (at, span) => {
    if (!data.sampled_mask[at]) return {};
    if (colour === "logprob") return doubt(data.logprobs[at]);
    if (colour === "loss") return { "data-paint": lossOf(at) };
    return span.policy_version == null ? {} : hue(data.versions.indexOf(span.policy_version));
  };
  const token = (at, span) => {
    const spelled = data.texts?.[at]?.replaceAll("\n", "↵\n");
    const attributes = { ...paint(at, span), title: describe(data, at, span, meant[lossOf(at)]) };
    return spelled == null
      ? [h("span.token", attributes, data.token_ids[at]), " "]
      : h("span.token", attributes, spelled);
  };
  const stretch = (span) => {
    const [from, to] = [Math.max(span.start - data.start, 0), Math.min(span.end - data.start, data.token_ids.length)];
    return Array.from({ length: to - from }, (_, offset) => token(from + offset, span));
  };
  const key = {
    loss: Object.entries(meant).map(([name, meaning]) => swatch({ "data-paint": name }, meaning)),
    logprob: [0.9, 0.5, 0.1, 0.01].map((chance) => swatch(doubt(Math.log(chance)), percent(chance))),
    version: data.versions.map((version, at) => swatch(hue(at), `version ${version}`)),
  };
  const byNode = [...Map.groupBy(data.spans, (span) => span.node)];
  return {
    tools: [
      h("div.strip", tabs("colour", COLOURS, { page: query.page }), h("span.key", key[colour], swatch({}, "context"))),
      standing.never_trained && h("p.never", `These tokens were never trained on: ${standing.never_trained}.`),
    ],
    pages: pager(data),
    body: h(
      "div.conversation.tokens",
      !data.texts && h("p.quiet", "These are ids, as the tokenizer that made them is not at hand."),
      byNode.map(([node, spans]) => article(reading, node, {}, h("pre", spans.map(stretch)))),
    ),
  };
}

function describe(data, at, span, loss) {
  const lines = [`position ${count(data.start + at)}, id ${data.token_ids[at]}`];
  if (data.sampled_mask[at]) {
    lines.push(`logprob ${fixed(data.logprobs[at], 4)}`, loss);
    if (data.ref_logprobs) lines.push(`teacher's logprob ${fixed(data.ref_logprobs[at], 4)}`);
    if (span.policy_version != null) lines.push(`version ${span.policy_version}`);
  }
  return lines.join("\n");
}
