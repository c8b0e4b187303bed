/** The stretches of time that runs are filtered and plotted by. */

import { serverNow } from "../server/clock.js";

/** @typedef {{ key: string, name: string, seconds: number }} Period */

export const BUCKETS = 30;

/** @type {Period} */
export const DAY = { key: "24h", name: "Last 24 hours", seconds: 86_400 };
/** @type {Period} */
export const MONTH = { key: "30d", name: "Last 30 days", seconds: 30 * 86_400 };
export const PERIODS = [
  { key: "5m", name: "Last 5 minutes", seconds: 300 },
  { key: "15m", name: "Last 15 minutes", seconds: 900 },
  { key: "1h", name: "Last hour", seconds: 3600 },
  { key: "6h", name: "Last 6 hours", seconds: 6 * 3600 },
  DAY,
  { key: "7d", name: "Last 7 days", seconds: 7 * 86_400 },
  MONTH,
];

/** @param {number} ms */
function iso(ms) {
  return new Date(ms).toISOString();
}

/**
 * The server's filters for an address, whose `last` is a period that ends now.
 * @param {Record<string, string | undefined>} query
 */
export function filtersOf({ agent, status, conversation, id, last, since, until }) {
  const period = PERIODS.find(({ key }) => key === last);
  const times = period ? { since: iso(serverNow() - period.seconds * 1000) } : { since, until };
  return { agent, status, conversation, id, ...times };
}

/**
 * A period whose buckets start at round times, so that the bars stand still as it moves on.
 * @param {Period} period
 */
export function windowOf({ seconds }) {
  const bucket = (seconds * 1000) / BUCKETS;
  const until = Math.ceil(serverNow() / bucket) * bucket;
  return { since: iso(until - bucket * BUCKETS), until: iso(until) };
}

/**
 * The shortest period that reaches back to a time, with a bucket or two to spare.
 * @param {string} at
 */
export function periodFrom(at) {
  const age = (serverNow() - Date.parse(at)) / 1000;
  return PERIODS.find(({ seconds }) => age < seconds * 0.9) ?? MONTH;
}
