/** Files that a person sent or an agent made. */

import { useLayoutEffect, useMemo } from "preact/hooks";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { size } from "./figures.js";
import { linked } from "./markdown.js";

/** @typedef {import("../server/shapes.js").RunFile & { name?: string }} Attachment */

const PICTURE = /^image\/(png|jpeg|gif|webp)$/;
const SUFFIX = /^\w+\/(png|jpeg|gif|webp|pdf|csv|json|wav|mp4|zip)$/;

/** @param {{ files: Attachment[] }} props */
export function Files({ files }) {
  if (files.length === 0) return null;
  return html`<ul class="files">${files.map((file) => html`<li><${Attached} ...${file} /></li>`)}</ul>`;
}

/** @param {Attachment} props */
function Attached({ media_type, data, uri, name }) {
  const blob = useMemo(() => (data ? blobOf(data) : null), [data]);
  const url = useMemo(() => blob && URL.createObjectURL(blob), [blob]);
  useLayoutEffect(() => () => URL.revokeObjectURL(url ?? ""), [url]);
  const label = html`<span class="file">
    <${Icon} name="file" /><span class="clipped">${name ?? media_type}</span>
    ${blob && html`<span class="muted">${size(blob.size)}</span>`}
  </span>`;
  if (!url) return linked(uri ?? "", label);
  return html`<a href=${url} download=${name ?? `file.${SUFFIX.exec(media_type)?.[1] ?? "bin"}`}>
    ${PICTURE.test(media_type) && html`<img src=${url} alt="" />`}${label}
  </a>`;
}

/**
 * Under its own type, an HTML or SVG file that was opened would be a page of this site.
 * @param {string} base64
 */
function blobOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Blob([bytes], { type: "application/octet-stream" });
}
