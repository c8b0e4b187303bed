/** One dead letter, to read and to replay. */

import { useState } from "preact/hooks";
import { link } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { Confirm } from "../parts/dialog.js";
import { html } from "../parts/html.js";
import { Callout, Facts, Page } from "../parts/page.js";
import { whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { Value } from "../text/code.js";
import { FaultReport } from "../text/fault.js";
import { moment, size } from "../text/figures.js";

/** @param {import("../shell/views.js").ViewProps} props */
export function DeadLetter({ path: [id = ""] }) {
  const live = useLive((signal) => api.deadLetter(id, signal), [id]);
  const [isAsking, setAsking] = useState(false);
  const [isReplayed, setReplayed] = useState(false);
  const letter = live.data;
  const actions =
    letter?.replayable &&
    html`<${Button} tone="primary" icon="retry" onClick=${() => setAsking(true)}>Replay…<//>`;

  return html`<${Page}
    title="Dead letter ${id}"
    parent=${{ name: "Dead letters", href: link(["deadletters"]) }}
    actions=${actions}
  >
    <div role="status">
      ${
        isReplayed &&
        html`<${Callout} tone="completed" icon="completed" title="Sent to ${letter?.node} again">
          <p>The letter stays in this list. <a href=${link(["runs"])}>See the runs</a></p>
        <//>`
      }
    </div>
    ${whenLoaded(live, "this dead letter", contents)}
    ${
      isAsking &&
      html`<${Confirm}
        title="Replay this record?"
        verb="Replay"
        onConfirm=${() => api.replay(id).then(() => setReplayed(true))}
        onClose=${() => setAsking(false)}
      >
        <p class="words">
          It goes to <strong>${letter?.node}</strong> again, and its calls keep their idempotency keys.
        </p>
      <//>`
    }
  <//>`;
}

/** @param {import("../server/shapes.js").Letter} letter */
function contents({ node, time, key, origin, fault, replayable, value, value_bytes, truncated }) {
  const facts = {
    Node: node,
    Time: moment(time),
    Key: key && html`<code>${key}</code>`,
    Origin: origin && `${origin.topic}, partition ${origin.partition}, offset ${origin.offset}`,
    Size: size(value_bytes),
  };
  return html`
    <div class="card padded"><${Facts} of=${facts} across /></div>
    <${Callout} tone="failed" icon="failed" title="Why it was set aside">
      <${FaultReport} fault=${fault} />
      ${!replayable && html`<p>It holds no call, so it cannot be replayed.</p>`}
    <//>
    <section class="card padded stack">
      <h2>Record</h2>
      <${Value} value=${value} />
      ${truncated && html`<p class="muted">This is its beginning. A replay sends all of it.</p>`}
    </section>
  `;
}
