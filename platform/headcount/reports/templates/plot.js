// Draws step lines over time with uPlot: the axes, missing data, thresholds, changes and clipped peaks.

import {
  clock,
  DAY,
  findOffset,
  formatNumber,
  formatShortDay,
  formatTimeOfDay,
  HOUR,
  MINUTE,
  SECOND,
} from "report/format";

export const COLORS = { primary: "#1f5fa8", band: "#1f5fa840", secondary: "#c2570c", tertiary: "#222222" };
const [TEXT_COLOR, GRID_COLOR, MISSING_COLOR] = ["#444444", "#00000014", "#77777740"];
const [THRESHOLD_COLOR, CHANGE_COLOR] = ["#b3261e", "#6b3fa0"];
const TICK_INTERVALS = [
  ...[1, 5, 15, 30].flatMap((count) => [count * SECOND, count * MINUTE]),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 4, 7, 14, 28, 56, 91, 182, 364, 1820, 3640, 36400].map((count) => count * DAY),
].sort((first, second) => first - second);
const FIRST_MONDAY = 4 * DAY;

/**
 * Return a uPlot in `container`. `scale` multiplies the size of everything, which gives a print a higher resolution.
 * `shouldClipPeaks()` tells whether the y axis may leave out rare peaks. See chart.js for `data`.
 */
export function createPlot(container, data, { width, height, scale = 1, shouldClipPeaks, onZoom }) {
  const { uPlot } = globalThis;
  const axis = { stroke: TEXT_COLOR, font: `${12 * scale}px system-ui, sans-serif`, gap: 4 * scale };
  Object.assign(axis, { grid: { stroke: GRID_COLOR, width: scale }, ticks: { show: false } });
  const options = {
    width: width * scale,
    height: height * scale,
    padding: [22, 22, 0, 0].map((size) => size * scale),
    legend: { show: false },
    cursor: { y: false, points: { show: false }, bind: { mouseleave: () => null } },
    scales: {
      x: { time: false },
      y: { range: (plot, min, max) => computeYRange(plot, data, min, max, shouldClipPeaks()) },
    },
    axes: [
      { ...axis, size: 38 * scale, space: 56 * scale, incrs: TICK_INTERVALS, splits: listTicks, values: formatTicks },
      {
        ...axis,
        space: 30 * scale,
        size: (_plot, labels) => scale * (12 + 7.5 * Math.max(3, ...(labels ?? []).map((label) => label.length))),
        values: (_plot, ticks) => ticks.map((tick) => tick.toLocaleString("en")),
      },
    ],
    series: [
      {},
      ...data.lines.map(({ color }) => ({
        stroke: color ?? "transparent",
        width: 1.5 * scale,
        points: { show: false },
        paths: uPlot.paths.stepped({ align: 1 }),
      })),
    ],
    bands: data.band ? [{ series: data.band.map((index) => index + 1), fill: COLORS.band }] : [],
    hooks: {
      drawClear: [(plot) => drawMissingData(plot, data)],
      draw: [drawNarrowRuns, drawAnnotations].map((draw) => (plot) => draw(plot, data, scale * uPlot.pxRatio)),
      setScale: [(_plot, key) => key === "x" && onZoom?.()],
    },
  };
  return new uPlot(options, buildStepData(data), container);
}

/** Return uPlot's columns: a point at each start, a point and a break before each gap, and the bounds of `range`. */
function buildStepData({ starts, ends, lines, range = { start: starts[0], end: ends.at(-1) } }) {
  const points = [[Math.min(range.start, starts[0] ?? Infinity) - 1, -1]];
  starts.forEach((start, index) => {
    points.push([start, index]);
    if (!isContinued({ starts, ends }, index)) points.push([ends[index], index], [ends[index] + 1, -1]);
  });
  points.push([Math.max(range.end, points.at(-1)[0] + 1), -1]);
  return [points.map(([time]) => time), ...lines.map(({ values }) => points.map(([, index]) => values[index] ?? null))];
}

/** Return true if no gap follows the point at `index`. Times are rounded to milliseconds, hence the tolerance. */
function isContinued({ starts, ends }, index) {
  return starts[index + 1] <= ends[index] + 2;
}

function computeYRange(plot, data, min, max, shouldClipPeaks) {
  const levels = data.thresholds.map(({ level }) => level);
  let top = Math.max(max ?? 0, 1);
  if (shouldClipPeaks && data.peakLineIndex !== undefined) {
    const [first, last] = plot.series[0].idxs;
    const peaks = plot.data[data.peakLineIndex + 1].slice(first, last + 1).filter((value) => value !== null);
    const typicalPeak = Float64Array.from(peaks).sort()[Math.floor(0.98 * peaks.length)];
    const clippedTop = Math.max(1.5 * typicalPeak, ...levels.map((level) => 1.1 * level), 5);
    if (top > 2 * clippedTop) top = clippedTop;
  }
  // A threshold far above the data would flatten the chart.
  return [Math.min(0, min ?? 0), 1.08 * Math.max(top, ...levels.filter((level) => level < 3 * top))];
}

/** Return the multiples of `interval` on the wall clock. */
function listTicks(_plot, _axisIndex, min, max, interval) {
  const ticks = new Set();
  for (const offset of new Set(clock.offsets.map((entry) => entry.offset))) {
    const first = Math.ceil((min + offset - FIRST_MONDAY) / interval) * interval + FIRST_MONDAY - offset;
    for (let tick = first; tick <= max; tick += interval) if (findOffset(tick).offset === offset) ticks.add(tick);
  }
  const sorted = [...ticks].sort((first, second) => first - second);
  return sorted.filter((tick, index) => !(tick - sorted[index - 1] < 0.7 * interval));
}

function formatTicks(_plot, ticks, _axisIndex, _space, interval) {
  return ticks.map((tick, index) => {
    const day = formatShortDay(tick);
    if (interval >= 28 * DAY) return `${day}\n${new Date(tick + findOffset(tick).offset).getUTCFullYear()}`;
    if (interval >= DAY) return day;
    const isNewDay = index === 0 || day !== formatShortDay(ticks[index - 1]);
    return formatTimeOfDay(tick, interval < MINUTE) + (isNewDay ? `\n${day}` : "");
  });
}

function drawMissingData(plot, { missing }) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.fillStyle = MISSING_COLOR;
  missing.starts.forEach((start, index) => {
    const left = Math.max(bbox.left, plot.valToPos(start, "x", true));
    const right = Math.min(bbox.left + bbox.width, plot.valToPos(start + missing.durations[index], "x", true));
    if (right > left) ctx.fillRect(left, bbox.top, right - left, bbox.height);
  });
  ctx.restore();
}

/** Draw a dot at the peak of each run of points between gaps that is too narrow to show as a line. */
function drawNarrowRuns(plot, { starts, ends, lines }, pixelRatio) {
  const { ctx, scales } = plot;
  const radius = 2 * pixelRatio;
  const minDuration = (2 * radius * (scales.x.max - scales.x.min)) / plot.bbox.width;
  ctx.save();
  for (let first = 0, last = 0; last < starts.length; last++) {
    if (isContinued({ starts, ends }, last)) continue;
    if (ends[last] - starts[first] < minDuration && ends[last] >= scales.x.min && starts[first] <= scales.x.max) {
      for (const { values, color } of lines.filter((line) => line.color)) {
        const peak = values.slice(first, last + 1).reduce((max, value) => Math.max(max, value));
        const [x, y] = [
          plot.valToPos(starts[first], "x", true),
          plot.valToPos(Math.min(peak, scales.y.max), "y", true),
        ];
        ctx.fillStyle = color;
        ctx.beginPath();
        ctx.arc(x, y, radius, 0, 2 * Math.PI);
        ctx.fill();
      }
    }
    first = last + 1;
  }
  ctx.restore();
}

function drawAnnotations(plot, data, pixelRatio) {
  const { ctx, bbox, scales } = plot;
  const [right, bottom] = [bbox.left + bbox.width, bbox.top + bbox.height];
  const drawLine = (color, ...[x0, y0, x1, y1]) => {
    ctx.strokeStyle = color;
    ctx.stroke(new Path2D(`M${x0} ${y0}L${x1} ${y1}`));
  };
  const labelBoxes = [];
  const drawLabel = (color, text, centerX, baselineY) => {
    const [width, height] = [ctx.measureText(text).width + 4 * pixelRatio, 14 * pixelRatio];
    const left = Math.max(bbox.left, Math.min(centerX - width / 2, right - width));
    const overlaps = (box) => left < box.right && left + width > box.left && Math.abs(baselineY - box.y) < height;
    if (labelBoxes.some(overlaps)) return;
    labelBoxes.push({ left, right: left + width, y: baselineY });
    ctx.fillStyle = "#ffffffd0";
    ctx.fillRect(left, baselineY - height, width, height);
    ctx.fillStyle = color;
    ctx.fillText(text, left + 2 * pixelRatio, baselineY);
  };
  const isVisible = (time) => time >= scales.x.min && time <= scales.x.max;
  ctx.save();
  Object.assign(ctx, { font: `${12 * pixelRatio}px system-ui, sans-serif`, textAlign: "left", textBaseline: "bottom" });
  ctx.lineWidth = pixelRatio;
  ctx.setLineDash([5 * pixelRatio, 4 * pixelRatio]);

  const peaks = data.lines[data.peakLineIndex]?.values ?? [];
  const clippedIndices = [...peaks.keys()].filter((index) => peaks[index] > scales.y.max);
  for (const index of clippedIndices.sort((first, second) => peaks[second] - peaks[first])) {
    const [time, text] = [data.starts[index], `▲ ${formatNumber(peaks[index])}`];
    if (isVisible(time)) drawLabel(COLORS.primary, text, plot.valToPos(time, "x", true), bbox.top - pixelRatio);
  }
  for (const { level, label } of data.thresholds.filter(({ level }) => level <= scales.y.max)) {
    const y = plot.valToPos(level, "y", true);
    drawLine(THRESHOLD_COLOR, bbox.left, y, right, y);
    drawLabel(THRESHOLD_COLOR, label, bbox.left, y - pixelRatio);
  }
  for (const { time, kind } of data.changes.filter(({ time }) => isVisible(time))) {
    const x = plot.valToPos(time, "x", true);
    drawLine(CHANGE_COLOR, x, bbox.top, x, bottom);
    drawLabel(CHANGE_COLOR, `${kind} changed`, x, bbox.top + 15 * pixelRatio);
  }
  ctx.restore();
}
