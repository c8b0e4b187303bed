/** One run. An operator gets its timeline, and anyone else the events that they may see. */

import { useEffect, useState } from "preact/hooks";
import { ApprovalCards } from "../approvals/card.js";
import { isOpen } from "../chat/entries.js";
import { Entries, useProgress } from "../chat/turn.js";
import { link } from "../parts/address.js";
import { Copy } from "../parts/button.js";
import { html } from "../parts/html.js";
import { Facts, Page, StatusBadge } from "../parts/page.js";
import { Empty, whenLoaded } from "../parts/states.js";
import { Elapsed } from "../parts/time.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { cost, duration, moment, secondsOf, tokens } from "../text/figures.js";
import { Files } from "../text/files.js";
import { RunControls } from "./controls.js";
import { Exchange, Steps } from "./insight.js";
import { Standing } from "./standing.js";

/** @typedef {import("../server/shapes.js").RunState} RunState */

/** @param {import("../shell/views.js").ViewProps} props */
export function Run({ path: [id = ""], query, login }) {
  const [changes, setChanges] = useState(0);
  const timeline = useLive(
    async (signal) => (login.operator ? api.timeline(id, signal) : null),
    [changes],
    (found) => (found?.runs.at(-1)?.ended_at ? 4000 : 1000),
  );
  const timed = timeline.data?.runs.at(-1);
  // An ended run's state holds its whole answer, so only its timeline is watched for a resume.
  const live = useLive(
    (signal) => api.run(id, signal),
    [changes],
    (run) => (run && !isOpen(run) ? 0 : 1000),
  );
  const run = live.data;
  useEffect(() => {
    if (run && timed && !isOpen(run) && run.ended_at !== timed.ended_at) live.reload();
  }, [timed?.ended_at, run?.ended_at]);
  const changed = () => setChanges((count) => count + 1);
  const canResume = run?.status === "failed" && (timed?.can_resume ?? !login.operator);

  return html`<${Page}
    title=${id}
    parent=${{ name: "Runs", href: link(["runs"]) }}
    beside=${run && html`<${Copy} text=${run.correlation_id} what="the run's id" /><${StatusBadge} status=${run.status} />`}
    actions=${run && html`<${RunControls} id=${id} isOpen=${isOpen(run)} canResume=${canResume} onChange=${changed} />`}
  >
    ${whenLoaded(live, "this run", (run) => {
      if (!run) {
        return html`<${Empty} icon="search" title="There is no such run">
          <p>Its agent may not have begun it yet. If so, it will appear here.</p>
        <//>`;
      }
      return html`
        <${Standing} run=${run} hint=${timed?.why_not_resumable} />
        <${ApprovalCards} pending=${run.approvals} onDecided=${changed} />
        <section class="card padded stack" aria-label="Summary">
          <${Summary} run=${run} turns=${timed?.turns} />
          ${login.operator && html`<${Exchange} id=${id} run=${run} timed=${timed} />`}
          <${Files} files=${run.files} />
        </section>
        ${
          login.operator
            ? html`<${Steps} id=${id} live=${timeline} query=${query} />`
            : html`<${Events} key=${changes} id=${id} />`
        }
      `;
    })}
  <//>`;
}

/** @param {{ run: RunState, turns?: number }} props */
function Summary({ run, turns }) {
  const { agent, conversation, started_at, ended_at, usage } = run;
  const facts = {
    Agent: html`<a href=${link(["runs"], { agent })}>${agent}</a>`,
    Started: moment(started_at),
    Duration: ended_at
      ? duration(secondsOf(started_at, ended_at))
      : html`<${Elapsed} since=${started_at} />`,
    "Model turns": turns,
    Tokens: tokens(usage),
    Cost: usage.cost_usd !== null && cost(usage.cost_usd),
    Conversation:
      conversation && html`<a href=${link(["runs"], { conversation })}>${conversation}</a>`,
  };
  return html`<${Facts} of=${facts} across />`;
}

/** @param {{ id: string }} props */
function Events({ id }) {
  const progress = useProgress(id);
  if (progress.entries.length === 0) return null;
  return html`<section class="card padded stack"><h2>What it did</h2><${Entries} progress=${progress} /></section>`;
}
