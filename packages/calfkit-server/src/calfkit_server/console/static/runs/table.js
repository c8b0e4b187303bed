import { link } from "../parts/address.js";
import { classes, html } from "../parts/html.js";
import { StatusBadge } from "../parts/page.js";
import { Ago, Elapsed } from "../parts/time.js";
import { compact, cost, duration, secondsOf } from "../text/figures.js";

/** @typedef {import("../server/shapes.js").RunRow} RunRow */

/** @param {{ runs: RunRow[], isStale: boolean }} props */
export function RunTable({ runs, isStale }) {
  return html`<div class=${classes("card", isStale && "stale")}>
    <table class="list runs" aria-label="Runs" aria-busy=${isStale}>
      <thead>
        <tr>
          <th class="w-m">Status</th>
          <th class="w-l">Run</th>
          <th class="w-m">Agent</th>
          <th>Note</th>
          <th class="w-s number">Started</th>
          <th class="w-s number optional">Duration</th>
          <th class="w-xs number wide">Tokens</th>
          <th class="w-s number wide">Cost</th>
        </tr>
      </thead>
      <tbody>
        ${runs.map((run) => html`<${Row} key="${run.agent} ${run.started_at} ${run.id}" run=${run} />`)}
      </tbody>
    </table>
  </div>`;
}

/** @param {{ run: RunRow }} props */
function Row({ run }) {
  const { id, started_at, ended_at, usage } = run;
  return html`<tr>
    <td><${StatusBadge} status=${run.status} /></td>
    <td><a class="row-link mono" href=${link(["runs", id])} title=${id}>${shortened(id)}</a></td>
    <td>${run.agent}</td>
    <td class="muted">${noteOn(run)}</td>
    <td class="number muted"><${Ago} at=${started_at} /></td>
    <td class="number optional">${ended_at ? duration(secondsOf(started_at, ended_at)) : html`<${Elapsed} since=${started_at} />`}</td>
    <td class="number wide">${compact(usage.total_tokens)}</td>
    <td class="number wide">${cost(usage.cost_usd)}</td>
  </tr>`;
}

/**
 * Ids that begin with their time differ at the end.
 * @param {string} id
 */
function shortened(id) {
  const characters = [...id];
  if (characters.length <= 22) return id;
  return `${characters.slice(0, 12).join("")}…${characters.slice(-8).join("")}`;
}

/** @param {RunRow} run */
function noteOn({ status, error, waiting_for, conversation }) {
  if (status === "failed" && error) return error.message || error.type;
  if (waiting_for.length > 0) return `Waits for ${waiting_for.join(", ")}`;
  return conversation && `Conversation ${conversation}`;
}
