/** Short messages about what an action did. */

import { Cell, useCell } from "./cell.js";
import { html } from "./html.js";
import { Icon } from "./icon.js";

/** @typedef {{ text: string, outcome: "completed" | "failed" }} Notice */

const SHOWN_MS = { completed: 4000, failed: 10_000 };
const notices = new Cell(/** @type {Notice[]} */ ([]));

/**
 * @param {string} text
 * @param {Notice["outcome"]} outcome
 */
export function notify(text, outcome = "completed") {
  const notice = { text, outcome };
  notices.set([...notices.value.slice(-2), notice]);
  setTimeout(() => notices.set(notices.value.filter((n) => n !== notice)), SHOWN_MS[outcome]);
}

export function Notices() {
  return html`<div class="notices" role="status" aria-label="Notices">
    ${useCell(notices).map(
      (notice) =>
        html`<p key=${notice} class="notice ${notice.outcome}">
          <${Icon} name=${notice.outcome} /><span>${notice.text}</span>
        </p>`,
    )}
  </div>`;
}
