import { Button } from "./button.js";
import { html } from "./html.js";

/**
 * The details of what is selected: beside it on a wide screen, and a sheet over it on a narrow one.
 * @param {{ title: string, onClose: () => void, children: import("./html.js").Content }} props
 */
export function Panel({ title, onClose, children }) {
  return html`<section
    class="card panel"
    aria-label="Details"
    onKeyDown=${(event) => event.key === "Escape" && onClose()}
  >
    <header>
      <h2>${title}</h2>
      <${Button} tone="quiet" icon="close" label="Close the details" onClick=${onClose} />
    </header>
    <div class="stack" tabindex="0">${children}</div>
  </section>`;
}
