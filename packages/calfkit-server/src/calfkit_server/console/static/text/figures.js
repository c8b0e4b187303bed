/** Numbers and times as people read them. */

const NONE = "–";
const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CENTS = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const DAY = /** @type {const} */ ({ month: "short", day: "numeric" });
const TIME = /** @type {const} */ ({ hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const MOMENT = new Intl.DateTimeFormat("en", {
  ...DAY,
  ...TIME,
  year: "numeric",
  second: "2-digit",
});
const MINUTE = new Intl.DateTimeFormat("en", { ...DAY, ...TIME });
const UNITS = /** @type {const} */ ([
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
]);

/** @typedef {number | null | undefined} Figure */

/** @param {Figure} value */
export function whole(value) {
  return value == null ? NONE : WHOLE.format(value);
}

/** @param {Figure} value */
export function compact(value) {
  return value == null || value < 10_000 ? whole(value) : SHORT.format(value);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  const ending = noun.endsWith("x") ? "es" : "s";
  return `${whole(count)} ${noun}${count === 1 ? "" : ending}`;
}

/** @param {Figure} dollars */
export function cost(dollars) {
  if (dollars == null) return NONE;
  return dollars > 0 && dollars < 0.1 ? `$${SMALL.format(dollars)}` : CENTS.format(dollars);
}

/** @param {Figure} seconds */
export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 0.9995) return `${Math.round(Math.max(0, seconds) * 1000)} ms`;
  if (seconds < 59.95) return `${Number(seconds.toPrecision(3))} s`;
  const rounded = Math.round(seconds);
  const first = UNITS.findIndex(([, size]) => rounded >= size);
  const [, size] = UNITS[first] ?? UNITS[2];
  const [, smaller] = UNITS[first + 1] ?? UNITS[3];
  const rest = rounded % size;
  return rest < smaller ? roughly(rounded) : `${roughly(rounded)} ${roughly(rest)}`;
}

/** @param {number} seconds */
export function roughly(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? UNITS[3];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/**
 * @param {string} from
 * @param {string} to
 */
export function secondsOf(from, to) {
  return (Date.parse(to) - Date.parse(from)) / 1000;
}

/** @param {number} bytes */
export function size(bytes) {
  if (bytes < 1000) return counted(bytes, "byte");
  return bytes < 1e6 ? `${Math.round(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** @param {string} at */
export function moment(at) {
  return MOMENT.format(new Date(at));
}

/** @param {string} at */
export function minute(at) {
  return MINUTE.format(new Date(at));
}

/** @param {import("../server/shapes.js").Usage | null} usage */
export function tokens(usage) {
  if (usage?.input_tokens == null && usage?.output_tokens == null) return null;
  return `${whole(usage.input_tokens)} in, ${whole(usage.output_tokens)} out`;
}
