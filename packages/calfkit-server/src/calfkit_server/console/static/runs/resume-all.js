/** Resumes the failed runs that the filters keep: those that were counted, and no others. */

import { useState } from "preact/hooks";
import { link } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { Dialog } from "../parts/dialog.js";
import { html } from "../parts/html.js";
import { useAttempt, whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { counted, whole } from "../text/figures.js";
import { filtersOf } from "./periods.js";

/**
 * @typedef {import("../server/shapes.js").Resumable} Resumable
 * @typedef {import("../server/shapes.js").Resumed} Resumed
 */

const BATCH = 100;
const SKIPS_SHOWN = 20;

/** @param {{ query: Record<string, string | undefined>, onClose: () => void }} props */
export function ResumeAll({ query, onClose }) {
  const found = useLive(
    (signal) => api.resumable({ ...filtersOf(query), status: null }, signal),
    [],
  );
  const [done, setDone] = useState(/** @type {Resumed} */ ({ resumed: [], skipped: [] }));
  const [sent, setSent] = useState(0);
  const [stop] = useState(() => new AbortController());
  const [problem, attempt] = useAttempt();
  const runs = found.data?.runs ?? [];

  async function resume() {
    for (let next = sent; next < runs.length && !stop.signal.aborted; next += BATCH) {
      const { resumed, skipped } = await api.resumeAll(runs.slice(next, next + BATCH));
      setDone((so) => ({
        resumed: [...so.resumed, ...resumed],
        skipped: [...so.skipped, ...skipped],
      }));
      setSent(Math.min(runs.length, next + BATCH));
    }
  }

  function close() {
    stop.abort();
    onClose();
  }

  const left = runs.length - sent;
  const actions = html`
    <${Button} onClick=${close}>${left === 0 ? "Close" : sent ? "Stop" : "Go back"}<//>
    ${
      left > 0 &&
      html`<${Button} tone="primary" icon="resume" onClick=${() => attempt(resume)}>
        Resume ${counted(left, "run")}
      <//>`
    }
  `;
  return html`<${Dialog} title="Resume failed runs" onClose=${close} actions=${actions}>
    ${sent ? html`<${Outcome} ...${done} of=${runs.length} />` : whenLoaded(found, "the count", question)}
    ${problem}
  <//>`;
}

/** @param {Resumable} found */
function question({ count, not_resumable, runs }) {
  return html`
    <p>
      <strong>${counted(count, "failed run")}</strong> under these filters can be resumed.
      ${count > runs.length && ` The oldest ${whole(runs.length)} will be now.`}
      ${not_resumable > 0 && ` Another ${whole(not_resumable)} cannot.`}
    </p>
    ${
      count > 0 &&
      html`<p class="muted">Each goes on from the step that failed. Calls that succeeded are not made again.</p>`
    }
  `;
}

/** @param {Resumed & { of: number }} props */
function Outcome({ resumed, skipped, of }) {
  return html`
    <p role="status">Resumed ${whole(resumed.length)} of ${counted(of, "run")}.</p>
    <progress aria-label="Progress" max=${of} value=${resumed.length + skipped.length} />
    ${skipped
      .slice(0, SKIPS_SHOWN)
      .map(
        ({ id, reason }) =>
          html`<p class="words small"><a class="mono" href=${link(["runs", id])}>${id}</a> ${reason}</p>`,
      )}
    ${skipped.length > SKIPS_SHOWN && html`<p class="muted">${whole(skipped.length)} were skipped in all.</p>`}
  `;
}
