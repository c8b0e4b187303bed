/** Light or dark: the system's, until the other is chosen. */

import { Button } from "../parts/button.js";
import { Cell, useCell } from "../parts/cell.js";
import { html } from "../parts/html.js";
import { kept } from "../parts/storage.js";

const chosen = kept("localStorage", "theme");
const system = matchMedia("(prefers-color-scheme: dark)");
const theme = new Cell("");

const systemTheme = () => (system.matches ? "dark" : "light");

/** @param {string} name */
function show(name) {
  document.documentElement.style.colorScheme = name;
  theme.set(name);
}

const restore = () => show(chosen.read() ?? systemTheme());
system.addEventListener("change", restore);
restore();

export function ThemeSwitch() {
  const other = useCell(theme) === "dark" ? "light" : "dark";
  function change() {
    chosen.write(other === systemTheme() ? null : other);
    show(other);
  }
  const icon = other === "dark" ? "moon" : "sun";
  return html`<${Button} tone="quiet" icon=${icon} label="Use the ${other} theme" onClick=${change} />`;
}
