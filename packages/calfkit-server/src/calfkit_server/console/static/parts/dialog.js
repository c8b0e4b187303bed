import { useId, useLayoutEffect, useRef } from "preact/hooks";
import { Button } from "./button.js";
import { html } from "./html.js";
import { useAttempt } from "./states.js";

/** @typedef {import("./html.js").Content} Content */

/** @param {{ title: string, onClose: () => void, actions: Content, children: Content }} props */
export function Dialog({ title, onClose, actions, children }) {
  const element = useRef(/** @type {HTMLDialogElement | null} */ (null));
  const heading = useId();
  useLayoutEffect(() => {
    const opener = /** @type {HTMLElement | null} */ (document.activeElement);
    element.current?.showModal();
    return () => queueMicrotask(() => opener?.focus());
  }, []);
  return html`<dialog ref=${element} aria-labelledby=${heading} onClose=${onClose}>
    <h2 id=${heading}>${title}</h2>
    <div class="stack">${children}</div>
    <div class="actions">${actions}</div>
  </dialog>`;
}

/**
 * Asks before something that cannot be undone. If `onConfirm` fails, it says so and stays.
 * @param {{
 *   title: string, verb: string, tone?: "primary" | "danger", children: Content,
 *   onConfirm: () => Promise<unknown>, onClose: () => void
 * }} props
 */
export function Confirm({ title, verb, tone = "primary", onConfirm, onClose, children }) {
  const [problem, attempt] = useAttempt();
  const actions = html`
    <${Button} onClick=${onClose}>Go back<//>
    <${Button} tone=${tone} onClick=${() => attempt(() => onConfirm().then(onClose))}>${verb}<//>
  `;
  return html`<${Dialog} title=${title} onClose=${onClose} actions=${actions}>
    ${children}${problem}
  <//>`;
}
