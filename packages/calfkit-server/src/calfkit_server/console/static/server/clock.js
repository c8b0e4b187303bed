/** The server's time, so that a wait is told rightly on a computer whose clock is wrong. */

// The Date header has whole seconds, and a server may renew it only once a second.
const TOLERANCE_MS = 5000;
let skew = 0;

/** @param {Response} response */
export function noteClock(response) {
  const difference = Date.parse(response.headers.get("date") ?? "") - Date.now();
  if (!Number.isNaN(difference)) skew = Math.abs(difference) > TOLERANCE_MS ? difference : 0;
}

export function serverNow() {
  return Date.now() + skew;
}
