/** The part of the URL after `#`, which says what is shown: `#/runs/ID?step=ID`. */

import { Cell } from "./cell.js";

/**
 * @typedef {Record<string, string | number | null | undefined>} Query
 * @typedef {{ path: string[], query: Record<string, string | undefined>, hash: string }} Address
 */

export const address = new Cell(current());

addEventListener("hashchange", () => address.set(current()));

/** @returns {Address} */
function current() {
  const [, path = "", query = ""] = /^#\/([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  return {
    path: path.split("/").filter(Boolean).map(decoded),
    query: Object.fromEntries(new URLSearchParams(query)),
    hash: location.hash,
  };
}

/** @param {string} segment */
function decoded(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

/**
 * @param {(string | number)[]} path
 * @param {Query} query Those of its values that are empty are left out.
 */
export function encoded(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  const segments = path.map((segment) => encodeURIComponent(String(segment).toWellFormed()));
  return segments.join("/") + (search.size ? `?${search}` : "");
}

/**
 * @param {(string | number)[]} path
 * @param {Query} [query]
 */
export function link(path, query) {
  return `#/${encoded(path, query)}`;
}

/**
 * @param {string} target A `link`.
 * @param {{ replace?: boolean }} options With `replace`, Back skips the place that is left.
 */
export function go(target, { replace = false } = {}) {
  // The browser tells of a new address late, and a view that it has left must not overwrite it.
  if (replace && location.hash !== address.value.hash) return;
  history[replace ? "replaceState" : "pushState"](null, "", target);
  address.set(current());
}

/**
 * Change some of the query, and stay in the view.
 * @param {Query} changes
 */
export function refine(changes) {
  go(link(address.value.path, { ...address.value.query, ...changes }), { replace: true });
}
