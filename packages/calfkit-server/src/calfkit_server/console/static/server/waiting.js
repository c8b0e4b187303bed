/** Waits that end early when their signal is aborted. */

/**
 * @param {number} ms
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
export function pause(ms, signal) {
  return new Promise((resolve) => {
    const timer = setTimeout(done, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", done);
    function done() {
      clearTimeout(timer);
      signal.removeEventListener("abort", done);
      resolve();
    }
  });
}

/**
 * A browser has six connections to a host for all its tabs, so one that is hidden uses none.
 * @param {AbortSignal} signal
 */
export async function untilVisible(signal) {
  while (document.hidden && !signal.aborted) await pause(250, signal);
}
