/** The views, and who may use each. */

import { Approvals } from "../approvals/view.js";
import { Chat } from "../chat/view.js";
import { DeadLetter } from "../deadletters/letter.js";
import { DeadLetters } from "../deadletters/view.js";
import { Mesh } from "../mesh/view.js";
import { Run } from "../run/view.js";
import { Runs } from "../runs/view.js";

/**
 * @typedef {object} ViewProps
 * @property {string[]} path What follows the view's own name in the address.
 * @property {Record<string, string | undefined>} query
 * @property {import("../server/shapes.js").Login} login
 * @property {import("../server/live.js").Live<import("../server/shapes.js").Inbox | null>} approvals
 *
 * @typedef {object} View
 * @property {string} path
 * @property {string} name
 * @property {import("../parts/icon.js").IconName} icon
 * @property {import("preact").FunctionComponent<ViewProps>} main
 * @property {import("preact").FunctionComponent<ViewProps>} [item] For an address with an id.
 * @property {boolean} [isForAll]
 */

/** @type {View[]} */
const VIEWS = [
  { path: "mesh", name: "Mesh", icon: "mesh", main: Mesh },
  { path: "runs", name: "Runs", icon: "runs", main: Runs, item: Run, isForAll: true },
  { path: "approvals", name: "Approvals", icon: "approval", main: Approvals },
  { path: "chat", name: "Chat", icon: "chat", main: Chat, isForAll: true },
  {
    path: "deadletters",
    name: "Dead letters",
    icon: "letter",
    main: DeadLetters,
    item: DeadLetter,
  },
];

/** @param {import("../server/shapes.js").Login} login */
export function viewsFor(login) {
  return VIEWS.filter((view) => login.operator || view.isForAll);
}
