/** A run's steps, nested and to scale. Only the rows near the window are in the page. */

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { refine } from "../parts/address.js";
import { classes, html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { compact, duration } from "../text/figures.js";
import { placeOf, ticksOf } from "./scale.js";
import { KINDS, remarkOn, toneOf, unfolded } from "./steps.js";

/**
 * @typedef {import("./steps.js").Step} Step
 * @typedef {import("./scale.js").Range} Range
 */

const ROW = 32;
const ROWS_DRAWN = 80;
const PAGE = 15;

/** @param {Step | undefined} step */
function select(step) {
  if (step) refine({ step: step.span.id });
}

/** @param {{ steps: Step[], selected?: Step, axis: Range }} props */
export function Timeline({ steps, selected, axis }) {
  const [folded, setFolded] = useState(/** @type {Set<string>} */ (new Set()));
  const [top, setTop] = useState(0);
  const rows = useMemo(() => unfolded(steps, folded), [steps, folded]);
  const scroller = useRef(/** @type {HTMLElement | null} */ (null));
  const at = selected ? rows.indexOf(selected) : -1;
  const first = Math.max(0, Math.min(Math.floor(top / ROW) - PAGE, rows.length - ROWS_DRAWN));

  useLayoutEffect(() => reveal(scroller.current, at), [selected?.span.id]);

  /** @param {Step} step */
  function toggle({ span }) {
    setFolded(folded.symmetricDifference(new Set([span.id])));
  }

  /** @param {KeyboardEvent} event */
  function onKeyDown(event) {
    const last = rows.length - 1;
    const moves = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + PAGE, PageUp: at - PAGE };
    const target = new Map(Object.entries({ ...moves, Home: 0, End: last })).get(event.key);
    const isFolded = folded.has(selected?.span.id ?? "");
    const canFold = Boolean(selected?.span.spans.length) && !isFolded;
    if (target !== undefined) select(rows[Math.max(0, Math.min(last, target))]);
    else if (!selected) return;
    else if (event.key === "ArrowLeft") canFold ? toggle(selected) : select(selected.parent);
    else if (event.key === "ArrowRight")
      isFolded ? toggle(selected) : canFold && select(rows[at + 1]);
    else if (event.key === "Escape") refine({ step: null });
    else return;
    event.preventDefault();
  }

  const ticks = ticksOf(axis);
  return html`<div class="timeline">
    <div class="step axis" aria-hidden="true">
      <span>Step</span><span class="number wide">Tokens</span><span class="number">Time</span>
      <span class="track">
        ${ticks.map(({ seconds, left }) => html`<span style=${{ left }}>${seconds ? duration(seconds) : 0}</span>`)}
      </span>
    </div>
    <div
      class="steps"
      role="tree"
      aria-label="Steps"
      aria-activedescendant=${at >= first && at < first + ROWS_DRAWN ? `step-${at}` : undefined}
      tabindex="0"
      ref=${scroller}
      style=${{ "--tick": ticks[1]?.left ?? "100%" }}
      onScroll=${(event) => setTop(event.currentTarget.scrollTop)}
      onKeyDown=${onKeyDown}
    >
      <div style=${{ height: `${rows.length * ROW}px`, paddingTop: `${first * ROW}px` }}>
        ${rows.slice(first, first + ROWS_DRAWN).map(
          (step, index) =>
            html`<${Row}
              key=${step.span.id}
              id="step-${first + index}"
              step=${step}
              axis=${axis}
              isSelected=${step === selected}
              isFolded=${folded.has(step.span.id)}
              onToggle=${() => toggle(step)}
            />`,
        )}
      </div>
    </div>
  </div>`;
}

/**
 * @param {HTMLElement | null} scroller
 * @param {number} row
 */
function reveal(scroller, row) {
  if (!scroller || row < 0) return;
  const least = (row + 1) * ROW - scroller.clientHeight;
  scroller.scrollTop = Math.min(row * ROW, Math.max(least, scroller.scrollTop));
  // The page may have to scroll too. The row may not be drawn yet, so its place stands in for it.
  const top = scroller.getBoundingClientRect().top + row * ROW - scroller.scrollTop;
  const covered = Number.parseFloat(getComputedStyle(scroller).scrollMarginBottom);
  const floor = innerHeight - covered;
  scrollBy(0, Math.min(top, Math.max(0, top + 2 * ROW - floor)));
}

/**
 * @param {{
 *   id: string, step: Step, axis: Range, isSelected: boolean, isFolded: boolean, onToggle: () => void
 * }} props
 */
function Row({ id, step, axis, isSelected, isFolded, onToggle }) {
  const { span, start, end } = step;
  const hasSteps = span.spans.length > 0;
  const bar = placeOf(step, axis);
  const wait = span.delay ? placeOf({ start: end, end: end + span.delay }, axis) : null;
  return html`<div
    id=${id}
    class="step ${toneOf(step)}"
    role="treeitem"
    aria-level=${step.depth + 1}
    aria-posinset=${step.position}
    aria-setsize=${step.siblings}
    aria-selected=${isSelected}
    aria-expanded=${hasSteps ? !isFolded : undefined}
    onClick=${() => select(step)}
  >
    <span class="step-name" style=${{ "--depth": Math.min(step.depth, 10) }}>
      <span class="fold" onClick=${hasSteps ? onToggle : undefined}>
        ${hasSteps && html`<${Icon} name="right" />`}
      </span>
      <${Icon} name=${KINDS[span.kind].icon} />
      <span class="clipped">
        <bdi>${KINDS[span.kind].title(span)}</bdi> <span class="remark">${remarkOn(step)}</span>
      </span>
    </span>
    <span class="number muted wide">${span.usage?.total_tokens ? compact(span.usage.total_tokens) : ""}</span>
    <span class="number muted">${span.seconds === 0 ? "" : duration(end - start)}</span>
    <span class="track">
      ${wait && html`<span class="bar waiting" style=${wait} />`}
      ${bar && html`<span class=${classes("bar", step.isOpen && "open")} style=${bar} />`}
    </span>
  </div>`;
}
