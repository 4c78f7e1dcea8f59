// Validates the cameras file on the server after each change, with the code that the command line uses.

import { runEditorOperation } from "./api.js";
import { buildDocument } from "./cameras-file.js";
import { getState, subscribe, updateState } from "./store.js";

const DEBOUNCE_MILLISECONDS = 150;

export function startValidation() {
  let [lastFile, timer] = [getState().file, undefined];
  subscribe(({ file }) => {
    if (file === lastFile) return;
    lastFile = file;
    clearTimeout(timer);
    timer = setTimeout(validateFile, DEBOUNCE_MILLISECONDS, file);
  });
}

async function validateFile(file) {
  const { error = "" } = await runEditorOperation("validate", { file_name: file.name, document: buildDocument(file) });
  if (file === getState().file) updateState({ validationError: error });
}
