/** The mesh: its nodes, who calls whom, and what is called but not served. */

import { link } from "../parts/address.js";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { Callout, Page } from "../parts/page.js";
import { Empty, whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { counted, whole } from "../text/figures.js";
import { NodeDetails } from "./details.js";
import { Graph } from "./graph.js";
import { NODE_KINDS } from "./kinds.js";

/** @typedef {import("../server/shapes.js").MeshNode} MeshNode */

/** @param {import("../shell/views.js").ViewProps} props */
export function Mesh({ query }) {
  const live = useLive(api.mesh, [], 3000);
  const namespace = live.data?.namespace;
  return html`<${Page}
    title="Mesh"
    about=${census(live.data?.nodes ?? []) || "Who calls whom."}
    beside=${namespace && html`<span class="badge">Namespace ${namespace}</span>`}
  >
    ${whenLoaded(live, "the mesh", (mesh) => {
      if (mesh.nodes.length === 0) {
        return html`<${Empty} icon="mesh" title="No worker is running">
          <p>Start one with <code>ck run</code>, and its agents and tools will appear here.</p>
        <//>`;
      }
      const node = mesh.nodes.find(({ id }) => id === query.node);
      return html`
        <${Unserved} nodes=${mesh.nodes.filter(({ replicas }) => replicas === 0)} />
        <div class="beside">
          <div class="stack">
            <${Graph} mesh=${mesh} selected=${node?.id} />
            <${NodeTable} nodes=${mesh.nodes} selected=${node} />
          </div>
          ${node && html`<${NodeDetails} node=${node} mesh=${mesh} />`}
        </div>
      `;
    })}
  <//>`;
}

/** @param {MeshNode[]} nodes */
function census(nodes) {
  const kinds = Map.groupBy(inOrder(nodes), ({ kind }) => NODE_KINDS[kind].name.toLowerCase());
  return [...kinds].map(([name, found]) => counted(found.length, name)).join(" · ");
}

/** @param {MeshNode[]} nodes */
function inOrder(nodes) {
  const kinds = Object.keys(NODE_KINDS);
  return nodes.toSorted(
    (a, b) => kinds.indexOf(a.kind) - kinds.indexOf(b.kind) || a.name.localeCompare(b.name),
  );
}

/** @param {{ nodes: MeshNode[] }} props */
function Unserved({ nodes }) {
  if (nodes.length === 0) return null;
  const names = nodes.map(({ name, lag }) =>
    lag ? `${name} (${counted(lag, "call")} waiting)` : name,
  );
  return html`<${Callout} tone="waiting" icon="alert" title="Called but not served: ${names.join(", ")}">
    <p>Calls wait until a worker serves that name.</p>
  <//>`;
}

/** @param {{ nodes: MeshNode[], selected?: MeshNode }} props */
function NodeTable({ nodes, selected }) {
  return html`<div class="card">
    <table class="list" aria-label="Nodes">
      <thead>
        <tr>
          <th>Name</th>
          <th class="w-s optional">Kind</th>
          <th class="w-half wide">Description</th>
          <th class="w-s number">Replicas</th>
          <th class="w-xs number">Lag</th>
        </tr>
      </thead>
      <tbody>
        ${inOrder(nodes).map(
          (node) =>
            html`<tr key=${node.id} aria-current=${node === selected || undefined}>
              <td>
                <a class="row-link" href=${link(["mesh"], { node: node.id })}>
                  <${Icon} name=${NODE_KINDS[node.kind].icon} />${node.name}
                </a>
              </td>
              <td class="muted optional">${NODE_KINDS[node.kind].name}</td>
              <td class="muted wide">${node.description}</td>
              <td class="number">${node.replicas || html`<span class="badge failed">None</span>`}</td>
              <td class="number">${whole(node.lag)}</td>
            </tr>`,
        )}
      </tbody>
    </table>
  </div>`;
}
