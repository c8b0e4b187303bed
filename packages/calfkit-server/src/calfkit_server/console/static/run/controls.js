import { useState } from "preact/hooks";
import { Button } from "../parts/button.js";
import { Confirm } from "../parts/dialog.js";
import { html } from "../parts/html.js";
import { notify } from "../parts/notices.js";
import * as api from "../server/api.js";

/** @param {{ id: string, isOpen: boolean, canResume: boolean, onChange: () => void }} props */
export function RunControls({ id, isOpen, canResume, onChange }) {
  const [isAsking, setAsking] = useState(false);

  async function resume() {
    await api.resume(id);
    notify("The run was resumed.");
    onChange();
  }

  async function cancel() {
    await api.cancel(id);
    onChange();
  }

  return html`
    ${canResume && html`<${Button} tone="primary" icon="resume" onClick=${resume}>Resume<//>`}
    ${isOpen && html`<${Button} icon="stop" onClick=${() => setAsking(true)}>Cancel…<//>`}
    ${
      isAsking &&
      html`<${Confirm}
        title="Cancel this run?"
        verb="Cancel the run"
        tone="danger"
        onConfirm=${cancel}
        onClose=${() => setAsking(false)}
      >
        <p>It stops for good, and cannot be resumed. What its tools have already done stays done.</p>
      <//>`
    }
  `;
}
