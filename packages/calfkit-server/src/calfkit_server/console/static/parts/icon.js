import { html } from "./html.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5 6.25 6.25 0 0 0 0-12.5";

const PATHS = {
  agent: "M3 5.5h10v8H3zM8 5.5v-3M6 9v1M10 9v1M1 8.5v2M15 8.5v2",
  alert: "M8 2 1.5 13.5h13zM8 6.5v3M8 11.5v.1",
  approval: "M8 1.5 2.5 3.5v4c0 3.3 2.2 5.7 5.5 7 3.3-1.3 5.5-3.7 5.5-7v-4zM5.7 8l1.7 1.7 3-3.3",
  attach:
    "m13 7.5-5 5a3.2 3.2 0 0 1-4.5-4.5l5.3-5.3a2.1 2.1 0 0 1 3 3L6.5 11a1 1 0 0 1-1.5-1.5l4.7-4.7",
  cancelled: `${RING}M3.7 12.3l8.6-8.6`,
  chat: "M2 3h12v8.5H7.5L4.5 14v-2.5H2z",
  check: "m3 8.5 3.2 3.2L13 4.5",
  clock: `${RING}M8 4.5V8l2.3 1.5`,
  close: "m4 4 8 8M12 4l-8 8",
  completed: `${RING}M5.3 8.2l1.9 1.9 3.5-3.9`,
  copy: "M5.5 5.5h8v8h-8zM10.5 3.5v-1h-8v8h1",
  edit: "m10.5 2.5 3 3-8 8h-3v-3zM9 4l3 3",
  failed: `${RING}M6 6l4 4M10 6l-4 4`,
  file: "M3.5 1.5H9L12.5 5v9.5h-9zM9 1.5V5h3.5",
  handoff: "M2 8h9M8 4.5 11.5 8 8 11.5M14 3v10",
  keyboard: "M1.5 4h13v8h-13zM4.5 6.7h.1M8 6.7h.1M11.5 6.7h.1M5.5 9.5h5",
  left: "M10 3.5 5.5 8l4.5 4.5",
  letter: "M1.5 3.5h13v9h-13zM2 4l6 5 6-5",
  mesh: "M1.5 6h4v4h-4zM10.5 1.5h4v4h-4zM10.5 10.5h4v4h-4zM5.5 7l5-3.5M5.5 9l5 3.5",
  moon: "M13.5 9.7A6 6 0 0 1 6.3 2.5a6 6 0 1 0 7.2 7.2",
  node: "M8 1.5 2.5 4.7v6.6L8 14.5l5.5-3.2V4.7zM2.5 4.7 8 8l5.5-3.3M8 8v6.5",
  out: "M6.5 2.5h-4v11h4M6.5 8H14M11 5l3 3-3 3",
  plus: "M8 3v10M3 8h10",
  resume: "M4.5 2.5v11L13 8z",
  retry: "M13.5 8a5.5 5.5 0 1 1-1.9-4.2L13.5 5.5M13.5 2v3.5H10",
  right: "M6 3.5 10.5 8 6 12.5",
  running: "M8 1.75A6.25 6.25 0 1 0 14.25 8",
  runs: "M2 3.5h7M5 8h9M3.5 12.5H10",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M10.3 10.3 14 14",
  send: "M8 13.5v-11M3.5 7 8 2.5 12.5 7",
  stop: "M4 4h8v8H4z",
  sun: "M8 5.2a2.8 2.8 0 1 0 0 5.6 2.8 2.8 0 0 0 0-5.6M8 1v1.5M8 13.5V15M1 8h1.5M13.5 8H15M3 3l1.1 1.1M11.9 11.9 13 13M3 13l1.1-1.1M11.9 4.1 13 3",
  tool: "M5.5 4.5 2 8l3.5 3.5M10.5 4.5 14 8l-3.5 3.5M9 3 7 13",
  toolbox: "M1.5 5.5h13v8h-13zM5.5 5.5v-3h5v3M1.5 9h13M8 8v2",
  trash: "M2.5 4h11M6 4V2h4v2M4 4l.5 10h7L12 4",
  turn: "M8 1.5c.5 3.8 2.7 6 6.5 6.5-3.8.5-6 2.7-6.5 6.5C7.5 10.7 5.3 8.5 1.5 8 5.3 7.5 7.5 5.3 8 1.5",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {{ name: IconName }} props */
export function Icon({ name }) {
  return html`<svg class="icon icon-${name}" viewBox="0 0 16 16" aria-hidden="true">
    <path d=${PATHS[name]} />
  </svg>`;
}

/** @param {{ size: number }} props */
export function Logo({ size }) {
  return html`<img src=${import.meta.resolve("../icon.svg")} alt="" width=${size} height=${size} />`;
}
