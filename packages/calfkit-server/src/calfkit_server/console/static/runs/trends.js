/** Counts, failures, latency, tokens and cost over time, for the runs that the filters keep. */

import { useRef, useState } from "preact/hooks";
import { refine } from "../parts/address.js";
import { classes, html } from "../parts/html.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { compact, cost, duration, minute, moment } from "../text/figures.js";
import { BUCKETS, filtersOf, MONTH, PERIODS, periodFrom, windowOf } from "./periods.js";
import { Plot } from "./plot.js";

/**
 * @typedef {import("../server/shapes.js").Figures} Figures
 * @typedef {import("../server/shapes.js").Stats} Stats
 * @typedef {object} Trend
 * @property {string} title
 * @property {(figures: Figures) => string} figure
 * @property {(figures: Figures) => string} note
 * @property {"bars" | "lines"} as
 * @property {Partial<Record<keyof Figures, string>>} tones What is plotted, and in which colour.
 */

const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 });

/** @type {Trend[]} */
const TRENDS = [
  {
    title: "Runs",
    figure: (f) => compact(f.runs),
    note: (f) => `${compact(f.open)} under way`,
    as: "bars",
    tones: { completed: "accent", cancelled: "cancelled", open: "waiting", failed: "failed" },
  },
  {
    title: "Failures",
    figure: (f) => compact(f.failed),
    note: (f) => (f.runs ? `${PERCENT.format(f.failed / f.runs)} of runs` : ""),
    as: "bars",
    tones: { failed: "failed" },
  },
  {
    title: "Median latency",
    figure: (f) => duration(f.median_seconds),
    note: (f) => (f.p95_seconds === null ? "" : `p95 ${duration(f.p95_seconds)}`),
    as: "lines",
    tones: { p95_seconds: "pale", median_seconds: "accent" },
  },
  {
    title: "Tokens",
    figure: (f) => compact(f.total_tokens),
    note: (f) => `${compact(f.output_tokens)} out`,
    as: "bars",
    tones: { input_tokens: "accent", output_tokens: "pale" },
  },
  {
    title: "Cost",
    figure: (f) => cost(f.cost_usd),
    note: ({ cost_usd, runs, unpriced_runs }) => {
      if (unpriced_runs) return `${compact(unpriced_runs)} unpriced`;
      return cost_usd ? `${cost(cost_usd / runs)} a run` : "";
    },
    as: "bars",
    tones: { cost_usd: "accent" },
  },
];

/**
 * With no time chosen, close in on the period that has runs.
 * @param {Record<string, string | undefined>} query
 * @param {{ current: import("./periods.js").Period }} fitted
 * @param {AbortSignal} signal
 * @returns {Promise<Stats & { caption: string }>}
 */
async function load(query, fitted, signal) {
  const chosen = PERIODS.find(({ key }) => key === query.last);
  const filters = { ...filtersOf(query), buckets: BUCKETS };
  if (!chosen && (query.since || query.until)) {
    const stats = await api.stats(filters, signal);
    return { ...stats, caption: `${minute(stats.since)} to ${minute(stats.until)}` };
  }
  const period = chosen ?? fitted.current;
  const stats = await api.stats({ ...filters, ...windowOf(period) }, signal);
  const first = stats.buckets.find(({ runs }) => runs > 0);
  if (!chosen && first) fitted.current = periodFrom(first.start);
  if (!chosen && fitted.current.seconds < period.seconds) return load(query, fitted, signal);
  return { ...stats, caption: period.name };
}

/** @param {{ query: Record<string, string | undefined>, isLive: boolean }} props */
export function Trends({ query: { cursor, ...query }, isLive }) {
  const key = JSON.stringify(query);
  const fitted = useRef({ key, current: MONTH });
  if (fitted.current.key !== key) fitted.current = { key, current: MONTH };
  const live = useLive(
    (signal) => load(query, fitted.current, signal),
    [key, isLive],
    isLive ? 5000 : 0,
  );
  const [pointed, setPointed] = useState(/** @type {number | undefined} */ (undefined));
  const stats = live.data;
  const bucket = pointed === undefined ? undefined : stats?.buckets[pointed];
  const figures = bucket ?? stats?.total;

  function narrow() {
    if (!stats || !bucket?.runs) return;
    const until = new Date(Date.parse(bucket.start) + stats.bucket_seconds * 1000).toISOString();
    refine({ last: null, cursor: null, since: bucket.start, until });
  }

  const caption = bucket
    ? `${duration(stats?.bucket_seconds)} from ${moment(bucket.start)}`
    : (stats?.caption ?? live.error?.message ?? "Loading…");
  return html`<section class=${classes("trends", live.isStale && "stale")} aria-label="Over time">
    <p class="muted small">${caption}</p>
    <div class="card" tabindex="0" onClick=${narrow}>
      ${TRENDS.map(({ title, figure, note, as, tones }) => {
        const series = Object.entries(tones).map(([name, tone]) => ({
          tone,
          values: stats?.buckets.map((found) => found[/** @type {keyof Figures} */ (name)]) ?? [],
        }));
        return html`<div class="trend" role="group" aria-label=${title}>
          <p class="muted small">${title}</p>
          <p class="figure">
            <strong>${figures ? figure(figures) : "–"}</strong>
            <span class="muted small">${figures && note(figures)}</span>
          </p>
          <${Plot} series=${series} as=${as} label="${title} over time" pointed=${pointed} onPoint=${setPointed} />
        </div>`;
      })}
    </div>
  </section>`;
}
