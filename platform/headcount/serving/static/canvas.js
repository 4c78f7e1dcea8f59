// Pointer input on the editor's frame. A tap adds a corner to the draft, and a drag moves a corner.

import { getById } from "./dom.js";
import { copyWithEdit, setDraftPoints } from "./editor-actions.js";
import { getEditedCamera, getFrameSize } from "./selectors.js";
import { commitFile, getState, updateState } from "./store.js";

// In CSS pixels.
const HIT_RADII = { touch: 22, other: 10 };
const DRAG_THRESHOLDS = { touch: 8, other: 3 };
const EDGE_SNAP_DISTANCE = 8;

let gesture = null; // { pointerId, start, corner, isDragging, initialState }, where `start` is the pointerdown event.

export function mountCanvas() {
  // The listeners are on the container, because each change replaces the SVG's children.
  const canvas = getById("canvas");
  canvas.onpointerdown = (event) => {
    if (event.button !== 0 || !event.isPrimary || !getCurrentFrameSize()) return;
    gesture = { pointerId: event.pointerId, start: event, corner: findNearestCorner(event), isDragging: false };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => event.pointerId === gesture?.pointerId && gesture.corner && dragCorner(event);
  canvas.onpointerup = (event) => {
    if (event.pointerId !== gesture?.pointerId) return;
    const { draftPoints } = getState();
    // A tap on a corner of another shape reuses its position, so that adjacent zones leave no gap.
    const point = gesture.corner ?? snapToFrame(toFramePoint(event));
    const isRepeated = draftPoints.some((corner) => isSamePoint(corner, point));
    if (!gesture.isDragging && !isRepeated) setDraftPoints([...draftPoints, point]);
    gesture = null;
  };
  canvas.onpointercancel = () => {
    gesture = null;
  };
}

const isSamePoint = (point, other) => point[0] === other[0] && point[1] === other[1];

const getCurrentFrameSize = () => getFrameSize(getState(), getEditedCamera(getState()));

const getPixelsPerUnit = () => getById("canvas").getBoundingClientRect().width / getCurrentFrameSize()[0];

const selectByPointer = (values, { pointerType }) => values[pointerType] ?? values.other;

function toFramePoint({ clientX, clientY }) {
  const { left, top } = getById("canvas").getBoundingClientRect();
  return [clientX - left, clientY - top].map((offset) => offset / getPixelsPerUnit());
}

/** Round `point` to a pixel of the frame. Near or beyond an edge it lies on the edge, so a zone can include it. */
function snapToFrame(point) {
  const margin = EDGE_SNAP_DISTANCE / getPixelsPerUnit();
  return getCurrentFrameSize().map((side, axis) => {
    if (point[axis] < margin) return 0;
    return point[axis] > side - margin ? side : Math.round(point[axis]);
  });
}

function findNearestCorner(event) {
  const [x, y] = toFramePoint(event);
  const getDistance = (corner) => Math.hypot(corner[0] - x, corner[1] - y);
  const radius = selectByPointer(HIT_RADII, event) / getPixelsPerUnit();
  const corners = [...getState().draftPoints, ...getEditedCamera(getState()).shapes.flatMap(({ points }) => points)];
  return corners.filter((corner) => getDistance(corner) <= radius).sort((a, b) => getDistance(a) - getDistance(b))[0];
}

function dragCorner(event) {
  const { start, corner, isDragging } = gesture;
  const offset = [event.clientX - start.clientX, event.clientY - start.clientY];
  if (!isDragging && Math.hypot(...offset) < selectByPointer(DRAG_THRESHOLDS, event)) return;
  // The corner keeps its offset from the pointer, so it does not jump under a finger.
  const target = snapToFrame(corner.map((value, axis) => value + offset[axis] / getPixelsPerUnit()));
  const movePoints = (points) => points.map((point) => (isSamePoint(point, corner) ? target : point));
  gesture.isDragging = true;
  gesture.initialState ??= getState();
  const { draftPoints, file: initialFile } = gesture.initialState;
  if (draftPoints.includes(corner)) return setDraftPoints(movePoints(draftPoints));
  // Shapes that share the corner move together.
  const file = copyWithEdit((camera) => {
    const { shapes } = initialFile.cameras.find(({ id }) => id === camera.id);
    camera.shapes = shapes.map((shape) => ({ ...shape, points: movePoints(shape.points) }));
  });
  if (isDragging) updateState({ file });
  else commitFile(file); // The whole drag is one step of undo.
}
