/** The routes that the console uses. */

import { get, post, remove, unlessMissing } from "./request.js";

/**
 * @import * as S from "./shapes.js"
 * @typedef {import("../parts/address.js").Query} Query
 */

const APPROVALS_LISTED = 200;

/** @type {(signal: AbortSignal) => Promise<S.Login>} */
export const login = (signal) => get(["me"], {}, signal);

/** @type {(signal: AbortSignal) => Promise<S.Agent[]>} */
export const agents = async (signal) => (await get(["agents"], {}, signal)).agents;

/** @type {(signal: AbortSignal) => Promise<S.Mesh>} */
export const mesh = (signal) => get(["mesh"], {}, signal);

/** @type {(query: Query, signal: AbortSignal) => Promise<{ runs: S.RunRow[], next: string | null }>} */
export const runs = (query, signal) => get(["runs"], query, signal);

/** @type {(query: Query, signal: AbortSignal) => Promise<S.Stats>} */
export const stats = (query, signal) => get(["stats"], query, signal);

/** @type {(query: Query, signal: AbortSignal) => Promise<S.Resumable>} */
export const resumable = (query, signal) => get(["resumable"], query, signal);

/** @type {(runs: object[]) => Promise<S.Resumed>} */
export const resumeAll = (runs) => post(["resumable"], { runs });

/** @type {(agent: string, request: { id: string, conversation: string, prompt: unknown }) => Promise<unknown>} */
export const start = (agent, request) => post(["agents", agent, "runs"], request);

/** @type {(id: string, signal: AbortSignal) => Promise<S.RunState | null>} */
export const run = (id, signal) => get(["runs", id], {}, signal).catch(unlessMissing);

/** @type {(id: string) => Promise<unknown>} */
export const cancel = (id) => post(["runs", id, "cancel"]);

/** @type {(id: string) => Promise<unknown>} */
export const resume = (id) => post(["runs", id, "resume"]);

/** @type {(id: string, signal: AbortSignal) => Promise<S.Timeline | null>} */
export const timeline = (id, signal) =>
  get(["runs", id, "timeline"], {}, signal).catch(unlessMissing);

/** @type {(id: string, signal: AbortSignal) => Promise<S.RunContent | null>} */
export const runContent = (id, signal) =>
  get(["runs", id, "timeline", "content"], {}, signal).catch(unlessMissing);

/** @type {(id: string, span: string, signal: AbortSignal) => Promise<S.StepContent>} */
export const stepContent = (id, span, signal) =>
  get(["runs", id, "timeline", "content", span], {}, signal);

/** @type {(signal: AbortSignal) => Promise<S.Inbox>} */
export const approvals = (signal) => get(["approvals"], { limit: APPROVALS_LISTED }, signal);

/** @type {(id: string, signal?: AbortSignal) => Promise<{ pending?: S.Approval, settled?: S.Settled }>} */
export const approval = async (id, signal) =>
  (await get(["approvals", id], {}, signal).catch(unlessMissing)) ?? {};

/** @type {(id: string, verdict: S.Verdict) => Promise<S.Settled>} */
export const decide = (id, verdict) => post(["approvals", id], verdict);

/** @type {(agent: string, id: string, signal: AbortSignal) => Promise<S.Message[]>} */
export const history = async (agent, id, signal) =>
  (await get(["agents", agent, "conversations", id], {}, signal)).messages;

/** @type {(agent: string, id: string) => Promise<unknown>} */
export const erase = (agent, id) => remove(["agents", agent, "conversations", id]);

/** @type {(query: Query, signal: AbortSignal) => Promise<{ letters: S.LetterRow[], total: number, next: string | null }>} */
export const deadLetters = (query, signal) => get(["deadletters"], query, signal);

/** @type {(id: string, signal: AbortSignal) => Promise<S.Letter>} */
export const deadLetter = (id, signal) => get(["deadletters", id], {}, signal);

/** @type {(id: string) => Promise<unknown>} */
export const replay = (id) => post(["deadletters", id, "replay"]);
