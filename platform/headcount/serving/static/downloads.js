// The results as CSV or JSON.

import { downloadFile } from "./dom.js";
import { findCamera, getCurrentResult } from "./selectors.js";

const COLUMNS = ["uri", "count", "low", "high", "flags", "error", "model", "width", "height", "captured_at"];

function listResults(state) {
  return state.photos.toReversed().map((photo) => {
    const camera = findCamera(state, photo.cameraId)?.name;
    const result = { ...getCurrentResult(state, photo), uri: photo.file.name, camera };
    return Object.fromEntries([...COLUMNS, "zones", "camera"].map((name) => [name, result[name] ?? null]));
  });
}

function formatCsvCell(value) {
  if (value === null || typeof value === "number") return value ?? "";
  // A spreadsheet would evaluate text that starts like a formula.
  const text = String(value).replace(/^\s*[=+\-@]|^[\t\r]/, "'$&");
  return `"${text.replaceAll('"', '""')}"`;
}

export function downloadCsv(state) {
  const rows = listResults(state).flatMap((result) => [
    result,
    ...(result.zones ?? []).map(({ name, ...values }) => ({ ...result, ...values, low: null, high: null, zone: name })),
  ]);
  const header = [...COLUMNS, "zone", "per_m2", "camera"];
  const lines = [header, ...rows.map((row) => header.map((name) => formatCsvCell(row[name] ?? null)))];
  downloadFile("counts.csv", `\ufeff${lines.join("\r\n")}\r\n`);
}

export const downloadJson = (state) => downloadFile("counts.json", JSON.stringify(listResults(state), null, 1));
