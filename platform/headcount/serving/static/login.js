// The token prompt.

import { getById } from "./dom.js";

/** Resolve to the next well-formed token that the user submits. Concurrent callers share one prompt. */
export function promptForToken(wasRejected) {
  const [dialog, input, errorText] = ["login", "token", "login-error"].map(getById);
  const { promise, resolve } = Promise.withResolvers();
  const listeners = new AbortController();
  const submitToken = (event) => {
    event.preventDefault();
    const token = input.value.trim();
    if (!/^[!-~]+$/.test(token)) {
      errorText.textContent = "A token has only ASCII letters, digits and punctuation. Check the keyboard layout.";
      return;
    }
    listeners.abort();
    dialog.close();
    if (!getById("editor").open) getById("files").focus();
    resolve(token);
  };
  // The page cannot work without a token, so Escape does not dismiss the prompt.
  const showDialog = () => dialog.open || dialog.showModal();
  getById("login-form").addEventListener("submit", submitToken, { signal: listeners.signal });
  dialog.addEventListener("close", showDialog, { signal: listeners.signal });
  errorText.textContent = wasRejected ? "The server rejected this token." : "";
  showDialog();
  input.select();
  return promise;
}
