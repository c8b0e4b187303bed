/** Chat with any agent. The server keeps the conversations, and the address names one. */

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { go, link } from "../parts/address.js";
import { Button } from "../parts/button.js";
import { Confirm } from "../parts/dialog.js";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { notify } from "../parts/notices.js";
import { Page, useTitle } from "../parts/page.js";
import { Empty, whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { counted, minute } from "../text/figures.js";
import { Conversation } from "./conversation.js";
import { newId } from "./sending.js";

/** @typedef {import("../server/shapes.js").Agent} Agent */

const TURNS_LISTED = 200;

/** @param {import("../shell/views.js").ViewProps} props */
export function Chat({ path: [agent, conversation], login }) {
  const agents = useLive(api.agents, [], 5000);
  if (agent) {
    return html`<${Room} key=${agent} login=${login} agent=${agent} conversation=${conversation} agents=${agents.data} />`;
  }
  return html`<${Page} title="Chat" about="Choose an agent to talk to.">
    ${whenLoaded(agents, "the agents", (found) => {
      if (found.length > 0)
        return html`<div class="agents">${found.map((one) => html`<${AgentCard} ...${one} />`)}</div>`;
      return html`<${Empty} icon="agent" title="No agent is online">
        <p>An agent that you may call appears here once a worker serves it.</p>
      <//>`;
    })}
  <//>`;
}

/** @param {Agent} props */
function AgentCard({ name, description }) {
  return html`<a class="card padded" href=${link(["chat", name])}>
    <span class="emblem agent"><${Icon} name="agent" /></span>
    <strong class="clipped">${name}</strong>
    <span class="muted words">${description}</span>
  </a>`;
}

/**
 * @param {{
 *   login: import("../server/shapes.js").Login, agent: string, conversation?: string, agents?: Agent[]
 * }} props
 */
function Room({ login, agent, conversation, agents }) {
  const unused = useRef(newId());
  const [isErasing, setErasing] = useState(false);
  const recent = useLive(
    (signal) => api.runs({ agent, mine: "true", limit: TURNS_LISTED }, signal),
    [],
    5000,
  );
  const found = agents?.find(({ name }) => name === agent);
  useTitle(`Chat with ${agent}`);
  useLayoutEffect(() => {
    if (!conversation) go(link(["chat", agent, unused.current]), { replace: true });
  });

  function changed() {
    if (conversation === unused.current) unused.current = newId();
    recent.reload();
  }

  async function erase() {
    await api.erase(agent, conversation ?? "");
    notify("The conversation is being erased.");
    changed();
    go(link(["chat", agent]), { replace: true });
  }

  return html`<div class="room">
    <header>
      <a class="button quiet square" href=${link(["chat"])} aria-label="All agents" title="All agents"><${Icon} name="left" /></a>
      <h1 class="clipped">${agent}</h1>
      ${agents && !found && html`<span class="badge failed">Offline</span>`}
      <span class="muted clipped">${found?.description}</span>
      <${Button} tone="quiet" icon="trash" label="Erase this conversation" disabled=${conversation === unused.current} onClick=${() => setErasing(true)} />
      <a class="button" href=${link(["chat", agent, unused.current])}><${Icon} name="plus" />New chat</a>
    </header>
    <${Recent} runs=${recent.data?.runs ?? []} current=${conversation} />
    ${
      conversation &&
      html`<${Conversation}
        key=${conversation}
        place=${{ login, agent, conversation }}
        about=${found?.description}
        isNew=${conversation === unused.current}
        onChange=${changed}
      />`
    }
    ${
      isErasing &&
      html`<${Confirm} title="Erase this conversation?" verb="Erase" tone="danger" onConfirm=${erase} onClose=${() => setErasing(false)}>
        <p>The agent forgets all that was said in it. This cannot be undone.</p>
      <//>`
    }
  </div>`;
}

/** @param {{ runs: import("../server/shapes.js").RunRow[], current?: string }} props */
function Recent({ runs, current }) {
  const turns = runs.filter(({ conversation, is_erased }) => conversation && !is_erased);
  const conversations = [...Map.groupBy(turns, ({ conversation }) => conversation ?? "")];
  return html`<nav class="recent" aria-label="Your conversations">
    <h2 class="muted small">Your conversations</h2>
    ${!turns.some(({ conversation }) => conversation === current) && html`<p aria-current="true">This chat</p>`}
    ${conversations.map(
      ([id, [latest, ...earlier]]) =>
        latest &&
        html`<a key=${id} href=${link(["chat", latest.agent, id])} title=${id} aria-current=${id === current || undefined}>
          <span>${minute((earlier.at(-1) ?? latest).started_at)}</span>
          <span class="muted small">${latest.status === "waiting" ? "waiting" : counted(earlier.length + 1, "turn")}</span>
        </a>`,
    )}
  </nav>`;
}
