// All that a page shows follows from its address, such as #/rollouts?status=failed&page=2, so any link can be shared.

export const here = () => parsed(location.hash);

export function parsed(address) {
  const [, page, search] = address.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { page: page || "overview", query: Object.fromEntries(new URLSearchParams(search)) };
}

function encoded(query) {
  return String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== "")));
}

/** Another page of the same run. */
export function link(page, query = {}) {
  const search = encoded({ run: here().query.run, ...query });
  return `#/${page}${search && "?"}${search}`;
}

/** This page with some parameters changed, from its start unless `page` is among them. */
export function amended(changes) {
  const { page, query } = here();
  return link(page, { ...query, page: null, ...changes });
}

export function go(address) {
  location.hash = address;
}

/** Draws this page again, as after a change to something that its address does not hold. */
export function redraw() {
  dispatchEvent(new Event("redraw"));
}

/** Puts what is being typed into the address at once, with no step for Back. The page follows after a pause. */
export function typed(changes) {
  history.replaceState(history.state, "", amended(changes));
  dispatchEvent(new CustomEvent("redraw", { detail: { seconds: 0.25 } }));
}

export async function api(name, query = {}, body) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${name}?${encoded({ run: here().query.run, ...query })}`, options).catch(() => {
    throw new Error("The viewer does not answer. Is `rollout-farm view` still running?");
  });
  if (response.ok) return response.json();
  if (response.status === 403) throw new Error(`The viewer refused: ${await response.text()}.`);
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error ?? `The viewer answered with status ${response.status}.`);
}
