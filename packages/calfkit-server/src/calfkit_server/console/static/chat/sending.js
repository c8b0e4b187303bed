/** Sends a message once, whatever goes away meanwhile, and finds it again after a reload. */

import { kept } from "../parts/storage.js";
import * as api from "../server/api.js";
import { RETRY_MS } from "../server/live.js";
import { Failure } from "../server/request.js";
import { pause } from "../server/waiting.js";
import { isOpen } from "./entries.js";

/**
 * @typedef {import("./entries.js").Prompt} Prompt
 * @typedef {{ login: import("../server/shapes.js").Login, agent: string, conversation: string }} Place
 * @typedef {{ id: string, prompt?: Prompt, start?: (signal: AbortSignal) => Promise<void> }} Turn
 */

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return `chat-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/**
 * A turn is in no history until it ends, and in no list until a worker has begun it.
 * @param {Place} place
 */
export function openTurnOf({ login, agent, conversation }) {
  return kept("sessionStorage", JSON.stringify([login.id, agent, conversation]));
}

/**
 * @param {Place} place
 * @param {Prompt} prompt
 * @returns {Turn}
 */
export function newTurn(place, prompt) {
  const id = newId();
  const files = prompt.files.map(({ media_type, data }) => ({ media_type, data }));
  const content = files.length > 0 ? [prompt.text || [], files].flat() : prompt.text;
  const noted = { ...prompt, files: prompt.files.map((file) => ({ ...file, data: null })) };
  openTurnOf(place).write(JSON.stringify({ id, prompt: noted }));

  /** @param {AbortSignal} signal */
  async function start(signal) {
    while (!signal.aborted) {
      try {
        // With the same id, a second request joins the first.
        await api.start(place.agent, { id, conversation: place.conversation, prompt: content });
        return;
      } catch (error) {
        if (!Failure.of(error).outage) throw error;
      }
      await pause(RETRY_MS, signal);
    }
  }
  return { id, prompt, start };
}

/**
 * Give the turns that have ended, and the one that is under way or else how the last one ended.
 * @param {Place} place
 * @param {AbortSignal} signal
 * @returns {Promise<{
 *   messages: import("../server/shapes.js").Message[], open?: Turn, unsent?: string,
 *   last?: import("../server/shapes.js").RunState | null
 * }>}
 */
export async function loadConversation(place, signal) {
  const { login, agent, conversation } = place;
  /** @type {Turn | null} */
  const noted = JSON.parse(openTurnOf(place).read() ?? "null");
  const id =
    noted?.id ??
    (await api.runs({ agent, conversation, mine: "true", limit: 1 }, signal)).runs[0]?.id;
  const last = id ? await api.run(id, signal) : null;
  const messages = await api.history(agent, conversation, signal);
  if (!last || !isOpen(last)) {
    openTurnOf(place).write(null);
    return { messages, last, unsent: last ? undefined : noted?.prompt?.text };
  }
  // If it has ended since, the history may or may not have it.
  const now = await api.run(last.id, signal);
  if (!now || !isOpen(now)) return loadConversation(place, signal);
  if (noted) return { messages, open: noted };
  const text = login.operator && (await api.runContent(last.id, signal))?.runs.at(-1)?.prompt;
  return {
    messages,
    open: { id: last.id, prompt: text ? { kind: "prompt", text, files: [] } : undefined },
  };
}
