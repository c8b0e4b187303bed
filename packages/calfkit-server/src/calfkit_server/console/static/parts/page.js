/** The pieces that every view is laid out with. */

import { useEffect } from "preact/hooks";
import { classes, html } from "./html.js";
import { Icon } from "./icon.js";

/** @typedef {import("./html.js").Content} Content */

/** @param {string} title */
export function useTitle(title) {
  useEffect(() => {
    document.title = `${title} · Calfkit`;
  }, [title]);
}

/**
 * @param {{
 *   title: string, about?: Content, beside?: Content, actions?: Content, children: Content,
 *   parent?: { name: string, href: string }
 * }} props
 */
export function Page({ title, about, beside, actions, parent, children }) {
  useTitle(title);
  return html`<div class="page">
    <header class="page-head">
      <div class="page-title">
        ${parent && html`<a class="parent" href=${parent.href}><${Icon} name="left" />${parent.name}</a>`}
        <div class="row"><h1>${title}</h1>${beside}</div>
        ${about && html`<p class="muted">${about}</p>`}
      </div>
      <div class="actions">${actions}</div>
    </header>
    ${children}
  </div>`;
}

/**
 * @param {{ of: Record<string, Content>, across?: boolean }} props A fact with no value is left out.
 */
export function Facts({ of, across }) {
  const given = Object.entries(of).filter(([, value]) => value || value === 0);
  return html`<dl class=${classes("facts", across && "across")}>
    ${given.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;
}

/** @param {{ title: string, children: Content }} props */
export function Labelled({ title, children }) {
  return html`<div class="labelled"><h3>${title}</h3>${children}</div>`;
}

/**
 * @param {{
 *   tone: string, icon: import("./icon.js").IconName, title: Content, children?: Content
 * }} props `tone` is a run's status.
 */
export function Callout({ tone, icon, title, children }) {
  return html`<div class="callout ${tone}">
    <${Icon} name=${icon} />
    <div class="stack"><p class="callout-title">${title}</p>${children}</div>
  </div>`;
}

/** @param {{ status: import("../server/shapes.js").Status }} props */
export function StatusBadge({ status }) {
  return html`<span class="badge status ${status}">
    <${Icon} name=${status === "waiting" ? "clock" : status} />${status}
  </span>`;
}
