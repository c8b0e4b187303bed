import { useState } from "preact/hooks";
import { classes, html } from "./html.js";
import { Icon } from "./icon.js";
import { notify } from "./notices.js";

/**
 * If `onClick` gives a promise, further presses do nothing until it settles, and a failure is told.
 * @param {{
 *   onClick?: () => unknown, icon?: import("./icon.js").IconName, label?: string,
 *   tone?: "primary" | "danger" | "quiet", type?: "button" | "submit", disabled?: boolean,
 *   children?: import("./html.js").Content
 * }} props `label` names a button that has only an icon.
 */
export function Button({ onClick, icon, label, tone, type = "button", disabled, children }) {
  const [isBusy, setBusy] = useState(false);

  async function press() {
    if (isBusy) return;
    try {
      const work = onClick?.();
      setBusy(work instanceof Promise);
      await work;
    } catch (error) {
      notify(/** @type {Error} */ (error).message, "failed");
    }
    setBusy(false);
  }

  return html`<button
    type=${type}
    class=${classes("button", tone, !children && "square")}
    aria-label=${label}
    title=${label}
    aria-disabled=${isBusy || undefined}
    disabled=${disabled}
    onClick=${press}
  >
    ${icon && html`<${Icon} name=${isBusy ? "running" : icon} />`}${children}
  </button>`;
}

/** @param {{ text: string, what: string }} props */
export function Copy({ text, what }) {
  // Browsers offer the clipboard only to HTTPS and to loopback.
  if (!navigator.clipboard) return null;
  const copy = () => navigator.clipboard.writeText(text).then(() => notify(`Copied ${what}.`));
  return html`<${Button} tone="quiet" icon="copy" label="Copy ${what}" onClick=${copy} />`;
}
