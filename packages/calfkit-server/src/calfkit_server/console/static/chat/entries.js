/** What a conversation shows, from its history and from the events of a turn. */

/**
 * @import * as S from "../server/shapes.js"
 * @import { Attachment } from "../text/files.js"
 *
 * @typedef {{ kind: "prompt", text: string, files: Attachment[] }} Prompt
 * @typedef {object} Call
 * @property {"call"} kind
 * @property {string | null} id
 * @property {string} name
 * @property {unknown} args
 * @property {string} [within] The consulted agent that made it.
 * @property {string | null} [outcome]
 * @property {string | null} [result]
 * @typedef {Prompt | Call
 *   | { kind: "text", text: string }
 *   | { kind: "note", icon: import("../parts/icon.js").IconName, text: string }
 *   | { kind: "approval", approval: S.Approval }} Entry
 *
 * @typedef {object} Progress How far a turn has come.
 * @property {Entry[]} entries
 * @property {S.Status} status
 * @property {S.Approval[]} pending
 * @property {S.RunFile[]} [files]
 * @property {S.RunError | null} [error]
 * @property {S.Usage} [usage]
 */

import { keyOf } from "../approvals/card.js";
import { duration } from "../text/figures.js";

/** @type {Progress} */
export const BEGUN = { entries: [], status: "running", pending: [] };

/** @param {{ status: S.Status }} run */
export function isOpen({ status }) {
  return status === "running" || status === "waiting";
}

/** @param {S.Message[]} messages */
export function entriesOf(messages) {
  /** @type {Entry[]} */
  let entries = [];
  for (const { role, text, files, tool_calls, tool_call_id, outcome } of messages) {
    if (role === "user") {
      entries.push({
        kind: "prompt",
        text,
        files: files.map((media_type) => ({ media_type, data: null })),
      });
    } else if (role === "tool") {
      entries = answered(entries, { id: tool_call_id }, outcome ?? "failed", text);
    } else if (role === "assistant") {
      if (text.trim()) entries.push({ kind: "text", text });
      for (const call of tool_calls) entries.push({ kind: "call", ...call });
    }
  }
  return entries;
}

/**
 * @param {Progress} progress
 * @param {S.RunEvent} event
 * @returns {Progress}
 */
export function advanced(progress, event) {
  switch (event.type) {
    case "waiting": {
      const shown = progress.entries.flatMap((e) =>
        e.kind === "approval" ? [keyOf(e.approval)] : [],
      );
      const fresh = event.approvals.filter((approval) => !shown.includes(keyOf(approval)));
      const cards = fresh.map((approval) => /** @type {Entry} */ ({ kind: "approval", approval }));
      return {
        entries: [...progress.entries, ...cards],
        status: "waiting",
        pending: event.approvals,
      };
    }
    case "running":
      return { ...BEGUN, entries: progress.entries };
    case "completed":
      return { ...progress, ...event, status: "completed", pending: [] };
    case "failed":
      return { ...progress, ...event, pending: [] };
    default:
      return { ...progress, entries: extended(progress.entries, event) };
  }
}

/**
 * @param {Entry[]} entries
 * @param {S.RunEvent} event
 * @returns {Entry[]}
 */
function extended(entries, event) {
  const within = "depth" in event && event.depth > 0 ? event.agent : undefined;
  const last = entries.at(-1);
  switch (event.type) {
    case "text":
      if (last?.kind === "text") return entries.with(-1, { ...last, text: last.text + event.text });
      return [...entries, { kind: "text", text: event.text }];
    case "tool_call":
      return [
        ...entries,
        { kind: "call", id: event.call_id, name: event.name, args: event.args, within },
      ];
    case "tool_result":
      return answered(entries, { id: event.call_id, within }, event.outcome, event.result);
    case "handoff":
      return [
        ...entries,
        { kind: "note", icon: "handoff", text: `${event.agent} handed off to ${event.target}` },
      ];
    case "retry": {
      const text = `Trying again in ${duration(event.delay)}. ${event.reason ?? ""}`;
      return [...entries, { kind: "note", icon: "retry", text }];
    }
    default:
      return entries;
  }
}

/**
 * A model may use a call's id again, so a result goes to the latest.
 * @param {Entry[]} entries
 * @param {Pick<Call, "id" | "within">} call
 * @param {string} outcome
 * @param {string | null} result
 */
function answered(entries, { id, within }, outcome, result) {
  const call = entries.findLast((e) => e.kind === "call" && e.id === id && e.within === within);
  return entries.map((entry) => (entry === call ? { ...entry, outcome, result } : entry));
}
