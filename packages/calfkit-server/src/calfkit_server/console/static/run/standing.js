/** Says plainly what a run waits for, or why it failed. */

import { html } from "../parts/html.js";
import { Callout } from "../parts/page.js";
import { FaultReport } from "../text/fault.js";

const LIST = new Intl.ListFormat("en-GB");

/**
 * @param {{
 *   run: import("../server/shapes.js").RunState, hint?: string | null
 * }} props
 */
export function Standing({ run: { status, waiting_for, error }, hint }) {
  const note = hint && html`<p class="words">${hint}</p>`;
  if (status === "waiting") {
    const title = waiting_for.length > 0 ? `Waiting for ${LIST.format(waiting_for)}` : "Waiting";
    return html`<${Callout} tone="waiting" icon="clock" title=${title}>${note}<//>`;
  }
  if (status === "cancelled") {
    return html`<${Callout} tone="cancelled" icon="cancelled" title="This run was cancelled" />`;
  }
  if (status !== "failed") return null;
  const brief = { error_type: error?.type ?? "", message: error?.message ?? "" };
  return html`<${Callout} tone="failed" icon="failed" title="This run failed">
    <${FaultReport} fault=${error?.report ?? brief} />${note}
  <//>`;
}
