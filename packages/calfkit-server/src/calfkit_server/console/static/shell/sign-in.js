import { useState } from "preact/hooks";
import { Button } from "../parts/button.js";
import { html } from "../parts/html.js";
import { Logo } from "../parts/icon.js";
import { useTitle } from "../parts/page.js";
import { token, tokenInLink } from "../server/token.js";

/** @param {{ isRefused: boolean, onGiven: () => void }} props */
export function SignIn({ isRefused, onGiven }) {
  const [typed, setTyped] = useState("");
  useTitle("Sign in");

  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    token.set(tokenInLink(typed.trim()) || typed.trim());
    onGiven();
  }

  return html`<form class="card sign-in stack" onSubmit=${submit}>
    <${Logo} size=${40} />
    <h1>Sign in to Calfkit</h1>
    <p class="muted">Paste your token, or the link that <code>ck serve</code> printed.</p>
    <label class="field">
      Token
      <input
        type="password"
        autocomplete="off"
        autofocus
        required
        value=${typed}
        onInput=${(event) => setTyped(event.currentTarget.value)}
      />
    </label>
    ${
      isRefused &&
      html`<p class="problem" role="alert">
        The server does not accept that token. One that was started again may have made a new one.
      </p>`
    }
    <${Button} type="submit" tone="primary">Sign in<//>
  </form>`;
}
