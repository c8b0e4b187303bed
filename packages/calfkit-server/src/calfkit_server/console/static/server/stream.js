/** Follows a run's events. `EventSource` cannot send a bearer token, so they are read with `fetch`. */

import { parseJson } from "../text/json.js";
import { RETRY_MS } from "./live.js";
import { reportOutage } from "./outages.js";
import { Failure, request } from "./request.js";
import { pause, untilVisible } from "./waiting.js";

/** @typedef {import("./shapes.js").RunEvent} RunEvent */

// The server sends something every 15 seconds.
const SILENCE_MS = 40_000;
const TOO_MANY_STREAMS = 429;

/**
 * Tell of each event once, through any outage, and return after the last.
 * @param {string} run
 * @param {(events: RunEvent[]) => void} onEvents
 * @param {AbortSignal} signal
 */
export async function follow(run, onEvents, signal) {
  const place = { lastId: "" };
  try {
    while (!signal.aborted) {
      try {
        if (await readOn(run, place, onEvents, signal)) return;
      } catch (error) {
        const failure = Failure.of(error);
        if (!failure.outage && failure.status !== TOO_MANY_STREAMS) throw failure;
        reportOutage(place, document.hidden || signal.aborted ? undefined : failure.outage);
      }
      await pause(RETRY_MS, signal);
      await untilVisible(signal);
    }
  } finally {
    reportOutage(place);
  }
}

/**
 * Read one connection, and say whether it gave the run's end.
 * @param {string} run
 * @param {{ lastId: string }} place
 * @param {(events: RunEvent[]) => void} onEvents
 * @param {AbortSignal} stop
 */
async function readOn(run, place, onEvents, stop) {
  const hangUp = new AbortController();
  const signal = AbortSignal.any([stop, hangUp.signal]);
  document.addEventListener("visibilitychange", () => document.hidden && hangUp.abort(), {
    signal,
  });
  let watchdog = setTimeout(() => hangUp.abort(), SILENCE_MS);
  try {
    const headers = new Headers(place.lastId ? { "last-event-id": place.lastId } : {});
    const { body } = await request(["runs", run, "events"], { headers, signal });
    reportOutage(place);
    const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const chunk = await reader?.read();
      if (!chunk || chunk.done) return false;
      clearTimeout(watchdog);
      watchdog = setTimeout(() => hangUp.abort(), SILENCE_MS);
      const frames = (rest + chunk.value).split("\n\n");
      rest = frames.pop() ?? "";
      if (deliver(frames, place, onEvents)) return true;
    }
  } finally {
    clearTimeout(watchdog);
    hangUp.abort();
  }
}

/**
 * @param {string[]} frames
 * @param {{ lastId: string }} place
 * @param {(events: RunEvent[]) => void} onEvents
 */
function deliver(frames, place, onEvents) {
  const said = frames.flatMap((frame) => {
    const lines = frame.split("\n");
    /** @param {string} start */
    const field = (start) => lines.find((line) => line.startsWith(start))?.slice(start.length);
    const data = field("data: ");
    place.lastId = field("id: ") ?? place.lastId;
    return data ? [parseJson(data)] : [];
  });
  const events = said.filter(({ type }) => type);
  if (events.length > 0) onEvents(events);
  const refusal = said.find(({ type }) => !type);
  if (refusal) throw Failure.told(refusal.error);
  return events.some(({ type }) => type === "completed" || type === "failed");
}
