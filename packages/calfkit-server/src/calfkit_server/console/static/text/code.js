/** Text and JSON, shown as they are. */

import { useState } from "preact/hooks";
import { Button, Copy } from "../parts/button.js";
import { classes, html } from "../parts/html.js";
import { whole } from "./figures.js";
import { formatJson, structureIn } from "./json.js";

const FIRST_SHOWN = 20_000;
const JSON_TOKEN = /("(?:[^"\\]|\\.)*":?|-?\d[\d.eE+-]*|true|false|null)/;

/** @param {{ text: string, isJson?: boolean, isProse?: boolean }} props */
export function Code({ text, isJson, isProse }) {
  const [isWhole, setWhole] = useState(false);
  const shown = isWhole ? text : text.slice(0, FIRST_SHOWN);
  return html`<div class=${classes("code", isProse && "prose")}>
    <pre tabindex="0">${isJson && !isWhole ? coloured(shown) : shown}</pre>
    <${Copy} text=${text} what="the text" />
    ${
      shown.length < text.length &&
      html`<${Button} onClick=${() => setWhole(true)}>Show all ${whole(text.length)} characters<//>`
    }
  </div>`;
}

/** @param {{ value: unknown }} props JSON, or a text that may hold some. */
export function Value({ value }) {
  const structure = typeof value === "string" ? structureIn(value) : value;
  if (structure === undefined) return html`<${Code} text=${String(value)} isProse />`;
  return html`<${Code} text=${formatJson(structure)} isJson />`;
}

/** @param {string} text */
function coloured(text) {
  return text.split(JSON_TOKEN).map((piece, index) => {
    if (index % 2 === 0) return piece;
    const kind = piece.endsWith(":") ? "key" : piece.startsWith('"') ? "string" : "literal";
    return html`<span class="json-${kind}">${piece}</span>`;
  });
}
