/** What stands in for content that is absent, on its way or out of reach. */

import { useState } from "preact/hooks";
import { Button } from "./button.js";
import { html } from "./html.js";
import { Icon } from "./icon.js";

/** @typedef {import("./html.js").Content} Content */

/** @param {{ icon: import("./icon.js").IconName, title: string, children?: Content }} props */
export function Empty({ icon, title, children }) {
  return html`<div class="empty">
    <span class="emblem"><${Icon} name=${icon} /></span>
    <h2>${title}</h2>
    ${children}
  </div>`;
}

/** @param {{ lines?: number }} props */
export function Loading({ lines = 5 }) {
  return html`<div class="loading" role="status" aria-label="Loading">
    ${Array.from({ length: lines }, () => html`<span />`)}
  </div>`;
}

/**
 * Draw what was loaded, or else why there is nothing yet.
 * @template T
 * @param {import("../server/live.js").Live<T>} live
 * @param {string} what
 * @param {(data: T) => Content} draw
 */
export function whenLoaded({ data, error, reload }, what, draw) {
  if (data !== undefined && (!error || error.outage)) return draw(data);
  if (!error) return html`<${Loading} />`;
  return html`<${Empty} icon="alert" title="Cannot load ${what}">
    <p>${error.message}</p>
    <${Button} icon="retry" onClick=${reload}>Try again<//>
  <//>`;
}

/**
 * Gives a place that shows why the last attempt failed, and the function that makes an attempt.
 * @returns {[Content, (action: () => Promise<unknown>) => Promise<void>]}
 */
export function useAttempt() {
  const [message, setMessage] = useState("");
  return [
    message && html`<p class="problem" role="alert">${message}</p>`,
    async (action) => {
      setMessage("");
      try {
        await action();
      } catch (error) {
        setMessage(/** @type {Error} */ (error).message);
      }
    },
  ];
}
