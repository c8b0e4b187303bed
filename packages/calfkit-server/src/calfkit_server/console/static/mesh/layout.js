/** Where a graph's nodes and edges go: callers on the left, in layers, with few crossings. */

/**
 * @typedef {import("../server/shapes.js").MeshNode} MeshNode
 * @typedef {import("../server/shapes.js").MeshEdge} MeshEdge
 * @typedef {{ node?: MeshNode, layer: number, y: number, before: Slot[], after: Slot[] }} Slot
 *   A node's place, or one kept free for an edge that passes through its layer.
 * @typedef {{ edge: MeshEdge, slots: Slot[], isBackward: boolean }} Route
 */

export const NODE = { width: 184, height: 54 };
const MARGIN = 24;
const COLUMN_GAP = 76;
const ROW_GAP = 14;
const SWEEPS = 4;

/**
 * @param {MeshNode[]} nodes
 * @param {MeshEdge[]} edges
 */
export function layOut(nodes, edges) {
  const between = edges.filter((edge) => edge.source !== edge.target);
  const slots = inLayers(nodes, between);
  /** @type {Slot[][]} */
  const layers = [];
  for (const slot of slots.values()) add(layers, slot);
  const routes = between.flatMap((edge) => route(edge, slots, layers));
  arrange(layers);
  const bottom = Math.max(...layers.flat().map((slot) => slot.y + heightOf(slot) / 2));
  return {
    width: leftOf(layers.length) - COLUMN_GAP + MARGIN,
    height: bottom + MARGIN,
    nodes: layers.flat().flatMap(({ node, layer, y }) => {
      return node ? [{ node, x: leftOf(layer), y: y - NODE.height / 2 }] : [];
    }),
    edges: routes.map((found) => ({ ...found, path: pathOf(found, routes) })),
  };
}

/**
 * A node lies one layer past its furthest caller. An edge that closes a circle does not count.
 * @param {MeshNode[]} nodes
 * @param {MeshEdge[]} edges
 * @returns {Map<string, Slot>}
 */
function inLayers(nodes, edges) {
  const from = Map.groupBy(edges, (edge) => edge.source);
  const called = new Set(edges.map((edge) => edge.target));
  const seen = new Set();
  /** @type {string[]} */
  const order = [];
  /** @param {string} id */
  function visit(id) {
    if (seen.has(id)) return;
    seen.add(id);
    for (const edge of from.get(id) ?? []) visit(edge.target);
    order.unshift(id);
  }
  const reach = (/** @type {MeshNode} */ node) => from.get(node.id)?.length ?? 0;
  for (const { id } of nodes) if (!called.has(id)) visit(id);
  for (const { id } of nodes.toSorted((a, b) => reach(b) - reach(a))) visit(id);

  /** @type {Map<string, number>} */
  const depths = new Map();
  const placed = new Set();
  for (const id of order) {
    placed.add(id);
    for (const { target } of from.get(id) ?? []) {
      const depth = Math.max(depths.get(target) ?? 0, (depths.get(id) ?? 0) + 1);
      if (!placed.has(target)) depths.set(target, depth);
    }
  }
  const last = Math.max(0, ...depths.values());
  return new Map(
    nodes.map((node) => {
      const layer = depths.get(node.id) ?? (node.kind.startsWith("tool") ? last : 0);
      return [node.id, { node, layer, y: 0, before: [], after: [] }];
    }),
  );
}

/**
 * @param {Slot[][]} layers
 * @param {Slot} slot
 */
function add(layers, slot) {
  const layer = layers[slot.layer] ?? [];
  layers[slot.layer] = layer;
  layer.push(slot);
  return slot;
}

/**
 * @param {MeshEdge} edge
 * @param {Map<string, Slot>} slots
 * @param {Slot[][]} layers
 * @returns {Route[]}
 */
function route(edge, slots, layers) {
  const [source, target] = [slots.get(edge.source), slots.get(edge.target)];
  if (!source || !target) return [];
  const isBackward = source.layer > target.layer;
  const [first, last] = isBackward ? [target, source] : [source, target];
  const passed = [first];
  for (let previous = first; previous !== last; ) {
    const layer = previous.layer + 1;
    const next = layer >= last.layer ? last : add(layers, { layer, y: 0, before: [], after: [] });
    previous.after.push(next);
    next.before.push(previous);
    passed.push(next);
    previous = next;
  }
  return [{ edge, slots: passed, isBackward }];
}

/** @param {Slot[][]} layers */
function arrange(layers) {
  for (const layer of layers) stack(layer, () => 0);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const layer of layers) stack(layer, (slot) => middleOf(slot.before) ?? slot.y);
    for (const layer of layers.toReversed()) {
      stack(layer, (slot) => middleOf(slot.after) ?? middleOf(slot.before) ?? slot.y);
    }
  }
  const top = Math.min(...layers.flat().map((slot) => slot.y - heightOf(slot) / 2));
  for (const slot of layers.flat()) slot.y = Math.round(slot.y + MARGIN - top);
}

/**
 * Put each slot as near to where it is wanted as its neighbours allow.
 * @param {Slot[]} layer
 * @param {(slot: Slot) => number} wanted
 */
function stack(layer, wanted) {
  layer.sort((a, b) => wanted(a) - wanted(b));
  /** @type {{ slots: Slot[], top: number, height: number }[]} */
  const piles = [];
  for (const slot of layer) {
    const height = heightOf(slot) + ROW_GAP;
    let pile = { slots: [slot], top: wanted(slot) - height / 2, height };
    for (
      let above = piles.at(-1);
      above && above.top + above.height > pile.top;
      above = piles.at(-1)
    ) {
      const slots = [...above.slots, ...pile.slots];
      const pull = above.top * above.slots.length + (pile.top - above.height) * pile.slots.length;
      pile = { slots, top: pull / slots.length, height: above.height + pile.height };
      piles.pop();
    }
    piles.push(pile);
  }
  for (let { slots, top } of piles) {
    for (const slot of slots) {
      slot.y = top + (heightOf(slot) + ROW_GAP) / 2;
      top += heightOf(slot) + ROW_GAP;
    }
  }
}

/**
 * @param {Route} found
 * @param {Route[]} routes
 */
function pathOf(found, routes) {
  let path = "";
  let last = { x: 0, y: 0 };
  for (const [index, slot] of found.slots.entries()) {
    const x = leftOf(slot.layer);
    const y = slot.node ? portOf(found, index === 0 ? 0 : -1, routes) : slot.y;
    const bend = (last.x + x) / 2;
    path += index === 0 ? `M${x + NODE.width} ${y}` : `C${bend} ${last.y} ${bend} ${y} ${x} ${y}`;
    if (!slot.node) path += `h${NODE.width}`;
    last = { x: x + NODE.width, y };
  }
  return path;
}

/**
 * The edges on one side of a node are spread along it, in the order in which they fan out.
 * @param {Route} found
 * @param {0 | -1} end
 * @param {Route[]} routes
 */
function portOf(found, end, routes) {
  const slot = found.slots.at(end);
  const heading = (/** @type {Route} */ { slots }) => slots.at(end === 0 ? 1 : -2)?.y ?? 0;
  const sharing = routes.filter(({ slots }) => slots.at(end) === slot);
  sharing.sort((a, b) => heading(a) - heading(b));
  const spacing = Math.min(10, (NODE.height - 16) / sharing.length);
  return (slot?.y ?? 0) + (sharing.indexOf(found) - (sharing.length - 1) / 2) * spacing;
}

/** @param {Slot[]} slots */
function middleOf(slots) {
  return slots.length ? slots.reduce((sum, slot) => sum + slot.y, 0) / slots.length : undefined;
}

/** @param {Slot} slot */
function heightOf(slot) {
  return slot.node ? NODE.height : 0;
}

/** @param {number} layer */
function leftOf(layer) {
  return MARGIN + layer * (NODE.width + COLUMN_GAP);
}
