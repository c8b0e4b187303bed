/** Pages through a list by its cursor, which is part of the address. */

import { useRef } from "preact/hooks";
import { refine } from "./address.js";
import { Button } from "./button.js";
import { html } from "./html.js";

/** @param {{ cursor?: string, next: string | null, children: import("./html.js").Content }} props */
export function Pager({ cursor, next, children }) {
  // A cursor only leads onward, so the way back is remembered.
  const cameFrom = useRef(/** @type {Map<string, string | undefined>} */ (new Map())).current;

  /** @param {string | undefined} target */
  function turnTo(target) {
    refine({ cursor: target });
    scrollTo(0, 0);
  }

  function older() {
    if (!next) return;
    cameFrom.set(next, cursor);
    turnTo(next);
  }

  if (!cursor && !next) return html`<p class="pager"><span class="muted">${children}</span></p>`;
  const hasNewer = cursor !== undefined && cameFrom.has(cursor);
  return html`<nav class="pager" aria-label="Pages">
    <span class="muted">${children}</span>
    ${cursor && html`<${Button} tone="quiet" onClick=${() => turnTo(undefined)}>Newest<//>`}
    <${Button} disabled=${!hasNewer} onClick=${() => turnTo(cameFrom.get(cursor ?? ""))}>Newer<//>
    <${Button} disabled=${!next} onClick=${older}>Older<//>
  </nav>`;
}
