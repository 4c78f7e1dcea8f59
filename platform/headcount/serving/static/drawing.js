// Draws shapes into an SVG element that covers a frame. Outlines scale with it; handles and labels keep their size.

const ARROW_PATH = "M0 0H26M18 -6L26 0L18 6";
const LINE_LABEL_DISTANCE = 44;

export function drawShapes(svg, shapes, frameSize, { hasHandles = false } = {}) {
  const key = JSON.stringify([shapes, frameSize]);
  if (svg.dataset.key === key) return;
  svg.dataset.key = key;
  svg.replaceChildren(...shapes.map((shape) => createShapeGroup(shape, frameSize, hasHandles)));
}

function createShapeGroup({ kind, name = "ignored", points }, [width, height], hasHandles) {
  const toPercentages = ([x, y]) => [`${(100 * x) / width}%`, `${(100 * y) / height}%`];
  const outline = createSvgElement("polygon", { points: points.join(" ") });
  const children = [
    createSvgElement("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, outline),
  ];
  if (kind !== "draft") {
    const [x, y] = toPercentages(
      [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length),
    );
    const label = kind === "line" ? createLineLabel(name, points) : [createSvgElement("text", {}, name)];
    children.push(createSvgElement("svg", { x, y }, ...label));
  }
  for (const [cx, cy] of hasHandles ? points.map(toPercentages) : []) {
    children.push(createSvgElement("circle", { cx, cy, r: 6 }));
  }
  return createSvgElement("g", { class: kind }, ...children);
}

/** The arrow shows "in": from left to right, for someone who walks from the first point to the second. */
function createLineLabel(name, [[startX, startY], [endX, endY]]) {
  const angle = Math.atan2(endY - startY, endX - startX) + Math.PI / 2;
  const [x, y] = [Math.cos(angle), Math.sin(angle)].map((component) => component * LINE_LABEL_DISTANCE);
  return [
    createSvgElement("path", { d: ARROW_PATH, transform: `rotate(${(angle * 180) / Math.PI})` }),
    createSvgElement("text", { x, y, class: "direction" }, "in"),
    createSvgElement("text", { x: -x / 2, y: -y / 2 }, name),
  ];
}

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
