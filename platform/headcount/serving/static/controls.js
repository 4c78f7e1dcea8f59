// The controls above the cards, and the ways to add a photo.

import { addPhotos } from "./counting.js";
import { getById, listenForFiles, setOptions } from "./dom.js";
import { downloadCsv, downloadJson } from "./downloads.js";
import { openFile, setCameraPhoto } from "./editor-actions.js";
import { getCommonCameraId, getCurrentResult, listCameraOptions, MIXED_CAMERAS } from "./selectors.js";
import { getState, subscribe, updateState } from "./store.js";

export function mountControls() {
  listenForFiles(getById("files"), addFiles);
  document.onpaste = (event) => addFiles([...event.clipboardData.files]);
  document.ondragover = document.ondragleave = document.ondrop = handleDrag;
  getById("model").onchange = ({ target }) => updateState({ modelName: target.value });
  getById("common-camera").onchange = ({ target: { value: cameraId } }) =>
    updateState({ defaultCameraId: cameraId, photos: getState().photos.map((photo) => ({ ...photo, cameraId })) });
  getById("opacity").oninput = ({ target }) => document.body.style.setProperty("--heatmap-opacity", target.value / 100);
  getById("edit-cameras").onclick = () => updateState({ isEditorOpen: true });
  getById("csv").onclick = () => downloadCsv(getState());
  getById("json").onclick = () => downloadJson(getState());
  subscribe(renderControls);
}

function handleDrag(event) {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") addFiles([...event.dataTransfer.files]);
}

function addFiles(files) {
  const [state, cameraId] = [getState(), getCommonCameraId(getState())];
  if (files.length === 1 && /\.(toml|json)$/i.test(files[0].name)) openFile(files[0]);
  else if (files.length === 1 && state.isEditorOpen) setCameraPhoto(files[0]);
  else if (files.length) addPhotos(files, cameraId === MIXED_CAMERAS ? "" : cameraId);
}

function renderControls(state) {
  if (state.isEditorOpen) return;
  const hasCameraModels = [...state.file.cameras, ...state.serverCameras].some(({ otherKeys }) => otherKeys.model);
  const modelOptions = state.models.map(({ name }) => [name, name]);
  if (hasCameraModels) modelOptions.unshift(["", "Each camera's own"]);
  setOptions(getById("model"), modelOptions, state.modelName || (modelOptions[0]?.[0] ?? ""));
  getById("model-field").hidden = state.models.length < 2;

  const [cameraOptions, cameraId] = [listCameraOptions(state), getCommonCameraId(state)];
  getById("camera-field").hidden = cameraOptions.length < 2;
  if (cameraId === MIXED_CAMERAS) cameraOptions.unshift([MIXED_CAMERAS, "Mixed"]);
  setOptions(getById("common-camera"), cameraOptions, cameraId);

  const isComplete = state.photos.length > 0 && state.photos.every((photo) => getCurrentResult(state, photo));
  getById("csv").disabled = getById("json").disabled = !isComplete;
}
