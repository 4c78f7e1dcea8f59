// The page's entry point.

import { fetchJson } from "./api.js";
import { parseServerCamera } from "./cameras-file.js";
import { mountCanvas } from "./canvas.js";
import { mountCards } from "./cards.js";
import { mountControls } from "./controls.js";
import { startCounting } from "./counting.js";
import { mountEditor } from "./editor.js";
import { getState, hasUnsavedChanges, restoreFile, updateState } from "./store.js";
import { startValidation } from "./validation.js";

mountControls();
mountCards();
mountEditor();
mountCanvas();
startValidation();
restoreFile();

addEventListener("beforeunload", (event) => {
  const state = getState();
  if (state.photos.length || state.draftPoints.length || hasUnsavedChanges(state)) event.preventDefault();
});

const [models, cameras] = [await fetchJson("models"), await fetchJson("cameras")];
if (!models.error && !cameras.error) updateState({ models, serverCameras: cameras.map(parseServerCamera) });
startCounting();
