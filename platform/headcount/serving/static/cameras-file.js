// The editable form of a cameras file, and its conversion to and from the server's document.
//
// file:   { name, sourceText, cameras, otherKeys }
// camera: { id, name, sourceName, frameSize, shapes, otherKeys }
// shape:  { id, kind: "zone" | "ignore" | "line", name, sourceName, points, area }
//
// Cameras and shapes are arrays, because names change, and an object would reorder names such as "2" and "1".
// `sourceName` is the name in `sourceText`. `otherKeys` holds the keys that the editor does not change.

export const MIN_POINT_COUNTS = { zone: 3, ignore: 3, line: 2 };
const TABLE_KEYS = { zone: "zones", line: "lines" };
const ASPECT_RATIO_TOLERANCE = 0.01; // As in the server.

// crypto.randomUUID exists only under HTTPS or on loopback.
export const createId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const createCamera = (name) => ({ id: createId(), name, frameSize: null, shapes: [], otherKeys: {} });

export const createShape = (kind, points, name, area) => ({ id: createId(), kind, points, name, area });

export function parseDocument(name, sourceText, { cameras = {}, ...otherKeys }) {
  return { name, sourceText, otherKeys, cameras: Object.entries(cameras).map(parseCamera) };
}

function parseCamera([name, { zones = {}, ignore_xy = [], lines = {}, ...otherKeys }]) {
  const shapes = [
    ...Object.entries(zones).map(([key, zone]) => createShape("zone", zone.polygon_xy, key, zone.area_m2)),
    ...ignore_xy.map((points) => createShape("ignore", points)),
    ...Object.entries(lines).map(([key, line]) => createShape("line", line.line_xy, key)),
  ];
  for (const shape of shapes) shape.sourceName = shape.name;
  return { id: createId(), name, sourceName: name, frameSize: otherKeys.frame_wh ?? null, shapes, otherKeys };
}

export const parseServerCamera = ({ name, model, geometry }) => ({
  ...parseCamera([name, { ...geometry, model }]),
  id: `server:${name}`,
  isOnServer: true,
});

export function buildDocument(file) {
  const cameras = Object.fromEntries(file.cameras.map((camera) => [camera.name, buildCameraEntry(camera)]));
  return { ...file.otherKeys, ...(file.cameras.length && { cameras }) };
}

export function buildCameraEntry(camera) {
  const entry = { ...camera.otherKeys };
  const [zones, ignored, lines] = ["zone", "ignore", "line"].map((kind) => filterShapes(camera, kind));
  const indexByName = (shapes, buildValue) => Object.fromEntries(shapes.map((item) => [item.name, buildValue(item)]));
  if (hasCoordinates(camera)) entry.frame_wh = camera.frameSize;
  if (ignored.length) entry.ignore_xy = ignored.map(({ points }) => points);
  if (zones.length) entry.zones = indexByName(zones, ({ points, area }) => ({ polygon_xy: points, area_m2: area }));
  if (lines.length) entry.lines = indexByName(lines, ({ points }) => ({ line_xy: points }));
  return entry;
}

/** List [path in the document, name in `sourceText`] for everything that was renamed. */
export function listSourceNames(file) {
  const describeRename = (path, { name, sourceName = name }) =>
    sourceName === name ? [] : [[[...path, name], sourceName]];
  return file.cameras.flatMap((camera) => [
    ...describeRename(["cameras"], camera),
    ...camera.shapes.flatMap((shape) => describeRename(["cameras", camera.name, TABLE_KEYS[shape.kind]], shape)),
  ]);
}

export const filterShapes = (camera, kind) => camera.shapes.filter((shape) => shape.kind === kind);

export const hasCoordinates = (camera) => camera.shapes.length > 0 || Boolean(camera.otherKeys.ground);

/** Return whether a photo of `size`, as [width, height], can show the camera's coordinates. */
export function matchesFrame(camera, [width, height]) {
  const frameSize = hasCoordinates(camera) ? camera.frameSize : camera.otherKeys.frame_wh;
  if (!frameSize) return true;
  const ratios = [width / height, frameSize[0] / frameSize[1]];
  return Math.abs(ratios[0] - ratios[1]) <= ASPECT_RATIO_TOLERANCE * Math.max(...ratios);
}

export function createUniqueName(prefix, items) {
  const names = new Set(items.map(({ name }) => name?.toLowerCase()));
  let number = 1;
  while (names.has(`${prefix}${number}`)) number += 1;
  return `${prefix}${number}`;
}
