// The view of the cameras editor.

import { hasCoordinates, MIN_POINT_COUNTS, matchesFrame } from "./cameras-file.js";
import { describeError } from "./cards.js";
import { cloneTemplate, getById, listenForFiles, renderList, setInputValue, setOptions, setProperties } from "./dom.js";
import { drawShapes } from "./drawing.js";
import * as actions from "./editor-actions.js";
import { getCameraPhoto, getEditedCamera, getFrameSize } from "./selectors.js";
import { getState, hasUnsavedChanges, subscribe, undoFileChange, updateState } from "./store.js";

const KIND_LABELS = { zone: "Zone", ignore: "Ignored area", line: "Line" };
const DRAWING_HINT =
  "Click or tap the corners of a zone, around the heads of the people in it, or the two ends of a crossing line. " +
  "Drag a corner to move it.";

export function mountEditor() {
  listenForFiles(getById("open"), ([file]) => actions.openFile(file));
  listenForFiles(getById("camera-photo"), ([file]) => actions.setCameraPhoto(file));
  getById("save-zones").onclick = actions.saveFile;
  getById("undo-change").onclick = undoFileChange;
  getById("done").onclick = actions.closeEditor;
  getById("editor").onclose = () => getById("editor").open || updateState({ isEditorOpen: false }); // By Escape.
  getById("camera-list").onchange = ({ target }) => actions.selectCamera(target.value);
  getById("add-camera").onclick = actions.addCamera;
  getById("delete-camera").onclick = actions.deleteCamera;
  listenForEdits(getById("camera"), actions.renameCamera);
  listenForEdits(getById("corners"), (text) => applyPoints(text, "draft", actions.setDraftPoints));
  getById("undo").onclick = () => actions.setDraftPoints(getState().draftPoints.slice(0, -1));
  getById("finish").onclick = () => applyArea(getById("area"), (area) => finishNamedShape("zone", area));
  getById("finish-line").onclick = () => finishNamedShape("line");
  getById("mask").onclick = () => actions.finishShape("ignore");
  subscribe(renderEditor);
}

/** Call `applyText` when the user commits an edit. If it is rejected, `input` shows the state's value again. */
function listenForEdits(input, applyText) {
  input.onchange = () => {
    delete input.dataset.rendered;
    applyText(input.value.trim());
  };
}

function finishNamedShape(kind, area) {
  if (actions.finishShape(kind, getById("zone").value.trim(), area)) getById("zone").value = getById("area").value = "";
}

function applyArea(input, setArea) {
  if (input.validity.badInput || input.valueAsNumber <= 0) actions.showError("The area must be a number above zero.");
  else setArea(input.value ? input.valueAsNumber : undefined);
}

function applyPoints(text, kind, setPoints) {
  const pairs = text ? text.replace(/\s*,\s*/g, ",").split(/\s+/) : [];
  const points = pairs.map((pair) => pair.split(",").map((number) => (number ? Number(number) : Number.NaN)));
  const minCount = MIN_POINT_COUNTS[kind] ?? 0;
  if (!points.every((point) => point.length === 2 && point.every(Number.isFinite))) {
    actions.showError("Type each corner as x,y in pixels, with spaces between corners.");
  } else if (points.length < minCount || (kind === "line" && points.length > minCount)) {
    actions.showError(kind === "line" ? "A line has two ends." : "An area needs at least three corners.");
  } else setPoints(points);
}

function createShapeRow(id) {
  const row = cloneTemplate("shape-row");
  const areaInput = row.querySelector(".area");
  listenForEdits(row.querySelector(".shape-name"), (name) => actions.renameShape(id, name));
  listenForEdits(areaInput, () => applyArea(areaInput, (area) => actions.updateShape(id, { area })));
  listenForEdits(row.querySelector(".points"), (text) =>
    applyPoints(text, actions.getShape(id).kind, (points) => actions.updateShape(id, { points })),
  );
  row.querySelector(".reverse").onclick = () =>
    actions.updateShape(id, { points: actions.getShape(id).points.toReversed() });
  row.querySelector(".delete").onclick = () => actions.deleteShape(id);
  return row;
}

function updateShapeRow(row, { kind, name = "", points, area = "" }) {
  setProperties(row.querySelector(".kind"), { textContent: KIND_LABELS[kind] });
  setInputValue(row.querySelector(".shape-name"), name);
  setInputValue(row.querySelector(".points"), points.join(" "));
  setInputValue(row.querySelector(".area"), area);
  row.querySelector(".shape-name").hidden = kind === "ignore";
  row.querySelector(".area-field").hidden = kind !== "zone";
  row.querySelector(".reverse").hidden = kind !== "line";
}

function renderEditor(state) {
  const dialog = getById("editor");
  if (!state.isEditorOpen) return dialog.close();
  if (!dialog.open) dialog.showModal();
  const camera = getEditedCamera(state);
  setProperties(getById("save-zones"), { textContent: `Save ${state.file.name}` });
  setProperties(getById("editor-error"), { textContent: state.editorError || state.validationError });
  getById("unsaved").hidden = !hasUnsavedChanges(state);
  getById("undo-change").disabled = !state.undoFiles.length;
  getById("camera-list-field").hidden = getById("camera-panel").hidden = !camera;
  getById("empty-hint").hidden = Boolean(camera);
  if (!camera) return;
  const options = state.file.cameras.map(({ id, name }) => [id, name]);
  setOptions(getById("camera-list"), options, camera.id);
  setInputValue(getById("camera"), camera.name);
  getById("camera-details").textContent = describeCamera(camera, getFrameSize(state, camera));
  renderList(getById("shape-list"), camera.shapes, createShapeRow, updateShapeRow);
  renderFrame(state, camera);
  setInputValue(getById("corners"), state.draftPoints.join(" "));
  getById("finish").disabled = getById("mask").disabled = state.draftPoints.length < MIN_POINT_COUNTS.zone;
  getById("finish-line").disabled = state.draftPoints.length !== MIN_POINT_COUNTS.line;
  getById("undo").disabled = !state.draftPoints.length;
}

function renderFrame(state, camera) {
  const [photo, frameSize] = [getCameraPhoto(state, camera), getFrameSize(state, camera)];
  const isPhotoShown = Boolean(photo?.preview) && (!hasCoordinates(camera) || matchesFrame(camera, photo.preview.size));
  setProperties(getById("frame"), isPhotoShown ? { hidden: false, src: photo.preview.url } : { hidden: true });
  getById("hint").textContent = isPhotoShown ? DRAWING_HINT : describeMissingPhoto(photo, frameSize);
  getById("canvas").hidden = getById("draft").hidden = !frameSize;
  if (!frameSize) return;
  getById("canvas").style.setProperty("--aspect-ratio", frameSize[0] / frameSize[1]);
  const draft = { kind: "draft", points: state.draftPoints };
  drawShapes(getById("shapes"), [...camera.shapes, draft], frameSize, { hasHandles: true });
}

function describeMissingPhoto(photo, frameSize) {
  if (!photo) return "Choose a photo from this camera to draw on.";
  if (!photo.preview) return photo.result ? `${photo.file.name}: ${describeError(photo.result)}` : "Loading the photo…";
  const sizes = [photo.preview.size, frameSize].map((size) => size.join("×"));
  return `${photo.file.name} is ${sizes[0]}, but this camera's frame is ${sizes[1]}. Choose another photo.`;
}

function describeCamera({ otherKeys: { frame_wh: _frameSize, ...keptKeys } }, frameSize) {
  return [
    keptKeys.match ? `Its files match ${keptKeys.match}.` : "Its files are in a directory with this name.",
    frameSize ? `Frame: ${frameSize.join("×")}.` : "",
    Object.keys(keptKeys).length ? `Kept as in the file: ${Object.keys(keptKeys).join(", ")}.` : "",
  ].join(" ");
}
