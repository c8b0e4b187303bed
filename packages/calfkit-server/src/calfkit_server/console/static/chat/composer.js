import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { useAttempt } from "../parts/states.js";
import { size } from "../text/figures.js";

/** @typedef {import("../text/files.js").Attachment} Attachment */

// In base64, this fills what the server takes in one request.
const MOST_BYTES = 24_000_000;

/**
 * @param {{
 *   agent: string, draft?: import("./entries.js").Prompt,
 *   onSend: (prompt: import("./entries.js").Prompt) => void, onStop?: () => Promise<unknown>
 * }} props With `onStop`, a turn is under way. A new `draft` fills the field, if that is empty.
 */
export function Composer({ agent, draft, onSend, onStop }) {
  const [text, setText] = useState("");
  const [files, setFiles] = useState(/** @type {Attachment[]} */ ([]));
  const [problem, attempt] = useAttempt();
  const picker = useRef(/** @type {HTMLInputElement | null} */ (null));
  const field = useRef(/** @type {HTMLTextAreaElement | null} */ (null));
  const canSend = !onStop && (text.trim() !== "" || files.length > 0);
  useLayoutEffect(() => {
    if (!draft || text) return;
    setText(draft.text);
    setFiles(draft.files);
  }, [draft]);

  /** @param {Event} event */
  function send(event) {
    event.preventDefault();
    if (!canSend) return;
    onSend({ kind: "prompt", text: text.trim(), files });
    setText("");
    setFiles([]);
    field.current?.focus();
  }

  /** @param {FileList | null | undefined} list */
  function attach(list) {
    const chosen = [...(list ?? [])];
    if (picker.current) picker.current.value = "";
    return attempt(async () => {
      const added = await read(chosen, files);
      setFiles((so) => [...so, ...added]);
    });
  }

  /** @param {Event} event */
  function takeFiles(event) {
    const { dataTransfer, clipboardData } = /** @type {DragEvent & ClipboardEvent} */ (event);
    const found = (dataTransfer ?? clipboardData)?.files;
    if (!found?.length) return;
    event.preventDefault();
    void attach(found);
  }

  return html`<form class="composer" onSubmit=${send} onPaste=${takeFiles} onDrop=${takeFiles}>
    ${problem}
    <div class="row">
      ${files.map((file) => html`<${Chosen} name=${file.name} onRemove=${() => setFiles(files.filter((f) => f !== file))} />`)}
    </div>
    <div class="composer-line">
      <input type="file" multiple hidden ref=${picker} onChange=${(event) => attach(event.currentTarget.files)} />
      <${Button} tone="quiet" icon="attach" label="Attach files" onClick=${() => picker.current?.click()} />
      <textarea
        id="first-field"
        ref=${field}
        rows="1"
        aria-label="Message"
        placeholder="Message ${agent}"
        value=${text}
        onInput=${(event) => setText(event.currentTarget.value)}
        onKeyDown=${(event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && send(event)}
      />
      ${
        onStop
          ? html`<${Button} key="stop" icon="stop" label="Stop" onClick=${onStop} />`
          : html`<${Button} type="submit" tone="primary" icon="send" label="Send" disabled=${!canSend} />`
      }
    </div>
  </form>`;
}

/** @param {{ name: string, onRemove: () => void }} props */
function Chosen({ name, onRemove }) {
  return html`<span class="chosen">
    <span class="clipped">${name}</span>
    <${Button} tone="quiet" icon="close" label="Remove ${name}" onClick=${onRemove} />
  </span>`;
}

/**
 * @param {File[]} chosen
 * @param {Attachment[]} attached
 */
function read(chosen, attached) {
  const held = attached.reduce((sum, { data }) => sum + (data?.length ?? 0) * 0.75, 0);
  if (chosen.reduce((sum, file) => sum + file.size, held) > MOST_BYTES) {
    throw new Error(`A message can carry ${size(MOST_BYTES)} of files. Attach less.`);
  }
  return Promise.all(chosen.map(attachmentOf));
}

/**
 * @param {File} file
 * @returns {Promise<Attachment>}
 */
function attachmentOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.onload = () => {
      const data = String(reader.result).split(",").at(-1) ?? "";
      resolve({ name: file.name, media_type: file.type || "application/octet-stream", data });
    };
    reader.readAsDataURL(file);
  });
}
