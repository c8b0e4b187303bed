/** What the browser keeps for the console. Where it refuses to, the console works on without. */

/**
 * @param {"sessionStorage" | "localStorage"} place
 * @param {string} name
 */
export function kept(place, name) {
  const key = `calfkit ${location.pathname} ${name}`;
  return {
    read() {
      try {
        return window[place].getItem(key);
      } catch {
        return null;
      }
    },
    /** @param {string | null} value */
    write(value) {
      try {
        if (value === null) window[place].removeItem(key);
        else window[place].setItem(key, value);
      } catch {
        // Storage is full or turned off.
      }
    },
  };
}
