import { link, refine } from "../parts/address.js";
import { html } from "../parts/html.js";
import { Facts, Labelled } from "../parts/page.js";
import { Panel } from "../parts/panel.js";
import { Ago } from "../parts/time.js";
import { counted, duration, whole } from "../text/figures.js";
import { EDGE_KINDS, NODE_KINDS } from "./kinds.js";

/**
 * @typedef {import("../server/shapes.js").Mesh} Mesh
 * @typedef {import("../server/shapes.js").MeshNode} MeshNode
 */

/** @param {{ node: MeshNode, mesh: Mesh }} props */
export function NodeDetails({ node, mesh }) {
  const { schedule } = node;
  const facts = {
    Kind: NODE_KINDS[node.kind].name,
    Replicas: node.replicas || "None",
    Lag: node.lag === null ? null : counted(node.lag, "record"),
    Cron: schedule?.cron && html`<code>${schedule.cron}</code> ${schedule.timezone}`,
    Every: schedule?.every && duration(schedule.every),
    "Next run": schedule?.next_tick && html`<${Ago} at=${schedule.next_tick} />`,
  };
  return html`<${Panel} title=${node.name} onClose=${() => refine({ node: null })}>
    ${node.description && html`<p class="words muted">${node.description}</p>`}
    <${Facts} of=${facts} />
    ${
      node.tools.length > 0 &&
      html`<${Labelled} title="Tools">
        <ul class="chips">${node.tools.map((name) => html`<li><code>${name}</code></li>`)}</ul>
      <//>`
    }
    ${[...neighbours(node, mesh)].map(
      ([title, group]) =>
        html`<${Labelled} title=${title}>
          <ul class="neighbours">
            ${group.map(
              ({ other, calls }) =>
                html`<li>
                  <a class="clipped" href=${link(["mesh"], { node: other?.id })}>${other?.name}</a>
                  ${calls > 0 && html`<span class="muted small">${whole(calls)} in the last hour</span>`}
                </li>`,
            )}
          </ul>
        <//>`,
    )}
    ${
      node.kind === "agent" &&
      html`<div class="row">
        <a class="button" href=${link(["runs"], { agent: node.name })}>See its runs</a>
        ${node.replicas > 0 && html`<a class="button" href=${link(["chat", node.name])}>Chat with it</a>`}
      </div>`
    }
  <//>`;
}

/**
 * @param {MeshNode} node
 * @param {Mesh} mesh
 */
function neighbours({ id }, { nodes, edges }) {
  const found = edges
    .filter(({ source, target }) => source === id || target === id)
    .map(({ source, target, kind, calls }) => ({
      title: EDGE_KINDS[kind][source === id ? "from" : "to"],
      other: nodes.find((node) => node.id === (source === id ? target : source)),
      calls,
    }));
  return Map.groupBy(found, ({ title }) => title);
}
