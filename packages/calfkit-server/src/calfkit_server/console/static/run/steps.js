/** A timeline's spans as the rows that are drawn, and the words for each. */

import { duration, secondsOf } from "../text/figures.js";

/**
 * @typedef {import("../server/shapes.js").Span} Span
 * @typedef {object} Step
 * @property {Span} span
 * @property {Step} [parent]
 * @property {number} depth
 * @property {number} position Among its siblings, from 1.
 * @property {number} siblings
 * @property {number} start Seconds since the first run of the chain began.
 * @property {number} end
 * @property {boolean} isOpen Whether it is still under way.
 */

/** @type {Record<Span["kind"], { icon: import("../parts/icon.js").IconName, title: (span: Span) => string }>} */
export const KINDS = {
  agent: { icon: "agent", title: ({ name }) => name },
  turn: { icon: "turn", title: ({ name }) => `Model turn ${name}` },
  step: { icon: "node", title: ({ name }) => `Step ${name}`.trim() },
  call: { icon: "tool", title: ({ name }) => name },
  consult: { icon: "chat", title: ({ name }) => `Consult ${name}` },
  handoff: { icon: "handoff", title: ({ name }) => `Handoff to ${name}` },
  approval: { icon: "approval", title: () => "Approval" },
  retry: {
    icon: "retry",
    title: ({ attempts }) => (attempts ? `Attempt ${attempts} failed` : "Held back"),
  },
  queue: { icon: "clock", title: () => "Wait for its turn" },
  sleep: { icon: "moon", title: ({ seconds }) => `Sleep for ${duration(seconds)}` },
  defer: { icon: "letter", title: () => "Wait for an outside answer" },
  fault: { icon: "alert", title: () => "Failed" },
  resume: { icon: "resume", title: () => "Resumed" },
};

/**
 * @param {import("../server/shapes.js").Timeline} timeline
 * @returns {Step[]} Each step is followed by those within it.
 */
export function stepsOf({ runs }) {
  /** @type {Step[]} */
  const steps = [];
  for (const run of runs) {
    const offset = secondsOf((runs[0] ?? run).started_at, run.started_at);
    /** @type {(spans: Span[], parent?: Step) => void} */
    const add = (spans, parent) => {
      for (const [index, span] of spans.entries()) {
        const start = offset + span.start;
        const length = span.seconds === null ? run.seconds - span.start : span.seconds;
        const step = {
          span,
          parent,
          depth: parent ? parent.depth + 1 : 0,
          position: index + 1,
          siblings: spans.length,
          start,
          end: start + Math.max(0, length),
          isOpen: span.seconds === null && run.ended_at === null,
        };
        steps.push(step);
        add(span.spans, step);
      }
    };
    add(run.spans);
  }
  return steps;
}

/**
 * @param {Step[]} steps
 * @param {Set<string>} folded
 */
export function unfolded(steps, folded) {
  let hiddenBelow = Number.POSITIVE_INFINITY;
  return steps.filter(({ span, depth }) => {
    if (depth > hiddenBelow) return false;
    hiddenBelow = folded.has(span.id) ? depth : Number.POSITIVE_INFINITY;
    return true;
  });
}

/**
 * How a step went, where that is not simply well.
 * @param {Step} step
 */
export function remarkOn({ span: { kind, outcome, by, delay, attempts }, isOpen }) {
  if (kind === "retry") return delay ? `again in ${duration(delay)}` : "";
  if (kind === "approval" && !outcome) return isOpen ? "pending" : "not decided";
  if (outcome && outcome !== "success") return by ? `${outcome} by ${by}` : outcome;
  return attempts > 1 ? `${attempts} attempts` : "";
}

/** @param {Step} step */
export function toneOf({ span: { kind, outcome } }) {
  if (outcome === "failed" || kind === "fault" || kind === "retry") return "failed";
  if (outcome === "denied" || outcome === "cancelled") return "cancelled";
  if (kind === "turn" || kind === "step") return "accent";
  if (kind === "call") return "tool";
  return ["approval", "queue", "sleep", "defer"].includes(kind) ? "waiting" : "pale";
}
