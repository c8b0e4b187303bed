import { useLayoutEffect, useState } from "preact/hooks";
import { go, link } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { Dialog } from "../parts/dialog.js";
import { html } from "../parts/html.js";

/** @typedef {import("./views.js").View} View */

const OTHERS = [
  ["Go to the search or message field", "/"],
  ["Move through a run's steps", "↑", "↓"],
  ["Fold and unfold a step", "←", "→"],
  ["Show this list", "?"],
];

/** @param {{ views: View[] }} props */
export function Shortcuts({ views }) {
  const [isOpen, setOpen] = useState(false);
  useLayoutEffect(() => listen(views, () => setOpen(true)), [views.length]);
  const close = () => setOpen(false);
  const rows = [
    ...views.map((view) => [`Go to ${view.name}`, "g", view.path.charAt(0)]),
    ...OTHERS,
  ];
  return html`
    <${Button} tone="quiet" icon="keyboard" label="Keyboard shortcuts" onClick=${() => setOpen(true)} />
    ${
      isOpen &&
      html`<${Dialog}
        title="Keyboard shortcuts"
        onClose=${close}
        actions=${html`<${Button} onClick=${close}>Close<//>`}
      >
        <dl class="shortcuts">
          ${rows.map(
            ([what, ...keys]) =>
              html`<div><dt>${what}</dt><dd>${keys.map((key) => html`<kbd>${key}</kbd>`)}</dd></div>`,
          )}
        </dl>
      <//>`
    }
  `;
}

/**
 * @param {View[]} views
 * @param {() => void} showHelp
 */
function listen(views, showHelp) {
  let previous = "";
  /** @param {KeyboardEvent} event */
  function onKey(event) {
    const target = /** @type {Element} */ (event.target);
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.closest("input:not([type=radio]), textarea, select, dialog")) return;
    const view = previous === "g" && views.find(({ path }) => path.charAt(0) === event.key);
    previous = event.key;
    if (view) go(link([view.path]));
    else if (event.key === "?") showHelp();
    else if (event.key === "/") document.getElementById("first-field")?.focus();
    else return;
    event.preventDefault();
  }
  addEventListener("keydown", onKey);
  return () => removeEventListener("keydown", onKey);
}
