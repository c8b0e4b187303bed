/** The ways to decide: allow, deny with a reason, or allow with other arguments. */

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { useAttempt } from "../parts/states.js";
import { formatJson, parseJson } from "../text/json.js";

/**
 * @typedef {import("../server/shapes.js").Verdict} Verdict
 * @typedef {{ label: string, verb: string, verdict: (typed: string) => Verdict }} Form
 */

/** @type {Form} */
const DENY = {
  label: "Reason, which the agent is told",
  verb: "Deny the call",
  verdict: (typed) => ({ decision: "deny", reason: typed.trim() || undefined }),
};

/** @type {Form} */
const EDIT = {
  label: "Arguments to call it with",
  verb: "Allow with these",
  verdict: (typed) => ({ decision: "allow", args: argumentsIn(typed) }),
};

/** @param {string} typed */
function argumentsIn(typed) {
  if (!typed.trim().startsWith("{")) throw new Error("The arguments must be a JSON object.");
  try {
    return parseJson(typed);
  } catch (error) {
    throw new Error(`This is not valid JSON. ${/** @type {Error} */ (error).message}`);
  }
}

/**
 * @param {{
 *   approval: import("../server/shapes.js").Approval, onDecide: (verdict: Verdict) => Promise<void>
 * }} props
 */
export function Decision({ approval, onDecide }) {
  const [form, setForm] = useState(/** @type {Form | null} */ (null));
  const [problem, attempt] = useAttempt();
  const field = useRef(/** @type {HTMLTextAreaElement | null} */ (null));
  useLayoutEffect(() => field.current?.focus(), [form]);

  if (!form) {
    return html`
      <div class="actions">
        <${Button} tone="primary" icon="check" onClick=${() => attempt(() => onDecide({ decision: "allow" }))}>Allow<//>
        <${Button} icon="close" onClick=${() => setForm(DENY)}>Deny…<//>
        ${approval.is_editable && html`<${Button} icon="edit" onClick=${() => setForm(EDIT)}>Edit…<//>`}
      </div>
      ${problem}
    `;
  }
  const decide = () => attempt(async () => onDecide(form.verdict(field.current?.value ?? "")));
  const back = () => attempt(async () => setForm(null));
  return html`
    <label class="field">
      ${form.label}
      <textarea
        ref=${field}
        class=${form === EDIT ? "mono" : ""}
        spellcheck=${form === DENY}
        rows="4"
        defaultValue=${form === EDIT ? formatJson(approval.args ?? {}) : ""}
      />
    </label>
    ${problem}
    <div class="actions">
      <${Button} tone=${form === DENY ? "danger" : "primary"} onClick=${decide}>${form.verb}<//>
      <${Button} onClick=${back}>Go back<//>
    </div>
  `;
}
