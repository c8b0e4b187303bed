/** The bearer token. It lasts as long as the tab, and a new tab gets it from one that is open. */

import { go } from "../parts/address.js";
import { Cell } from "../parts/cell.js";
import { kept } from "../parts/storage.js";

const stored = kept("sessionStorage", "token");
const tabs = new BroadcastChannel(`calfkit ${location.pathname}`);

export const token = new Cell(stored.read());
token.subscribe(() => stored.write(token.value));

tabs.onmessage = ({ data }) => {
  if (data.kind === "ask" && token.value) tabs.postMessage({ kind: "give", token: token.value });
  if (data.kind === "give" && !token.value) token.set(data.token);
  if (data.kind === "forget") token.set(null);
};

export function signOut() {
  token.set(null);
  tabs.postMessage({ kind: "forget" });
}

/**
 * Find the token in a link such as `ck serve` prints. A `+` in it stays one.
 * @param {string} text
 */
export function tokenInLink(text) {
  const found = /#token=([^&]*)/.exec(text)?.[1];
  return found && new URLSearchParams(`t=${found.replaceAll("+", "%2B")}`).get("t");
}

function takeFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  const given = tokenInLink(location.hash);
  go("#/", { replace: true });
  if (given) token.set(given);
}

addEventListener("hashchange", takeFromAddress);
takeFromAddress();
if (!token.value) tabs.postMessage({ kind: "ask" });
