/** What is away, going by the last try of each thing that is being loaded. */

import { Cell } from "../parts/cell.js";

/** @type {Map<object, import("./request.js").Outage>} */
const seen = new Map();

export const outage = new Cell(
  /** @type {import("./request.js").Outage | undefined} */ (undefined),
);

/**
 * One request's success does not end another's outage: the server can give some answers with no
 * broker.
 * @param {object} witness
 * @param {import("./request.js").Outage} [what]
 */
export function reportOutage(witness, what) {
  if (what) seen.set(witness, what);
  else seen.delete(witness);
  outage.set(what ?? [...seen.values()].at(-1));
}
