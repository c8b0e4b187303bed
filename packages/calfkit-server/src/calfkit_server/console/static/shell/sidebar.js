import { link } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { Icon, Logo } from "../parts/icon.js";
import { signOut, token } from "../server/token.js";
import { compact } from "../text/figures.js";
import { Shortcuts } from "./shortcuts.js";
import { ThemeSwitch } from "./theme.js";

/**
 * @param {{
 *   login: import("../server/shapes.js").Login, views: import("./views.js").View[],
 *   current?: import("./views.js").View, waiting: number
 * }} props
 */
export function Sidebar({ login, views, current, waiting }) {
  return html`<header class="sidebar">
    <a class="brand" href="#/"><${Logo} size=${24} />Calfkit</a>
    <nav aria-label="Views">
      ${views.map(
        (view) =>
          html`<a href=${link([view.path])} aria-current=${view === current ? "page" : undefined}>
            <${Icon} name=${view.icon} />${view.name}
            ${view.path === "approvals" && waiting > 0 && html`<span class="count">${compact(waiting)}</span>`}
          </a>`,
      )}
    </nav>
    <div class="account">
      <p class="who">
        <span class="clipped" title=${login.id}>${login.id}</span>
        <span class="muted small">${login.operator ? "Operator" : "Signed in"}</span>
      </p>
      <${Shortcuts} views=${views} />
      <${ThemeSwitch} />
      ${token.value && html`<${Button} tone="quiet" icon="out" label="Sign out" onClick=${signOut} />`}
    </div>
  </header>`;
}
