/** One step: its figures, and its input and output, which are fetched when it is selected. */

import { refine } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { Facts, Labelled } from "../parts/page.js";
import { Panel } from "../parts/panel.js";
import { whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { Value } from "../text/code.js";
import { FaultReport } from "../text/fault.js";
import { cost, duration, tokens } from "../text/figures.js";
import { KINDS, remarkOn } from "./steps.js";

/** @param {{ run: string, step: import("./steps.js").Step }} props */
export function StepDetails({ run, step }) {
  const { span, start, end, isOpen } = step;
  const facts = {
    Outcome: remarkOn(step) || (isOpen ? "under way" : span.outcome),
    Began: `${duration(start)} into the run`,
    Took: span.seconds === 0 ? null : `${duration(end - start)}${isOpen ? " so far" : ""}`,
    Tokens: tokens(span.usage),
    Cost: span.usage?.cost_usd == null ? null : cost(span.usage.cost_usd),
    Error: span.kind === "fault" && html`<code>${span.name}</code>`,
  };
  return html`<${Panel} title=${KINDS[span.kind].title(span)} onClose=${() => refine({ step: null })}>
    <${Facts} of=${facts} />
    ${span.text && span.kind !== "approval" && html`<${Labelled} title="Reason"><${Value} value=${span.text} /><//>`}
    ${span.has_content && html`<${Words} key=${span.id} run=${run} span=${span} />`}
    ${
      end > start &&
      html`<div class="row">
        <${Button} icon="search" onClick=${() => refine({ zoom: span.id })}>Zoom to this step<//>
      </div>`
    }
  <//>`;
}

/** @param {{ run: string, span: import("../server/shapes.js").Span }} props */
function Words({ run, span }) {
  const live = useLive(
    (signal) => api.stepContent(run, span.id, signal),
    [span.outcome, span.seconds],
  );
  return whenLoaded(live, "this step's text", ({ input, output, fault, unread }) => {
    const isCall = span.kind === "call" || span.kind === "consult";
    const isMissing = isCall && (input === null || (span.outcome === "success" && output === null));
    return html`
      ${input !== null && html`<${Labelled} title="Input"><${Value} value=${input} /><//>`}
      ${output && html`<${Labelled} title="Output"><${Value} value=${output} /><//>`}
      ${fault && html`<${Labelled} title="Fault"><${FaultReport} fault=${fault} /><//>`}
      ${isMissing && html`<${Missing} unread=${unread} />`}
    `;
  });
}

/** @param {{ unread: string[] }} props */
export function Missing({ unread }) {
  return html`<p class="muted words">
    ${
      unread.length > 0
        ? `Some text is not shown, since these topics are gone or may not be read: ${unread.join(", ")}.`
        : "Some text is no longer on the broker."
    }
  </p>`;
}
