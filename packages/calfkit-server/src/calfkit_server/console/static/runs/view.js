/** The list of runs, with its filters and plots. */

import { useState } from "preact/hooks";
import { link } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { Page } from "../parts/page.js";
import { Pager } from "../parts/pager.js";
import { Empty, whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { counted } from "../text/figures.js";
import { Filters, isFiltered } from "./filters.js";
import { filtersOf } from "./periods.js";
import { ResumeAll } from "./resume-all.js";
import { RunTable } from "./table.js";
import { Trends } from "./trends.js";

const PAGE = 50;

/** @param {import("../shell/views.js").ViewProps} props */
export function Runs({ query, login }) {
  const [isLive, setLive] = useState(true);
  const [isResuming, setResuming] = useState(false);
  const page = useLive(
    (signal) => api.runs({ ...filtersOf(query), cursor: query.cursor, limit: PAGE }, signal),
    [query, isLive],
    isLive ? 2000 : 0,
  );

  function endResuming() {
    setResuming(false);
    page.reload();
  }

  const mayHaveFailed = login.operator && (!query.status || query.status === "failed");
  const actions = html`
    <label class="switch">
      <input type="checkbox" role="switch" checked=${isLive} onChange=${() => setLive(!isLive)} />Live
    </label>
    ${mayHaveFailed && html`<${Button} icon="resume" onClick=${() => setResuming(true)}>Resume failed…<//>`}
  `;
  const about = login.operator ? "Every run, whoever started it." : "The runs that you started.";
  return html`<${Page} title="Runs" about=${about} actions=${actions}>
    <${Filters} query=${query} />
    ${login.operator && page.data && html`<${Trends} query=${query} isLive=${isLive} />`}
    ${whenLoaded(page, "the runs", ({ runs, next }) => {
      if (runs.length === 0 && !query.cursor && !next) return nothing(isFiltered(query));
      return html`
        <${RunTable} runs=${runs} isStale=${page.isStale} />
        <${Pager} cursor=${query.cursor} next=${page.isStale ? null : next}>
          ${counted(runs.length, "run")} on this page, newest first
        <//>
      `;
    })}
    ${isResuming && html`<${ResumeAll} query=${query} onClose=${endResuming} />`}
  <//>`;
}

/** @param {boolean} hasFilters */
function nothing(hasFilters) {
  if (hasFilters) {
    return html`<${Empty} icon="search" title="No run matches">
      <p>An id matches by its beginning, and a conversation by its whole name.</p>
    <//>`;
  }
  return html`<${Empty} icon="runs" title="No runs yet">
    <p>A run appears here as soon as its agent begins it.</p>
    <a class="button" href=${link(["chat"])}>Chat with an agent</a>
  <//>`;
}
