// Every change that the editor makes to the cameras file.

import { runEditorOperation } from "./api.js";
import {
  buildDocument,
  createCamera,
  createShape,
  createUniqueName,
  filterShapes,
  listSourceNames,
  parseDocument,
} from "./cameras-file.js";
import { addPhotos } from "./counting.js";
import { downloadFile } from "./dom.js";
import { updateReferences } from "./references.js";
import { findCamera, getEditedCamera, getFrameSize } from "./selectors.js";
import { commitFile, getState, hasUnsavedChanges, updatePhoto, updateState } from "./store.js";

const MAX_FILE_BYTES = 1_500_000; // A request holds the file twice, and is limited to 4 MB.
const DRAFT_ERROR = "Finish the shape that you are drawing, or undo its corners.";

export const showError = (editorError) => updateState({ editorError });

/** Return a copy of the cameras file, after `editCamera(camera, file)` has changed the copy's edited camera. */
export function copyWithEdit(editCamera) {
  const file = structuredClone(getState().file);
  editCamera(getEditedCamera({ ...getState(), file }), file);
  return file;
}

/** Commit a rename or a deletion, after a confirmation if a group or an alert would lose something. */
function commitWithReferences(editCamera, changes) {
  const file = copyWithEdit(editCamera);
  const consequences = updateReferences(file, getState().file);
  if (consequences.length && !confirm([...consequences, "Continue?"].join("\n"))) updateState({});
  else commitFile(file, changes);
}

/** Return whether a shape is being drawn, and say so: the action that asks would discard it. */
function rejectIfDrawing() {
  const isDrawing = getState().draftPoints.length > 0;
  if (isDrawing) showError(DRAFT_ERROR);
  return isDrawing;
}

/** Return whether `name` is unusable. A duplicate cannot be sent to the server, so it is checked here. */
function rejectName(name, siblings, noun) {
  const isDuplicate = siblings.some((sibling) => sibling.name === name);
  if (!name || isDuplicate) showError(name ? `There is already a ${noun} named "${name}".` : `Name the ${noun}.`);
  return !name || isDuplicate;
}

export function selectCamera(editedCameraId) {
  if (!rejectIfDrawing()) updateState({ editedCameraId, editorError: "" });
}

export function addCamera() {
  if (rejectIfDrawing()) return;
  const { file } = getState();
  const camera = createCamera(createUniqueName("camera", file.cameras));
  commitFile({ ...file, cameras: [...file.cameras, camera] }, { editedCameraId: camera.id });
}

export function renameCamera(name) {
  const siblings = getState().file.cameras.filter((camera) => camera !== getEditedCamera(getState()));
  if (!rejectName(name, siblings, "camera")) commitWithReferences((camera) => Object.assign(camera, { name }));
}

export function deleteCamera() {
  commitWithReferences((camera, file) => file.cameras.splice(file.cameras.indexOf(camera), 1), { draftPoints: [] });
}

function linkPhoto(photoId) {
  const { id: cameraId } = getEditedCamera(getState());
  updateState({ photoIdsByCamera: { ...getState().photoIdsByCamera, [cameraId]: photoId }, editorError: "" });
  updatePhoto(photoId, { cameraId });
}

export function setCameraPhoto(file) {
  if (rejectIfDrawing()) return;
  if (!getEditedCamera(getState())) addCamera();
  linkPhoto(addPhotos([file], "")[0].id);
}

/** Open the editor on a card's photo, with its camera, or with a new one. */
export function drawOnPhoto(photoId) {
  const camera = findCamera(getState(), getState().photos.find(({ id }) => id === photoId).cameraId);
  updateState({ isEditorOpen: true });
  if (!camera || camera.isOnServer) addCamera();
  else selectCamera(camera.id);
  if (!rejectIfDrawing()) linkPhoto(photoId);
}

export function closeEditor() {
  if (!rejectIfDrawing()) updateState({ isEditorOpen: false, editorError: "" });
}

export const setDraftPoints = (draftPoints) => updateState({ draftPoints, editorError: "" });

/** Turn the draft into a shape, and return whether it was accepted. */
export function finishShape(kind, name, area) {
  const state = getState();
  if (kind !== "ignore" && rejectName(name, filterShapes(getEditedCamera(state), kind), kind)) return false;
  const file = copyWithEdit((camera) => {
    camera.frameSize = getFrameSize(state, camera);
    camera.shapes.push(createShape(kind, state.draftPoints, name, area));
  });
  commitFile(file, { draftPoints: [] });
  return true;
}

const findShape = (camera, id) => camera.shapes.find((shape) => shape.id === id);

export const getShape = (id) => findShape(getEditedCamera(getState()), id);

export function updateShape(id, changes) {
  commitFile(copyWithEdit((camera) => Object.assign(findShape(camera, id), changes)));
}

export function renameShape(id, name) {
  const { kind } = getShape(id);
  const siblings = filterShapes(getEditedCamera(getState()), kind).filter((shape) => shape.id !== id);
  if (rejectName(name, siblings, kind)) return;
  commitWithReferences((camera) => Object.assign(findShape(camera, id), { name }));
}

export function deleteShape(id) {
  commitWithReferences((camera) => camera.shapes.splice(camera.shapes.indexOf(findShape(camera, id)), 1));
}

export async function openFile(upload) {
  updateState({ isEditorOpen: true });
  if (upload.size > MAX_FILE_BYTES) return showError(`${upload.name} is over the limit of ${MAX_FILE_BYTES / 1e6} MB.`);
  const sourceText = await readUtf8(upload).catch(() => null);
  if (sourceText === null) return showError(`${upload.name} is not UTF-8 text; expected a TOML or JSON cameras file.`);
  const response = await runEditorOperation("parse", { file_name: upload.name, source_text: sourceText });
  if (response.error) return showError(`Not opened: ${response.error}`);
  const state = getState();
  const isBlank = state.file.cameras.every((camera) => !camera.sourceName && !camera.shapes.length);
  const hasWork = state.draftPoints.length || (hasUnsavedChanges(state) && !(isBlank && !state.file.sourceText));
  if (hasWork && !confirm("Discard the changes that are not saved?")) return;
  const file = parseDocument(upload.name, sourceText, response.document);
  // A camera keeps its id, and so its photos, if the file has its name, or if both sides have only one camera.
  const isOnlyCamera = isBlank && state.file.cameras.length === 1 && file.cameras.length === 1;
  for (const camera of file.cameras) {
    camera.id = state.file.cameras.find(({ name }) => isOnlyCamera || name === camera.name)?.id ?? camera.id;
  }
  updateState({ file, savedFile: file, undoFiles: [], draftPoints: [], editorError: "" });
}

const readUtf8 = async (file) => new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());

export async function saveFile() {
  if (rejectIfDrawing()) return;
  const { file } = getState();
  const response = await runEditorOperation("format", {
    file_name: file.name,
    document: buildDocument(file),
    source_text: file.sourceText,
    source_names: listSourceNames(file),
  });
  if (response.error) return showError(`Not saved: ${response.error}`);
  downloadFile(file.name, response.text);
  updateState({ savedFile: file, editorError: "" });
}
