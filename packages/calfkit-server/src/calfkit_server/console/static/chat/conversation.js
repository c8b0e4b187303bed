/** One conversation: its history, the turns since it was opened, and the field for the next. */

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { link } from "../parts/address.js";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { Callout } from "../parts/page.js";
import { Empty, whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { cost, counted } from "../text/figures.js";
import { Files } from "../text/files.js";
import { Composer } from "./composer.js";
import { BEGUN, entriesOf, isOpen } from "./entries.js";
import { loadConversation, newTurn, openTurnOf } from "./sending.js";
import { Entries, useProgress } from "./turn.js";

/**
 * @typedef {import("./sending.js").Turn} Turn
 * @typedef {import("./entries.js").Prompt} Prompt
 * @typedef {Awaited<ReturnType<typeof loadConversation>>} Loaded
 * @typedef {{ place: import("./sending.js").Place, about?: string | null, onChange: () => void }} Props
 */

const NEAR_THE_END = 80;

/** @param {Props & { isNew: boolean }} props */
export function Conversation({ isNew, ...props }) {
  const live = useLive(
    async (signal) => (isNew ? { messages: [] } : loadConversation(props.place, signal)),
    [],
  );
  if (live.data) return html`<${Opened} ...${props} loaded=${live.data} />`;
  return html`<div class="thread"><div>${whenLoaded(live, "this conversation", () => null)}</div></div>`;
}

/** @param {Props & { loaded: Loaded }} props */
function Opened({ place, about, onChange, loaded: { messages, open, last, unsent } }) {
  const [turns, setTurns] = useState(open ? [open] : []);
  const [current, setCurrent] = useState(open?.id);
  const [draft, setDraft] = useState(
    /** @type {Prompt | undefined} */ (
      unsent ? { kind: "prompt", text: unsent, files: [] } : undefined
    ),
  );
  const past = useMemo(() => {
    return html`<${Entries} progress=${{ ...BEGUN, status: "completed", entries: entriesOf(messages) }} />`;
  }, [messages]);
  const { scroller, toTheEnd } = useFollowingTheEnd();

  /** @param {Prompt} prompt */
  function send(prompt) {
    const turn = newTurn(place, prompt);
    setTurns([...turns, turn]);
    setCurrent(turn.id);
    toTheEnd();
    onChange();
  }

  /** @param {Prompt} [refused] */
  function ended(refused) {
    openTurnOf(place).write(null);
    setCurrent(undefined);
    setDraft(refused);
    onChange();
  }

  return html`
    <div class="thread" ref=${scroller} role="log" aria-label="Conversation" aria-busy=${Boolean(current)} tabindex="0">
      <div>
        ${
          messages.length + turns.length === 0 &&
          html`<${Empty} icon="agent" title="Chat with ${place.agent}"><p>${about}</p><//>`
        }
        ${past}
        ${last && messages.length > 0 && html`<${Standing} id=${last.id} progress=${last} />`}
        ${turns.map((turn) => html`<${LiveTurn} key=${turn.id} turn=${turn} onEnd=${ended} />`)}
      </div>
    </div>
    <${Composer} agent=${place.agent} draft=${draft} onSend=${send} onStop=${current && (() => api.cancel(current))} />
  `;
}

/** Keeps the newest words in sight, unless the reader has scrolled away from them. */
function useFollowingTheEnd() {
  const scroller = useRef(/** @type {HTMLElement | null} */ (null));
  const toTheEnd = () => scroller.current?.scrollTo(0, scroller.current.scrollHeight);
  useLayoutEffect(() => {
    const thread = scroller.current;
    if (!thread?.firstElementChild) return;
    let height = 0;
    const growth = new ResizeObserver(() => {
      if (height - thread.scrollTop - thread.clientHeight < NEAR_THE_END) toTheEnd();
      height = thread.scrollHeight;
    });
    growth.observe(thread.firstElementChild);
    return () => growth.disconnect();
  }, []);
  return { scroller, toTheEnd };
}

/** @param {{ turn: Turn, onEnd: (refused?: Prompt) => void }} props */
function LiveTurn({ turn: { id, prompt, start }, onEnd }) {
  const { refusal, ...progress } = useProgress(id, start);
  useLayoutEffect(() => {
    if (!isOpen(progress)) onEnd(refusal && start ? prompt : undefined);
  }, [isOpen(progress)]);
  return html`
    <${Entries} progress=${{ ...progress, entries: [prompt ?? [], progress.entries].flat() }} />
    ${
      refusal
        ? html`<${Callout} tone="failed" icon="failed" title="The server refused this"><p class="words">${refusal}</p><//>`
        : html`<${Standing} id=${id} progress=${progress} />`
    }
  `;
}

/** @param {{ id: string, progress: Omit<import("./entries.js").Progress, "entries" | "pending"> }} props */
function Standing({ id, progress: { status, error, usage, files = [] } }) {
  const words = {
    running: "Working",
    waiting: "Waiting for a person to decide",
    cancelled: "Stopped",
  };
  const said = [
    status !== "completed" && status !== "failed" && words[status],
    usage?.total_tokens && counted(usage.total_tokens, "token"),
    usage?.cost_usd && cost(usage.cost_usd),
  ].filter(Boolean);
  return html`
    <${Files} files=${files} />
    ${
      status === "failed" &&
      html`<${Callout} tone="failed" icon="failed" title="This turn failed"><p class="words">${error?.message}</p><//>`
    }
    <p class="note small">
      ${isOpen({ status }) && html`<${Icon} name=${status === "running" ? status : "clock"} />`}
      <span>${said.map((words) => `${words} · `)}<a href=${link(["runs", id])}>See the run</a></span>
    </p>
  `;
}
