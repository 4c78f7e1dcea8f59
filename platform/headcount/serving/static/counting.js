// Counts every photo whose result does not match the controls. One upload runs at a time, so that a directory of
// photos does not fill the server's queue.

import { fetchJson } from "./api.js";
import { createId } from "./cameras-file.js";
import { getCountRequest, getCurrentResult } from "./selectors.js";
import { getState, subscribe, updatePhoto, updateState } from "./store.js";

let isUploading = false;

export const startCounting = () => subscribe(countNextPhoto);

/** Add a card for each of `files`, and return the new photos. */
export function addPhotos(files, cameraId) {
  const photos = files.map((file) => ({ id: createId(), file, cameraId }));
  updateState({ photos: [...photos.toReversed(), ...getState().photos] });
  return photos;
}

export const retryPhoto = (id) => updatePhoto(id, { result: undefined, requestKey: undefined });

async function countNextPhoto(state) {
  if (isUploading) return;
  // While the editor is open, zones may be unfinished, so a photo is sent without them and only for its preview.
  const isPending = (photo) => (state.isEditorOpen ? !photo.preview && !photo.result : !getCurrentResult(state, photo));
  const photo = state.photos.findLast(isPending);
  if (!photo) return;
  const request = state.isEditorOpen ? {} : getCountRequest(state, photo);
  isUploading = true;
  const { preview: url, ...result } = await postPhoto(photo, request);
  isUploading = false;
  const preview = url ? { url, size: [result.width, result.height] } : photo.preview;
  updatePhoto(photo.id, { preview, result, requestKey: JSON.stringify(request) });
}

function postPhoto(photo, { model, camera, settings }) {
  const body = new FormData();
  body.set("image", photo.file);
  if (settings) body.set("settings", JSON.stringify(settings));
  // The preview comes from the server, because browsers differ in the formats and orientations that they show.
  const query = new URLSearchParams({ overlay: true, preview: !photo.preview });
  if (model) query.set("model", model);
  if (camera) query.set("camera", camera);
  return fetchJson(`count?${query}`, { method: "POST", body });
}
