/** Draws what was said and done, and how a turn stands. */

import { useLayoutEffect, useState } from "preact/hooks";
import { ApprovalCard, keyOf } from "../approvals/card.js";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { Labelled } from "../parts/page.js";
import { Failure } from "../server/request.js";
import { follow } from "../server/stream.js";
import { Value } from "../text/code.js";
import { Files } from "../text/files.js";
import { briefly } from "../text/json.js";
import { Said } from "../text/markdown.js";
import { advanced, BEGUN, isOpen } from "./entries.js";

/** @typedef {import("./entries.js").Progress} Progress */

/**
 * Follow a run to its end.
 * @param {string} id
 * @param {(signal: AbortSignal) => Promise<unknown>} [start] Sends it first.
 * @returns {Progress & { refusal?: string }}
 */
export function useProgress(id, start) {
  const [progress, setProgress] = useState(/** @type {Progress & { refusal?: string }} */ (BEGUN));
  useLayoutEffect(() => {
    const stop = new AbortController();
    Promise.resolve(start?.(stop.signal))
      .then(() =>
        follow(id, (events) => setProgress((so) => events.reduce(advanced, so)), stop.signal),
      )
      .catch((error) =>
        setProgress((so) => ({ ...so, status: "failed", refusal: Failure.of(error).message })),
      );
    return () => stop.abort();
  }, [id]);
  return progress;
}

/** @param {{ progress: Progress }} props */
export function Entries({ progress }) {
  return progress.entries.map((entry) => {
    switch (entry.kind) {
      case "prompt":
        return html`<div class="prompt">
          <${Files} files=${entry.files} />${entry.text && html`<p class="words">${entry.text}</p>`}
        </div>`;
      case "text":
        return html`<div class="answer"><${Said} text=${entry.text} /></div>`;
      case "call":
        return html`<${ToolCall} call=${entry} isOpen=${isOpen(progress)} />`;
      case "approval": {
        const isPending = progress.pending.some((one) => keyOf(one) === keyOf(entry.approval));
        return html`<${ApprovalCard} approval=${entry.approval} isPending=${isPending} />`;
      }
      default:
        return html`<p class="note"><${Icon} name=${entry.icon} /><span class="words">${entry.text}</span></p>`;
    }
  });
}

/** @param {{ call: import("./entries.js").Call, isOpen: boolean }} props */
function ToolCall({ call: { name, args, within, outcome, result }, isOpen }) {
  const [isUnfolded, setUnfolded] = useState(false);
  const ended = outcome === "success" ? "completed" : outcome === "failed" ? "failed" : "cancelled";
  const state = !outcome && isOpen ? "running" : ended;
  const summary = html`
    <span class="call-state ${state}"><${Icon} name=${state} /></span>
    <span class="clipped">
      ${within && html`<span class="muted">${within} › </span>`}<strong><bdi>${name}</bdi></strong>
      ${args !== null && html` <code class="muted">${briefly(args)}</code>`}
    </span>
    <span class="muted small">${outcome === "success" ? "done" : outcome}</span>
  `;
  if (args === null && !result) return html`<div class="call"><p>${summary}</p></div>`;
  return html`<details class="call" onToggle=${(event) => setUnfolded(event.currentTarget.hasAttribute("open"))}>
    <summary>${summary}<${Icon} name="right" /></summary>
    ${
      isUnfolded &&
      html`<div class="stack">
        ${args !== null && html`<${Labelled} title="Input"><${Value} value=${args} /><//>`}
        ${result && html`<${Labelled} title="Output"><${Value} value=${result} /><//>`}
      </div>`
    }
  </details>`;
}
