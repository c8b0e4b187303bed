/** Times that keep themselves current, by the server's clock. */

import { serverNow } from "../server/clock.js";
import { duration, moment, roughly } from "../text/figures.js";
import { Cell, useCell } from "./cell.js";
import { html } from "./html.js";

const ticks = new Cell(0);
setInterval(() => document.hidden || ticks.set(ticks.value + 1), 1000);

/** @param {string} at */
function useSecondsSince(at) {
  useCell(ticks);
  return (serverNow() - Date.parse(at)) / 1000;
}

/** @param {{ at: string }} props */
export function Ago({ at }) {
  const seconds = useSecondsSince(at);
  const text = seconds > 0 ? `${roughly(seconds)} ago` : `in ${roughly(-seconds)}`;
  return html`<time datetime=${at} title=${moment(at)}>${Math.abs(seconds) < 2 ? "now" : text}</time>`;
}

/** @param {{ since: string }} props */
export function Elapsed({ since }) {
  const seconds = Math.max(0, Math.floor(useSecondsSince(since)));
  return html`<span>${seconds < 60 ? `${seconds} s` : duration(seconds)}</span>`;
}
