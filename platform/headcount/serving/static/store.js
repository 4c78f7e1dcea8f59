// The only owner of the page's state. Views read it in `subscribe`, and change it through `updateState`.
// The state is frozen, and each update replaces it.

import { buildDocument } from "./cameras-file.js";

const STORAGE_KEY = "headcount.cameras.1";
const MAX_UNDO_STEPS = 100;
const EMPTY_FILE = { name: "zones.json", sourceText: "", cameras: [], otherKeys: {} };
const listeners = [];

let state = Object.freeze({
  models: [], // From /models.
  serverCameras: [], // From /cameras. They are not editable.
  modelName: "", // Empty for each camera's own model, or else the default.
  defaultCameraId: "", // The camera of new photos while there is no photo.
  photos: [], // { id, file, cameraId, preview: { url, size }, result, requestKey }, newest first.
  file: EMPTY_FILE, // See cameras-file.js.
  savedFile: EMPTY_FILE, // As it was last opened or saved.
  undoFiles: [],
  validationError: "", // From the server, about `file`.
  isEditorOpen: false,
  editedCameraId: "",
  photoIdsByCamera: {}, // The photo that each camera is drawn on.
  draftPoints: [], // The corners of the unfinished shape.
  editorError: "", // About the last action in the editor.
});

export const getState = () => state;

export function subscribe(listener) {
  listeners.push(listener);
  listener(state);
}

export function updateState(changes) {
  state = Object.freeze({ ...state, ...changes });
  if (changes.file || changes.savedFile) persistFile();
  for (const listener of listeners) listener(state);
}

export function updatePhoto(id, changes) {
  updateState({ photos: state.photos.map((photo) => (photo.id === id ? { ...photo, ...changes } : photo)) });
}

/** Replace the cameras file, as one step of undo. */
export function commitFile(file, changes = {}) {
  updateState({
    file,
    undoFiles: [...state.undoFiles, state.file].slice(-MAX_UNDO_STEPS),
    editorError: "",
    ...changes,
  });
}

export function undoFileChange() {
  updateState({
    file: state.undoFiles.at(-1),
    undoFiles: state.undoFiles.slice(0, -1),
    draftPoints: [],
    editorError: "",
  });
}

export function hasUnsavedChanges({ file, savedFile }) {
  return file !== savedFile && JSON.stringify(buildDocument(file)) !== JSON.stringify(buildDocument(savedFile));
}

/** Restore the cameras file after a reload. Photos are never stored, and sessionStorage ends with the tab. */
export function restoreFile() {
  try {
    updateState(JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {});
  } catch {
    // Storage is disabled.
  }
}

function persistFile() {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ file: state.file, savedFile: state.savedFile }));
  } catch {
    // Storage is disabled or full. Leaving the page with unsaved changes still shows a warning.
  }
}
