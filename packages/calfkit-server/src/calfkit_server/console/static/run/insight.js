/** What only an operator sees of a run: its prompt, and its timeline. */

import { useMemo } from "preact/hooks";
import { refine } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { Labelled } from "../parts/page.js";
import { whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { counted } from "../text/figures.js";
import { Said } from "../text/markdown.js";
import { Missing, StepDetails } from "./details.js";
import { stepsOf } from "./steps.js";
import { Timeline } from "./timeline.js";

/** @import * as S from "../server/shapes.js" */

/** @param {{ id: string, run: S.RunState, timed?: S.TimedRun }} props */
export function Exchange({ id, run, timed }) {
  const content = useLive(
    async (signal) => timed && api.runContent(id, signal),
    [Boolean(timed)],
  ).data;
  if (timed?.erased)
    return html`<p class="muted">Its conversation has been erased, and its text with it.</p>`;
  const prompt = content?.runs[0]?.prompt;
  return html`<div class="exchange">
    <${Labelled} title="Prompt">
      ${prompt === null ? html`<${Missing} unread=${content?.unread} />` : html`<p class="said words" tabindex="0">${prompt ?? "…"}</p>`}
    <//>
    ${run.text && html`<${Labelled} title="Answer"><div class="said" tabindex="0"><${Said} text=${run.text} /></div><//>`}
  </div>`;
}

/**
 * @param {{
 *   id: string, live: import("../server/live.js").Live<S.Timeline | null>,
 *   query: Record<string, string | undefined>
 * }} props
 */
export function Steps({ id, live, query }) {
  const steps = useMemo(() => (live.data ? stepsOf(live.data) : []), [live.data]);
  const selected = steps.find(({ span }) => span.id === query.step);
  const zoomed = steps.find(({ span }) => span.id === query.zoom);
  const axis = zoomed ?? { start: 0, end: steps.reduce((end, step) => Math.max(end, step.end), 0) };
  return whenLoaded(live, "the timeline", (timeline) => {
    if (!timeline) return html`<p class="muted">No worker has begun this run yet.</p>`;
    return html`<div class="beside">
      <section class="card timeline-card">
        <header class="row">
          <h2>Timeline</h2>
          <span class="muted small">${counted(steps.length, "step")}</span>
          ${zoomed && html`<${Button} tone="quiet" icon="search" onClick=${() => refine({ zoom: null })}>Show the whole run<//>`}
        </header>
        <${Timeline} steps=${steps} selected=${selected} axis=${axis} />
      </section>
      ${selected && html`<${StepDetails} run=${id} step=${selected} />`}
    </div>`;
  });
}
