/** Data that keeps itself current, and comes back by itself after an outage. */

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { reportOutage } from "./outages.js";
import { Failure } from "./request.js";
import { pause, untilVisible } from "./waiting.js";

/**
 * @template T
 * @typedef {{ data?: T, error?: Failure, isStale: boolean, reload: () => void }} Live
 */

export const RETRY_MS = 1500;

/**
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} load
 * @param {unknown[]} inputs When they change, it loads again. Till then the old data `isStale`.
 * @param {number | ((data: T | undefined) => number)} every Milliseconds between loads. 0: once.
 * @returns {Live<T>}
 */
export function useLive(load, inputs, every = 0) {
  const key = JSON.stringify(inputs);
  const [state, setState] = useState(
    /** @type {{ key?: string, data?: T, error?: Failure }} */ ({}),
  );
  const [round, setRound] = useState(0);
  const latest = useRef({ load, every });
  latest.current = { load, every };

  /** @param {AbortSignal} signal */
  async function keepLoading(signal) {
    while (!signal.aborted) {
      const began = performance.now();
      /** @type {{ data?: T, error?: Failure }} */
      const { data, error } = await latest.current.load(signal).then(
        (data) => ({ data }),
        (error) => ({ error: Failure.of(error) }),
      );
      if (signal.aborted) return;
      reportOutage(latest, error?.outage);
      setState((old) => ({ key, error, data: error && old.key === key ? old.data : data }));
      const { every } = latest.current;
      const wait = typeof every === "number" ? every : every(data);
      if (!wait && !error?.outage) return;
      // What is slow to answer is asked for less often.
      const spared = Math.min(3 * (performance.now() - began), 3 * wait);
      await pause(error?.outage ? RETRY_MS : Math.max(wait, spared), signal);
      await untilVisible(signal);
    }
  }

  useLayoutEffect(() => {
    const stop = new AbortController();
    void keepLoading(stop.signal);
    return () => stop.abort();
  }, [key, round]);
  useLayoutEffect(() => () => reportOutage(latest), []);

  const isStale = state.key !== key;
  const reload = () => setRound((last) => last + 1);
  return { data: state.data, error: isStale ? undefined : state.error, isStale, reload };
}
