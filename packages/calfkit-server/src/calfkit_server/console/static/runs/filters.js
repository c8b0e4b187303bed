import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { go, link, refine } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import * as api from "../server/api.js";
import { serverNow } from "../server/clock.js";
import { useLive } from "../server/live.js";
import { PERIODS } from "./periods.js";

/** @typedef {Record<string, string | undefined>} Query */

const STATUSES = ["Running", "Waiting", "Completed", "Failed", "Cancelled"];
const TYPING_MS = 250;

/** @param {import("../parts/address.js").Query} changes */
function filter(changes) {
  refine({ ...changes, cursor: null });
}

/** @param {Query} query */
export function isFiltered({ cursor, ...filters }) {
  return Object.values(filters).some(Boolean);
}

function ClearFilters() {
  return html`<${Button} tone="quiet" icon="close" onClick=${() => go(link(["runs"]))}>Clear filters<//>`;
}

/** @param {{ query: Query }} props */
export function Filters({ query }) {
  const live = useLive(api.agents, [], 10_000).data?.map(({ name }) => name) ?? [];
  const agents = [...new Set([...live, query.agent || []].flat())].sort();
  const isBetween = !query.last && Boolean(query.since || query.until);

  /** @param {string} choice */
  function choosePeriod(choice) {
    const since = choice === "between" ? new Date(serverNow() - 3_600_000).toISOString() : null;
    filter({ last: since ? null : choice, since, until: null });
  }

  return html`<div class="filters" role="search" aria-label="Filters">
    <${Search} id="first-field" name="id" label="Run id" value=${query.id} />
    <${Search} name="conversation" label="Conversation" value=${query.conversation} />
    <${Choice}
      label="Agent"
      value=${query.agent}
      options=${[["", "All agents"], ...agents.map((name) => [name, name])]}
      onChoose=${(/** @type {string} */ agent) => filter({ agent })}
    />
    <${Choice}
      label="Status"
      value=${query.status}
      options=${[["", "Any status"], ...STATUSES.map((name) => [name.toLowerCase(), name])]}
      onChoose=${(/** @type {string} */ status) => filter({ status })}
    />
    <${Choice}
      label="Time"
      value=${isBetween ? "between" : query.last}
      options=${[["", "Any time"], ...PERIODS.map((p) => [p.key, p.name]), ["between", "Between…"]]}
      onChoose=${choosePeriod}
    />
    ${
      isBetween &&
      html`<${Moment} name="since" label="From" value=${query.since} />
        <${Moment} name="until" label="To" value=${query.until} />`
    }
    ${isFiltered(query) && html`<${ClearFilters} />`}
  </div>`;
}

/**
 * @param {{ label: string, value?: string, options: string[][], onChoose: (value: string) => void }} props
 */
function Choice({ label, value = "", options, onChoose }) {
  return html`<select
    aria-label=${label}
    value=${value}
    onChange=${(event) => onChoose(event.currentTarget.value)}
  >
    ${options.map(([key, name]) => html`<option key=${key} value=${key}>${name}</option>`)}
  </select>`;
}

/** @param {{ id?: string, name: string, label: string, value?: string }} props */
function Search({ id, name, label, value = "" }) {
  const [typed, setTyped] = useState(value);
  const sent = useRef(value);
  useLayoutEffect(() => {
    if (value !== sent.current) setTyped(value);
    sent.current = value;
  }, [value]);
  useLayoutEffect(() => {
    if (typed.trim() === sent.current) return;
    const timer = setTimeout(() => {
      sent.current = typed.trim();
      filter({ [name]: sent.current });
    }, TYPING_MS);
    return () => clearTimeout(timer);
  }, [typed]);
  return html`<span class="search">
    <${Icon} name="search" />
    <input
      id=${id}
      type="search"
      aria-label=${label}
      placeholder=${label}
      spellcheck=${false}
      value=${typed}
      onInput=${(event) => setTyped(event.currentTarget.value)}
    />
  </span>`;
}

/** @param {{ name: string, label: string, value?: string }} props */
function Moment({ name, label, value = "" }) {
  const at = new Date(value);
  const local = new Date(at.getTime() - at.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 19);
  return html`<label class="row muted">
    ${label}
    <input
      type="datetime-local"
      step="1"
      defaultValue=${local ?? ""}
      onChange=${(event) => filter({ [name]: new Date(event.currentTarget.value).toJSON() })}
    />
  </label>`;
}
