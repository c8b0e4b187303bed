/** A call that waits for a person, and then who decided it. */

import { useRef, useState } from "preact/hooks";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { Callout, Labelled } from "../parts/page.js";
import { Ago, Elapsed } from "../parts/time.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { Failure } from "../server/request.js";
import { Value } from "../text/code.js";
import { Decision } from "./decision.js";

/**
 * @typedef {import("../server/shapes.js").Approval} Approval
 * @typedef {import("../server/shapes.js").Settled} Settled
 * @typedef {{ settled?: Settled, wasLate?: boolean }} Outcome
 */

/**
 * A resumed run may ask again under the same id.
 * @param {Approval} approval
 */
export function keyOf({ id, requested_at }) {
  return `${id} ${requested_at}`;
}

/** @param {{ approval: Approval, isPending: boolean, onDecided?: () => void }} props */
export function ApprovalCard({ approval, isPending, onDecided }) {
  const [own, setOwn] = useState(/** @type {Outcome | null} */ (null));
  const others = useLive(
    async (signal) => (isPending ? undefined : api.approval(approval.id, signal)),
    [isPending],
  );
  const outcome = own ?? others.data;
  const status = useRef(/** @type {HTMLElement | null} */ (null));
  const { tool, agent, args, detail, requested_at, expires_at } = approval;

  /** @param {import("../server/shapes.js").Verdict} verdict */
  async function decide(verdict) {
    try {
      setOwn({ settled: await api.decide(approval.id, verdict) });
    } catch (error) {
      if (![404, 409].includes(Failure.of(error).status ?? 0)) throw error;
      setOwn({ settled: (await api.approval(approval.id)).settled, wasLate: true });
    }
    status.current?.focus();
    onDecided?.();
  }

  return html`<div class="card padded stack approval" role="group" aria-label="Approval of ${tool}">
    <header>
      <span class="emblem waiting"><${Icon} name="approval" /></span>
      <p class="words"><bdi>${agent}</bdi> asks to call <strong><bdi>${tool}</bdi></strong></p>
      ${
        !outcome &&
        html`<p class="muted small">
          ${requested_at && html`Waiting for <${Elapsed} since=${requested_at} />`}
          ${expires_at && html` · expires <${Ago} at=${expires_at} />`}
        </p>`
      }
    </header>
    ${args !== null && html`<${Value} value=${args} />`}
    ${Object.keys(detail).length > 0 && html`<${Labelled} title="More about the call"><${Value} value=${detail} /><//>`}
    ${!outcome && html`<${Decision} approval=${approval} onDecide=${decide} />`}
    <div role="status" tabindex="-1" ref=${status}>${outcome && html`<${Settlement} ...${outcome} />`}</div>
  </div>`;
}

/** @param {Outcome} props */
export function Settlement({ settled, wasLate }) {
  if (!settled) {
    return html`<${Callout} tone="cancelled" icon="cancelled" title="This call no longer waits">
      <p>It has expired, its run was cancelled, or it was decided earlier. The run's timeline says which.</p>
    <//>`;
  }
  const { decision, by, reason, is_edited } = settled;
  const [verb, tone] = decision === "allow" ? ["Allowed", "completed"] : ["Denied", "failed"];
  const title = `${verb}${by ? ` by ${by}` : ""}${is_edited ? ", with edited arguments" : ""}`;
  return html`<${Callout} tone=${tone} icon=${tone} title=${title}>
    ${reason && html`<p class="words">${reason}</p>`}
    ${wasLate && html`<p>That decision came first, so yours had no effect.</p>`}
  <//>`;
}

/**
 * Those that were shown stay once they are settled, so that nobody is left wondering who decided.
 * @param {{ pending: Approval[], onDecided: () => void }} props
 */
export function ApprovalCards({ pending, onDecided }) {
  const seen = useRef(/** @type {Map<string, Approval>} */ (new Map())).current;
  for (const approval of pending) seen.set(keyOf(approval), approval);
  return [...seen].map(
    ([key, approval]) =>
      html`<${ApprovalCard} key=${key} approval=${approval} isPending=${pending.includes(approval)} onDecided=${onDecided} />`,
  );
}
