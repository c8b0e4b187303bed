import { html } from "../parts/html.js";
import { Value } from "./code.js";

/** @param {{ fault: import("../server/shapes.js").Fault }} props */
export function FaultReport({ fault }) {
  return html`<div class="fault stack">
    <${Cause} fault=${fault} />
    ${fault.details && html`<details><summary>Full report</summary><${Value} value=${fault} /></details>`}
  </div>`;
}

/**
 * @param {{ fault: import("../server/shapes.js").Fault }} props
 * @returns {import("../parts/html.js").Content}
 */
function Cause({ fault }) {
  const { error_type, origin_node_id, exception, message, causes = [] } = fault;
  return html`<div class="cause">
    <p class="words">${exception?.type && html`<strong>${exception.type}: </strong>`}${message}</p>
    <p class="muted small">
      <code>${error_type}</code>${origin_node_id && html` in <bdi>${origin_node_id}</bdi>`}
    </p>
    ${causes.map((cause) => html`<${Cause} fault=${cause} />`)}
  </div>`;
}
