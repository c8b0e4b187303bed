/** The time axis of a timeline. */

/** @typedef {{ start: number, end: number }} Range */

const ROUND_SECONDS = [
  0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900,
  1800, 3600, 7200, 21_600, 43_200, 86_400, 172_800, 604_800,
];
const MOST_TICKS = 5;

/**
 * Where a stretch of time lies on the axis, or null if it is outside.
 * @param {Range} part
 * @param {Range} axis
 */
export function placeOf(part, axis) {
  if (part.end < axis.start || part.start > axis.end) return null;
  /** @param {number} at */
  const percent = (at) => Math.max(0, Math.min(100, (100 * (at - axis.start)) / lengthOf(axis)));
  return { left: `${percent(part.start)}%`, width: `${percent(part.end) - percent(part.start)}%` };
}

/**
 * Round times along the axis, counted from its start.
 * @param {Range} axis
 */
export function ticksOf(axis) {
  const length = lengthOf(axis);
  const apart = ROUND_SECONDS.find((seconds) => length / seconds < MOST_TICKS) ?? length / 2;
  // The last label needs room on its right.
  return Array.from({ length: Math.ceil((length * 0.86) / apart) }, (_, index) => ({
    seconds: index * apart,
    left: `${(100 * index * apart) / length}%`,
  }));
}

/** @param {Range} range */
function lengthOf({ start, end }) {
  return Math.max(0.001, end - start);
}
