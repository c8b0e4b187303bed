import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { link } from "../parts/address.js";
import { classes, html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { compact, counted } from "../text/figures.js";
import { EDGE_KINDS, NODE_KINDS } from "./kinds.js";
import { layOut, NODE } from "./layout.js";

// Any smaller and the names cannot be read, so then it scrolls.
const LEAST_ZOOM = 0.68;

function useWidth() {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const [width, setWidth] = useState(Number.POSITIVE_INFINITY);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => entry && setWidth(entry.contentRect.width));
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return { element, width };
}

/** @param {{ mesh: import("../server/shapes.js").Mesh, selected?: string }} props */
export function Graph({ mesh, selected }) {
  const { width, height, nodes, edges } = useMemo(() => layOut(mesh.nodes, mesh.edges), [mesh]);
  /** @param {import("../server/shapes.js").MeshEdge} edge */
  const isLit = (edge) => edge.source === selected || edge.target === selected;
  const near = new Set(mesh.edges.filter(isLit).flatMap((edge) => [edge.source, edge.target]));
  const drawn = Object.entries(EDGE_KINDS).filter(([kind]) =>
    mesh.edges.some((e) => e.kind === kind),
  );
  const room = useWidth();
  const zoom = Math.max(LEAST_ZOOM, Math.min(1, (room.width - 1) / width));

  return html`<section class="card graph" aria-label="Who calls whom" ref=${room.element}>
    <div class="graph-scroll">
      <div class="graph-sheet" style=${{ width: `${width}px`, height: `${height}px`, zoom }}>
        <svg width=${width} height=${height} aria-hidden="true">
          <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8"
            markerUnits="userSpaceOnUse" orient="auto-start-reverse">
            <path d="M0 .5 8 4 0 7.5z" />
          </marker>
          ${edges.map(
            ({ edge, path, isBackward }) =>
              html`<path
                class=${classes("edge", edge.kind, selected && (isLit(edge) ? "lit" : "dimmed"))}
                d=${path}
                ...${{ [isBackward ? "marker-start" : "marker-end"]: "url(#arrow)" }}
              />`,
          )}
        </svg>
        ${nodes.map(
          (placed) =>
            html`<${Box}
              key=${placed.node.id}
              ...${placed}
              isSelected=${placed.node.id === selected}
              isNear=${near.has(placed.node.id)}
            />`,
        )}
      </div>
    </div>
    <ul class="legend">
      ${drawn.map(
        ([kind, { from }]) =>
          html`<li>
            <svg width="24" height="6" aria-hidden="true"><path class="edge ${kind}" d="M0 3h24" /></svg>
            ${from}
          </li>`,
      )}
    </ul>
  </section>`;
}

/**
 * @param {{
 *   node: import("../server/shapes.js").MeshNode, x: number, y: number, isSelected: boolean,
 *   isNear: boolean
 * }} props
 */
function Box({ node, x, y, isSelected, isNear }) {
  const place = {
    left: `${x}px`,
    top: `${y}px`,
    width: `${NODE.width}px`,
    height: `${NODE.height}px`,
  };
  return html`<a
    class=${classes("box", node.kind, !node.replicas && "unserved", isNear && "near")}
    href=${link(["mesh"], { node: isSelected ? null : node.id })}
    aria-current=${isSelected || undefined}
    title="${NODE_KINDS[node.kind].name} ${node.name}"
    style=${place}
  >
    <span class="emblem"><${Icon} name=${NODE_KINDS[node.kind].icon} /></span>
    <span class="box-text">
      <strong class="clipped">${node.name}</strong>
      <span class="clipped small">
        ${node.replicas ? counted(node.replicas, "replica") : "Not served"}
        ${Boolean(node.lag) && html` · <span class="lag">lag ${compact(node.lag)}</span>`}
      </span>
    </span>
  </a>`;
}
