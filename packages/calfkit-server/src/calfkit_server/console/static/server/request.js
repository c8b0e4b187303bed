/** Every request to the server goes through here. */

import { encoded } from "../parts/address.js";
import { Cell } from "../parts/cell.js";
import { parseJson } from "../text/json.js";
import { noteClock } from "./clock.js";
import { token } from "./token.js";

/**
 * @typedef {(string | number)[]} Path The segments after `api/`.
 * @typedef {"server" | "broker"} Outage Which of the two is away.
 */

const PATIENCE_MS = 45_000;

/** Counts the times that the server has refused the login. */
export const rejections = new Cell(0);

export class Failure extends Error {
  /**
   * @param {string} message
   * @param {{ status?: number, outage?: Outage }} about
   */
  constructor(message, { status, outage }) {
    super(message);
    this.status = status;
    this.outage = outage;
  }

  /**
   * @param {{ code: string, message: string }} error As the server gave it.
   * @param {number} [status]
   */
  static told({ code, message }, status) {
    const outage = code === "broker_unavailable" ? "broker" : undefined;
    return new Failure(message, { status, outage });
  }

  /** @param {unknown} error Anything but a `Failure` is the network's. */
  static of(error) {
    if (error instanceof Failure) return error;
    return new Failure("The server cannot be reached.", { outage: "server" });
  }
}

/**
 * @param {Path} path
 * @param {RequestInit & { query?: import("../parts/address.js").Query }} options
 */
export async function request(path, { query, ...options }) {
  const headers = new Headers(options.headers);
  if (token.value && /[^ -~]/.test(token.value)) {
    throw new Failure("A token has only ASCII characters.", { status: 401 });
  }
  if (token.value) headers.set("authorization", `Bearer ${token.value}`);
  // A browser would drop such an id from the path.
  const id = path.find((segment) => segment === "." || segment === "..");
  const segments = path.map((segment) => (segment === id ? "-" : segment));
  const url = `api/${encoded(segments, { id, ...query })}`;
  const response = await fetch(url, { ...options, headers, cache: "no-store" });
  noteClock(response);
  if (response.ok) return response;
  if (response.status === 401 && path[0] !== "me") rejections.set(rejections.value + 1);
  throw await failureIn(response);
}

/** @param {Response} response */
async function failureIn(response) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message === "string") return Failure.told(error, status);
  // A proxy answers so for a server that is away.
  if ([502, 503, 504].includes(status)) return Failure.of(null);
  return new Failure(`The server answered with status ${status}.`, { status });
}

/**
 * @param {Path} path
 * @param {Parameters<typeof request>[1]} options
 */
async function exchange(path, options) {
  const signals = [AbortSignal.timeout(PATIENCE_MS), ...(options.signal ? [options.signal] : [])];
  try {
    const response = await request(path, { ...options, signal: AbortSignal.any(signals) });
    return parseJson((await response.text()) || "null");
  } catch (error) {
    throw Failure.of(error);
  }
}

/**
 * @param {Path} path
 * @param {import("../parts/address.js").Query} [query]
 * @param {AbortSignal} [signal]
 */
export function get(path, query, signal) {
  return exchange(path, { query, signal });
}

/**
 * @param {Path} path
 * @param {object} body
 */
export function post(path, body = {}) {
  const headers = { "content-type": "application/json" };
  return exchange(path, { method: "POST", headers, body: JSON.stringify(body) });
}

/** @param {Path} path */
export function remove(path) {
  return exchange(path, { method: "DELETE" });
}

/**
 * Stand in for what the server does not have.
 * @param {unknown} error
 */
export function unlessMissing(error) {
  if (Failure.of(error).status === 404) return null;
  throw error;
}
