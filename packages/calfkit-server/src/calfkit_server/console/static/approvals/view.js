/** The inbox of calls that wait for a person. */

import { useLayoutEffect, useRef } from "preact/hooks";
import { Entries, useProgress } from "../chat/turn.js";
import { go, link } from "../parts/address.js";
import { classes, html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { Facts, Labelled, Page } from "../parts/page.js";
import { Empty, whenLoaded } from "../parts/states.js";
import { Elapsed } from "../parts/time.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { Value } from "../text/code.js";
import { counted, moment, whole } from "../text/figures.js";
import { briefly } from "../text/json.js";
import { ApprovalCard, keyOf, Settlement } from "./card.js";

/** @typedef {import("../server/shapes.js").Approval} Approval */

const STEPS_SHOWN = 12;
const ROOM_FOR_BOTH = matchMedia("(width >= 960px)");

/** @param {import("../shell/views.js").ViewProps} props */
export function Approvals({ path: [id], approvals: live }) {
  const { approvals = [], total = 0 } = live.data ?? {};
  const next = approvals.find((approval) => approval.id !== id);
  // The address holds the choice, so that the buttons never come to mean another call by themselves.
  useLayoutEffect(() => {
    if (!id && next && ROOM_FOR_BOTH.matches) go(link(["approvals", next.id]), { replace: true });
  });

  const about = total
    ? `${counted(total, "call")} waiting for a decision, oldest first.`
    : "Calls that an agent makes only if a person allows them.";
  return html`<${Page} title="Approvals" about=${about}>
    ${whenLoaded(live, "the approvals", () => {
      if (!id && total === 0) {
        return html`<${Empty} icon="approval" title="Nothing waits for a decision">
          <p>When an agent asks before it calls a tool, the call appears here.</p>
        <//>`;
      }
      return html`<div class=${classes("inbox", id && "has-choice")}>
        <nav class="card" aria-label="Waiting calls">
          ${approvals.map((one) => html`<${Entry} key=${one.id} approval=${one} isChosen=${one.id === id} />`)}
          ${total > approvals.length && html`<p class="muted">${whole(total - approvals.length)} more wait.</p>`}
          ${total === 0 && html`<p class="muted">Nothing else waits.</p>`}
        </nav>
        ${id && html`<${Chosen} key=${id} id=${id} next=${next} onDecided=${live.reload} />`}
      </div>`;
    })}
  <//>`;
}

/** @param {{ approval: Approval, isChosen: boolean }} props */
function Entry({ approval: { id, tool, agent, args, requested_at }, isChosen }) {
  return html`<a href=${link(["approvals", id])} aria-current=${isChosen || undefined}>
    <span class="clipped"><strong><bdi>${tool}</bdi></strong> <span class="muted">${agent}</span></span>
    <span class="muted small">${requested_at && html`<${Elapsed} since=${requested_at} />`}</span>
    <code class="clipped muted">${args !== null && briefly(args)}</code>
  </a>`;
}

/** @param {{ id: string, next?: Approval, onDecided: () => void }} props */
function Chosen({ id, next, onDecided }) {
  const live = useLive((signal) => api.approval(id, signal), [], 1500);
  const shown = useRef(/** @type {Approval | undefined} */ (undefined));
  shown.current = live.data?.pending ?? shown.current;
  const approval = shown.current;

  function decided() {
    live.reload();
    onDecided();
  }

  return html`<div class="stack">
    <a class="parent" href=${link(["approvals"])}><${Icon} name="left" />All approvals</a>
    ${whenLoaded(live, "this approval", ({ pending, settled }) => {
      const card = approval
        ? html`<${ApprovalCard} key=${keyOf(approval)} approval=${approval} isPending=${Boolean(pending)} onDecided=${decided} />`
        : html`<${Settlement} settled=${settled} />`;
      const onward = next && link(["approvals", next.id]);
      return html`
        ${card}
        ${!pending && onward && html`<div><a class="button" href=${onward}>Next call<${Icon} name="right" /></a></div>`}
        ${approval && html`<${Context} approval=${approval} />`}
      `;
    })}
  </div>`;
}

/** @param {{ approval: Approval }} props */
function Context({ approval: { run, agent, requested_at } }) {
  const content = useLive(
    (signal) => api.runContent(run, signal),
    [run],
    (found) => (found ? 0 : 2000),
  );
  const prompt = content.data?.runs.at(-1)?.prompt;
  const progress = useProgress(run);
  const earlier = progress.entries.filter(({ kind }) => kind !== "approval").slice(-STEPS_SHOWN);
  const facts = {
    Run: html`<a class="mono" href=${link(["runs", run])}>${run}</a>`,
    Agent: agent,
    Asked: requested_at && moment(requested_at),
  };
  return html`<section class="card padded stack">
    <h2>Context</h2>
    ${prompt && html`<${Labelled} title="The run's prompt"><${Value} value=${prompt} /><//>`}
    ${
      earlier.length > 0 &&
      html`<${Labelled} title="Its steps so far">
        <div class="stack"><${Entries} progress=${{ ...progress, entries: earlier }} /></div>
      <//>`
    }
    <${Facts} of=${facts} />
  </section>`;
}
