/** One small plot, of bars or of lines. */

import { html } from "../parts/html.js";

/** @typedef {{ tone: string, values: (number | null)[] }} Series */

const HEIGHT = 40;

/**
 * @param {{
 *   series: Series[], as: "bars" | "lines", label: string, pointed?: number,
 *   onPoint: (bucket?: number) => void
 * }} props Bars are stacked.
 */
export function Plot({ series, as, label, pointed, onPoint }) {
  const count = series[0]?.values.length ?? 0;

  /** @param {PointerEvent} event */
  function point({ clientX, currentTarget }) {
    const { left, width } = /** @type {Element} */ (currentTarget).getBoundingClientRect();
    onPoint(Math.max(0, Math.min(count - 1, Math.floor(((clientX - left) / width) * count))));
  }

  return html`<svg
    class="plot"
    role="img"
    aria-label=${label}
    viewBox="0 0 ${count} ${HEIGHT}"
    preserveAspectRatio="none"
    onPointerMove=${point}
    onPointerLeave=${() => onPoint(undefined)}
  >
    ${pointed !== undefined && html`<rect class="pointed" x=${pointed} width="1" height=${HEIGHT} />`}
    ${as === "bars" ? bars(series, count) : lines(series)}
  </svg>`;
}

/**
 * @param {Series[]} series
 * @param {number} count
 */
function bars(series, count) {
  /** @type {(below: Series[], bucket: number) => number} */
  const sum = (below, bucket) => below.reduce((all, { values }) => all + (values[bucket] ?? 0), 0);
  const most = Math.max(...Array.from({ length: count }, (_, bucket) => sum(series, bucket)));
  return series.map(({ tone, values }, index) => {
    const shapes = values.map((value, bucket) => {
      if (!value) return "";
      const floor = HEIGHT * (1 - sum(series.slice(0, index), bucket) / most);
      return `M${bucket + 0.14} ${floor}v${-Math.max(1, (HEIGHT * value) / most)}h.72V${floor}z`;
    });
    return html`<path class="bars ${tone}" d=${shapes.join("")} />`;
  });
}

/** @param {Series[]} series */
function lines(series) {
  const most = Math.max(...series.flatMap(({ values }) => values.map((value) => value ?? 0))) || 1;
  return series.map(({ tone, values }) => {
    const points = values.map((value, bucket) => {
      if (value === null) return "";
      const place = `${bucket + 0.5} ${HEIGHT - 2 - ((HEIGHT - 4) * value) / most}`;
      // A point with no neighbour is a line of no length, which its round caps make a dot.
      return values[bucket - 1] == null ? `M${place}h0` : `L${place}`;
    });
    return html`<path class="line ${tone}" d=${points.join("")} />`;
  });
}
