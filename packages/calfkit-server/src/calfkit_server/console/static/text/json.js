/** JSON that is shown, and sent back, as it was written. */

/** @type {JSON & { rawJSON?: (text: string) => unknown }} */
const json = JSON;

/**
 * A whole number too long for a float, such as an account's, keeps its digits.
 * @param {string} text
 */
export function parseJson(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  /** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
  const keepDigits = (_, value, { source = "" } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value)
      ? (json.rawJSON?.(source) ?? value)
      : value;
  return JSON.parse(text, keepDigits);
}

/**
 * Characters that are invisible, or that reorder their neighbours, are written as escapes.
 * @param {unknown} value
 * @param {number} indent
 */
export function formatJson(value, indent = 2) {
  return JSON.stringify(value, null, indent).replace(/[\p{Cf}\p{Zl}\p{Zp}\x7f-\x9f]/gu, (found) =>
    found
      .split("")
      .map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`)
      .join(""),
  );
}

/**
 * The beginning of a call's arguments, for one line of a list.
 * @param {unknown} args
 */
export function briefly(args) {
  const whole = formatJson(args, 1).slice(0, 300);
  return whole
    .replace(/^\{|\n\}$/g, "")
    .replace(/\n *(?:"(\w+)"(:))?/g, " $1$2")
    .trim();
}

/**
 * Give the object or list that a text holds, if it holds one.
 * @param {string} text
 * @returns {object | undefined}
 */
export function structureIn(text) {
  try {
    return /^\s*[[{]/.test(text) ? parseJson(text) : undefined;
  } catch {
    return undefined;
  }
}
