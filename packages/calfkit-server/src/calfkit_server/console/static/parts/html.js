/** Templates that make elements. What is put into one is a value, and is never read as markup. */

import htm from "htm";
import { h } from "preact";

/**
 * @typedef {import("preact").ComponentChildren} Content
 * @typedef {KeyboardEvent & PointerEvent & { currentTarget: HTMLInputElement }} InlineEvent
 * @typedef {Content | ((event: InlineEvent) => void)} Value
 */

/** @type {(strings: TemplateStringsArray, ...values: Value[]) => Content} */
export const html = htm.bind(h);

/** @param {(string | false | null | undefined)[]} names */
export function classes(...names) {
  return names.filter(Boolean).join(" ");
}
