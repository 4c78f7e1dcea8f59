// Requests to the server. A failure is returned as { code, error }, like the server's own errors.

import { promptForToken } from "./login.js";

const MAX_BUSY_RETRIES = 30;
const NETWORK_ERROR = { code: "network", error: "the server cannot be reached, or the file can no longer be read" };
let token = "";

export async function fetchJson(path, options = {}) {
  for (let retryCount = 0; ;) {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch(path, { ...options, headers }).catch(() => null);
    if (!response) return NETWORK_ERROR;
    if (response.status === 401) token = await promptForToken(Boolean(headers.Authorization));
    else if (response.status === 429 && ++retryCount < MAX_BUSY_RETRIES) await sleep(1000);
    else return response.json().catch(() => ({ code: "proxy", error: `the server sent status ${response.status}` }));
  }
}

export const runEditorOperation = (operation, body) =>
  fetchJson(`editor/${operation}`, { method: "POST", body: JSON.stringify(body) });

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
