// One card for each photo: its count, how it was counted, or why it was not.

import { filterShapes, matchesFrame } from "./cameras-file.js";
import { retryPhoto } from "./counting.js";
import { cloneTemplate, formatQuantity, getById, renderList, setOptions, setProperties } from "./dom.js";
import { drawShapes } from "./drawing.js";
import { drawOnPhoto } from "./editor-actions.js";
import { findCamera, findLoadedModelName, getCurrentResult, listCameraOptions } from "./selectors.js";
import { getState, subscribe, updatePhoto, updateState } from "./store.js";

const MESSAGES_BY_CODE = {
  body_too_large: "The file is too large: the limit is 100 MB.",
  slow_upload: "The upload was too slow. Check the connection, and retry.",
  busy: "The server is busy. Retry in a moment.",
  unavailable: "The server is restarting. Retry in a moment.",
  internal: "The server failed. Retry, or ask its operator to read its log.",
};

export function describeError({ code, error }) {
  return MESSAGES_BY_CODE[code] ?? `${error[0].toUpperCase()}${error.slice(1)}.`;
}

export function mountCards() {
  subscribe((state) => {
    if (state.isEditorOpen) return;
    renderList(getById("results"), state.photos, createCard, (card, photo) => updateCard(card, photo, state));
  });
}

function createCard(id) {
  const card = cloneTemplate("card");
  card.querySelector(".camera").onchange = ({ target }) => updatePhoto(id, { cameraId: target.value });
  card.querySelector(".draw").onclick = () => drawOnPhoto(id);
  card.querySelector(".retry").onclick = () => retryPhoto(id);
  card.querySelector(".remove").onclick = () =>
    updateState({ photos: getState().photos.filter((photo) => photo.id !== id) });
  return card;
}

function updateCard(card, photo, state) {
  const setPart = (name, properties) => setProperties(card.querySelector(`.${name}`), properties);
  const [camera, result] = [findCamera(state, photo.cameraId), getCurrentResult(state, photo)];
  const counted = result?.error ? undefined : result;
  const status = result ? "Not counted" : "Counting…";
  card.classList.toggle("failed", Boolean(result?.error));
  setPart("name", { textContent: photo.file.name });
  setPart("count", { textContent: counted ? formatQuantity(Math.round(counted.count), "person", "people") : status });
  setPart("message", { textContent: result?.error ? describeError(result) : "" });
  setPart("interval", { textContent: counted ? formatInterval(counted) : "" });
  setPart("flags", { textContent: counted?.flags.length ? `${counted.flags.join(", ")}: may be inaccurate` : "" });
  setPart("method", { textContent: counted ? describeMethod(counted, camera, state) : "" });
  setPart("heatmap", counted ? { hidden: false, src: counted.overlay } : { hidden: true });
  setPart("save", { hidden: !counted, href: counted?.overlay ?? "", download: `${photo.file.name}-heat.jpg` });
  setPart("draw", { hidden: !photo.preview });
  setPart("retry", { hidden: !result?.error });
  setPart("preview", { hidden: !photo.preview });
  const zones = (counted?.zones ?? []).map((zone) => ({ id: zone.name, textContent: formatZone(zone) }));
  const updateZone = (item, { textContent }) => setProperties(item, { textContent });
  renderList(card.querySelector(".zones"), zones, () => document.createElement("li"), updateZone);
  const options = listCameraOptions(state);
  setOptions(card.querySelector(".camera"), options, camera?.id ?? "");
  setPart("camera", { hidden: options.length < 2 });
  if (!photo.preview) return;
  setPart("photo", { src: photo.preview.url });
  card.style.setProperty("--aspect-ratio", photo.preview.size[0] / photo.preview.size[1]);
  // The heat map already has the zones, with their counts.
  const shapes = camera && matchesFrame(camera, photo.preview.size) ? camera.shapes : [];
  drawShapes(
    card.querySelector(".shapes"),
    shapes.filter(({ kind }) => kind !== "zone"),
    camera?.frameSize,
  );
}

const formatCount = (count) => Math.round(count).toLocaleString();

const formatInterval = ({ low, high }) =>
  low === null ? "" : `90% interval: ${formatCount(low)}–${formatCount(high)}`;

const formatZone = ({ name, count, per_m2 }) =>
  `${name}: ${formatCount(count)}${per_m2 === null ? "" : ` (${per_m2.toFixed(2)}/m²)`}`;

function describeMethod(result, camera, state) {
  const ignoredCount = camera ? filterShapes(camera, "ignore").length : 0;
  const isModelMissing = camera?.otherKeys.model && !state.modelName && !findLoadedModelName(state, camera);
  return [
    `Model ${result.model}${isModelMissing ? ` (this server has not loaded ${camera.otherKeys.model})` : ""}`,
    ...(camera ? [`camera ${camera.name}`] : []),
    ignoredCount ? `${formatQuantity(ignoredCount, "area")} ignored` : "whole image",
  ].join(" · ");
}
