/** Records that no node could handle. */

import { link } from "../parts/address.js";
import { html } from "../parts/html.js";
import { Page } from "../parts/page.js";
import { Pager } from "../parts/pager.js";
import { Empty, whenLoaded } from "../parts/states.js";
import { Ago } from "../parts/time.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { counted } from "../text/figures.js";

/** @param {import("../shell/views.js").ViewProps} props */
export function DeadLetters({ query: { cursor } }) {
  const live = useLive((signal) => api.deadLetters({ cursor }, signal), [cursor], 5000);
  return html`<${Page} title="Dead letters" about="Records that no node could handle, kept whole with the reason.">
    ${whenLoaded(live, "the dead letters", ({ letters, total, next }) => {
      if (total === 0) {
        return html`<${Empty} icon="letter" title="No dead letters">
          <p>A record that cannot be read, delivered or survived would be kept here.</p>
        <//>`;
      }
      return html`
        <div class="card">
          <table class="list" aria-label="Dead letters">
            <thead>
              <tr>
                <th>Reason</th>
                <th class="w-m">Node</th>
                <th class="w-l wide">Error</th>
                <th class="w-l wide">Key</th>
                <th class="w-s number optional">When</th>
              </tr>
            </thead>
            <tbody>${letters.map((letter) => html`<${Row} key=${letter.id} letter=${letter} />`)}</tbody>
          </table>
        </div>
        <${Pager} cursor=${cursor} next=${live.isStale ? null : next}>
          ${counted(total, "dead letter")}, newest first
        <//>
      `;
    })}
  <//>`;
}

/** @param {{ letter: import("../server/shapes.js").LetterRow }} props */
function Row({ letter: { id, error, node, key, time } }) {
  return html`<tr>
    <td><a class="row-link" href=${link(["deadletters", id])}>${error.message || error.type}</a></td>
    <td>${node}</td>
    <td class="mono muted wide">${error.type}</td>
    <td class="mono muted wide">${key}</td>
    <td class="number muted optional"><${Ago} at=${time} /></td>
  </tr>`;
}
