// The only way in which anything reaches the page. A string becomes a text node, and never markup.

// Characters that would hide or reorder text, and halves of surrogate pairs.
const UNSEEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

/** What `h` was given that is no attribute: an element's handlers, `key`, `keep` and `bound`. */
const hidden = new WeakMap();

export function visible(text) {
  return text.replace(UNSEEN, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/**
 * h("a.chip", {href, onclick, style: {"--share": 0.5}}, ...children). Null and false are left out.
 *
 * Three names guide `patch`. `key` tells an element from its siblings. `keep` does too, and an element that is drawn
 * again with the same `keep` is left as it is. A `bound` field shows its drawn value, and any other what was typed.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function fill(element, classes, rest) {
  if (classes.length) element.classList.add(...classes);
  const { key, keep, bound, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  const handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) handlers[name.slice(2)] = value;
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  adopt(element, { key, keep, bound, handlers, kind: classes[0] });
  for (const child of rest.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(String(child)));
  }
  return element;
}

function adopt(element, given) {
  hidden.set(element, given);
  for (const type in given.handlers) element.addEventListener(type, dispatch);
}

function dispatch(event) {
  hidden.get(event.currentTarget).handlers[event.type]?.(event);
}

/**
 * Gives `parent` this content, and reuses the nodes that it has. So focus, typed text, the selection, open details and
 * scroll positions survive. A reused element takes the new handlers, which must reach elements through their event.
 */
export function patch(parent, ...content) {
  const focused = document.activeElement;
  patchChildren(parent, h("div", content));
  // An element that moves loses the focus.
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}

function identity(node) {
  const { key, keep, kind } = hidden.get(node) ?? {};
  return `${node.nodeName} ${kind} ${keep ?? key ?? node.id}`;
}

function patchChildren(parent, drawn) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), identity);
  const children = [...drawn.childNodes].map((child) => {
    const old = spare.get(identity(child))?.pop();
    if (old) patchNode(old, child);
    return old ?? child;
  });
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

function patchNode(old, drawn) {
  if (old instanceof Text) return patchText(old, drawn.data);
  const given = hidden.get(drawn) ?? {};
  if (given.keep != null) return;
  const { value, checked } = drawn;
  adopt(old, given);
  patchAttributes(old, drawn);
  patchChildren(old, drawn);
  if (given.bound && old.value !== value) old.value = value;
  if (given.bound && old.checked !== checked) old.checked = checked;
}

function patchText(old, text) {
  if (old.data === text) return;
  if (text.startsWith(old.data)) old.appendData(text.slice(old.length));
  else old.data = text;
}

function patchAttributes(old, drawn) {
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !drawn.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of drawn.attributes) {
    if (name === "open" || old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // The Content-Security-Policy refuses the attribute.
    else old.setAttribute(name, value);
  }
}
