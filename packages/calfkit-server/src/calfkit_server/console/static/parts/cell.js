/** A value that lives outside any component, and redraws those that use it. */

import { useLayoutEffect, useState } from "preact/hooks";

/** @template T */
export class Cell {
  /** @type {Set<() => void>} */
  #listeners = new Set();

  /** @param {T} value */
  constructor(value) {
    this.value = value;
  }

  /** @param {T} value */
  set(value) {
    this.value = value;
    for (const listener of this.#listeners) listener();
  }

  /** @param {() => void} listener */
  subscribe(listener) {
    this.#listeners.add(listener);
    return () => void this.#listeners.delete(listener);
  }
}

/**
 * @template T
 * @param {Cell<T>} cell
 */
export function useCell(cell) {
  const [, remember] = useState(cell.value);
  useLayoutEffect(() => {
    remember(cell.value);
    return cell.subscribe(() => remember(cell.value));
  }, [cell]);
  return cell.value;
}
