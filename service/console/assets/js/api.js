// The HTTP API client. The bearer token is kept in sessionStorage, so it is limited to one tab and needs no cookie.
import { emitEvent } from "./event-bus.js";

const POLL_TIMEOUT_MS = 5000;
const REQUEST_TIMEOUT_MS = 20_000;
let pendingTokenReplacement;

export const getToken = () => sessionStorage.getItem("token");
export const setToken = (token) => sessionStorage.setItem("token", token);
export const clearToken = () => sessionStorage.removeItem("token");

/** Store the token that `tokenPromise` resolves to. A 401 response for the old token then causes no sign-out. */
export const replaceToken = (tokenPromise) => (pendingTokenReplacement = tokenPromise.then(setToken));

/**
 * Send an authenticated request. Options that are not listed here are passed to `fetch`.
 * @param {string} method The HTTP method.
 * @param {string} path The path, relative to `api/`.
 * @param {object} [options.query] Query parameters. An array repeats the key, and null omits it.
 * @param {object} [options.body] The JSON body.
 * @param {number} [options.allowedStatus] An error status to return instead of throwing.
 * @returns {Promise<Response>}
 * @throws {Error} With a user-facing `message`, and with a `status` if the server responded.
 */
export async function sendRequest(method, path, { query = {}, body, allowedStatus, ...fetchOptions } = {}) {
  const parameters = Object.entries(query).flatMap(([key, values]) =>
    [values ?? []].flat().map((value) => [key, value]),
  );
  const token = getToken();
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const url = `api/${path}?${new URLSearchParams(parameters)}`;
  let response;
  try {
    response = await fetch(url, { method, headers, body: JSON.stringify(body), ...fetchOptions });
  } catch {
    throw new Error("The device is not responding; check the connection, then try again.");
  }
  if (response.ok || response.status === allowedStatus) return response;
  if (response.status === 401 && path !== "password") await pendingTokenReplacement?.catch(() => {});
  const { detail } = await response.json().catch(() => ({}));
  if (response.status === 401 && token && token === getToken()) emitEvent("signed-out", detail);
  throw Object.assign(new Error(detail ?? "The request failed; try again."), { status: response.status });
}

/** Call `sendRequest` with a timeout, and return the parsed body, or null for status 204. */
export async function requestJson(method, path, options) {
  const response = await sendRequest(method, path, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options });
  return response.status === 204 ? null : response.json();
}

/** Send a GET request with a short timeout, so that a stalled response cannot block a polling loop. */
export const pollJson = (path, options) =>
  requestJson("GET", path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS), ...options });
