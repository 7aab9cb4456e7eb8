// What one message says, drawn for reading or as it was written.

import { h } from "./dom.js";
import { markdown } from "./markdown.js";
import { folded, text } from "./parts.js";
import { readable } from "./values.js";

// SVG can hold scripts and links, and any other address would be fetched.
const PICTURE = /^data:image\/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=\s]*$/;

const DRAWN = { prose: markdown, data: readable };
const RAW = { prose: (written) => text(written, "pre"), data: (written) => text(written, "pre") };

/** `beside` may give more for the heading of a tool call, by its place. */
export function content({ role, reasoning, content: parts, tool_calls }, raw, beside) {
  const { prose, data } = raw ? RAW : DRAWN;
  const part = (each) => {
    if (each.type === "text") return role === "tool" || each.text[0] === "{" ? data(each.text) : prose(each.text);
    return each.type === "image" ? image(each.url) : folded(`${each.dialect}: ${each.kind}`, data(each.json));
  };
  const call = ({ id, name, arguments: written }, at) =>
    h("div.call", h("div.heading", h("b", name), h("span.quiet", id), beside?.(at)), data(written));
  return h("div.said", reasoning ? h("div.reasoning", prose(reasoning)) : null, parts.map(part), tool_calls.map(call));
}

export function image(url) {
  if (!PICTURE.test(url)) return h("p.quiet.text", `An image that is not loaded: ${url.slice(0, 200)}`);
  return h("img", { keep: url, src: url, alt: "An image", onclick: ({ target }) => target.classList.toggle("whole") });
}
