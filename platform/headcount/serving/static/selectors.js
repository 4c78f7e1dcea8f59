// Values that are derived from the state.

import { buildCameraEntry, hasCoordinates, matchesFrame } from "./cameras-file.js";

export const MIXED_CAMERAS = "mixed";

export const findCamera = (state, id) =>
  [...state.file.cameras, ...state.serverCameras].find((camera) => camera.id === id);

export const getEditedCamera = (state) =>
  state.file.cameras.find(({ id }) => id === state.editedCameraId) ?? state.file.cameras[0];

/** Return the id of the camera that every photo has, "" for none, or MIXED_CAMERAS. */
export function getCommonCameraId(state) {
  const ids = state.photos.length ? state.photos.map(({ cameraId }) => cameraId) : [state.defaultCameraId];
  const existingIds = new Set(ids.map((id) => findCamera(state, id)?.id ?? ""));
  return existingIds.size > 1 ? MIXED_CAMERAS : [...existingIds][0];
}

export const listCameraOptions = (state) => [
  ["", "No camera"],
  ...state.file.cameras.map(({ id, name }) => [id, name]),
  ...state.serverCameras.map(({ id, name }) => [id, `${name} (server)`]),
];

/** Return the photo that was chosen for `camera`, or else its newest one that fits. */
export function getCameraPhoto(state, camera) {
  return (
    state.photos.find(({ id }) => id === state.photoIdsByCamera[camera.id]) ??
    state.photos.find(
      ({ cameraId, preview }) => cameraId === camera.id && preview && matchesFrame(camera, preview.size),
    )
  );
}

/** Return the size of the frame that the editor draws on, or null while the camera has no coordinates and no photo. */
export function getFrameSize(state, camera) {
  if (hasCoordinates(camera)) return camera.frameSize;
  const photoSize = getCameraPhoto(state, camera)?.preview?.size;
  if (photoSize && !matchesFrame(camera, photoSize)) return photoSize; // No coordinates depend on the file's frame_wh.
  return camera.otherKeys.frame_wh ?? photoSize ?? null;
}

const getModelPath = (camera) => camera?.otherKeys.model?.replace(/^\.\/|\/+$/g, "");

const getLastComponent = (path) => path?.split("/").at(-1);

/**
 * Return the name of the loaded model that an edited camera's `model` refers to. A request never names a path.
 * Directories such as north/model and south/model share a name, which the server makes unique with a hash.
 */
export function findLoadedModelName(state, camera) {
  const path = getModelPath(camera);
  if (path === undefined || path === "default") return path;
  const name = getLastComponent(path);
  const loadedNames = state.models
    .map((model) => model.name)
    .filter((loadedName) => [loadedName, loadedName.replace(/-[0-9a-f]{8}$/, "")].includes(name));
  const serverName = state.serverCameras.find((other) => other.name === camera.sourceName)?.otherKeys.model;
  if (loadedNames.includes(serverName)) return serverName;
  const isShared = state.file.cameras
    .map(getModelPath)
    .some((otherPath) => otherPath !== path && getLastComponent(otherPath) === name);
  return loadedNames.length === 1 && !isShared ? loadedNames[0] : undefined;
}

/** Return the parameters that `photo` must be counted with, given the controls. */
export function getCountRequest(state, photo) {
  const camera = findCamera(state, photo.cameraId);
  if (camera?.isOnServer) return { model: state.modelName || undefined, camera: camera.name };
  const model = state.modelName || findLoadedModelName(state, camera);
  if (!camera) return { model };
  const entry = { ...state.file.otherKeys, ...buildCameraEntry(camera) };
  const keys = ["timezone", "time_pattern", "frame_wh", "zones", "ignore_xy", "ground"];
  return { model, settings: Object.fromEntries(keys.map((key) => [key, entry[key]])) };
}

/** Return the result of `photo`, or undefined if it has not been counted with the current controls. */
export const getCurrentResult = (state, photo) =>
  photo.requestKey === JSON.stringify(getCountRequest(state, photo)) ? photo.result : undefined;
