/** What each kind of node and edge is called, and looks like. */

/** @type {Record<import("../server/shapes.js").MeshNode["kind"], { name: string, icon: import("../parts/icon.js").IconName }>} */
export const NODE_KINDS = {
  agent: { name: "Agent", icon: "agent" },
  node: { name: "Custom node", icon: "node" },
  tool: { name: "Tool", icon: "tool" },
  toolbox: { name: "Toolbox", icon: "toolbox" },
  consumer: { name: "Consumer", icon: "letter" },
  schedule: { name: "Schedule", icon: "clock" },
};

export const EDGE_KINDS = {
  call: { from: "Calls", to: "Called by" },
  consult: { from: "Consults", to: "Consulted by" },
  handoff: { from: "Hands off to", to: "Takes over from" },
  starts: { from: "Starts", to: "Started by" },
  feeds: { from: "Publishes to", to: "Subscribes to" },
};
