// Renders the section of one series, or of one camera's crossings, from its payload.

import { appendPrintChart, Chart } from "report/chart";
import { createButton, createElement, createHeatMap, createTable } from "report/elements";
import {
  clock,
  formatCoverage,
  formatDay,
  formatDuration,
  formatNumber,
  formatTime,
  formatTimeOfDay,
} from "report/format";
import { COLORS } from "report/plot";

const NO_INTERVALS = { starts: [], durations: [], causes: [] };
const VISIBLE_DAY_COUNT = 31;

const defineColumn = (name, getCell) => ({ name, getCell });
const defineNumericColumn = (name, getCell) => ({ name, getCell, isNumeric: true });

/**
 * Render a series into `parent`. `cameraPayload` has its outages: a zone shares them with its camera.
 * `print` is null on the screen, and {scale, maxRowCount} for a print.
 */
export function renderSeries(parent, label, payload, cameraPayload, print) {
  const chart = appendChart(parent, label, buildSeriesChartData(payload, cameraPayload.outages), print);
  const visibleRowCount = print?.maxRowCount;
  const createTimeLink = (start, end) =>
    chart
      ? createButton(formatTime(start), () => chart.showInterval(start, end), { className: "link" })
      : formatTime(start);

  /** Return a table of `intervals`, in descending order of `sortValues`. */
  const createIntervalTable = (title, intervals, sortValues, defineColumns) => {
    const { starts, durations, totalCount } = intervals;
    const order = [...starts.keys()].sort((first, second) => sortValues[second] - sortValues[first]);
    const columns = [
      defineColumn("From", (index) => createTimeLink(starts[index], starts[index] + durations[index])),
      defineColumn("To", (index) => formatTime(starts[index] + durations[index])),
      defineNumericColumn("Duration", (index) => formatDuration(durations[index])),
      ...defineColumns,
    ].map((column) => ({ ...column, getCell: (rowIndex) => column.getCell(order[rowIndex]) }));
    const omittedCount = formatNumber(totalCount - starts.length);
    const note = totalCount > starts.length ? `${omittedCount} more are omitted. A shorter time range lists them.` : "";
    return createTable({ title, columns, rowCount: starts.length, visibleRowCount, note });
  };

  const tables = [createDayTable(payload, print), createHeatMap(payload.heatMap)];
  for (const periods of payload.thresholds) {
    const formatPeak = (peak) => (periods.isPerM2 ? `${formatNumber(peak, 2)}/m²` : formatNumber(peak));
    const columns = [defineNumericColumn("Peak", (index) => formatPeak(periods.peaks[index]))];
    tables.push(createIntervalTable(`Periods above ${periods.label}`, periods, periods.peaks, columns));
  }
  const { peaks, outages, flagged, changes } = payload;
  const peakColumns = [
    defineColumn("At", (index) => createTimeLink(peaks[index].time, peaks[index].time)),
    defineNumericColumn("People", (index) => peaks[index].text),
    ...(peaks[0]?.uri
      ? [defineColumn("Image", (index) => createElement("span", { className: "uri" }, peaks[index].uri))]
      : []),
  ];
  tables.push(createTable({ title: "Peaks", columns: peakColumns, rowCount: peaks.length }));
  for (const [title, name, intervals] of [
    ["Missing data", "Cause", outages],
    ["Flagged frames that are counted", "Flags", flagged?.totalCount && flagged],
  ]) {
    if (!intervals) continue;
    const columns = [defineColumn(name, (index) => intervals.causes[index])];
    tables.push(createIntervalTable(title, intervals, intervals.durations, columns));
  }
  if (changes.length) {
    const columns = [
      defineColumn("From", (index) => createTimeLink(changes[index].time, changes[index].time)),
      defineColumn("Change", (index) => changes[index].text),
    ];
    tables.push(createTable({ title: "Changes", columns, rowCount: changes.length, visibleRowCount }));
  }
  parent.append(...tables);
}

export function renderCrossings(parent, label, payload, print) {
  const { starts, durations, entries, exits, netOccupancy, coverage } = payload;
  const lines = [
    { name: "Entries", values: entries, color: COLORS.primary },
    { name: "Exits", values: exits, color: COLORS.secondary },
    { name: "Net occupancy", values: netOccupancy, color: COLORS.tertiary },
  ];
  const describePoint = (index) => {
    const values = lines.map(({ name, values }) => `${name.toLowerCase()} ${formatNumber(values[index])}`);
    return `${formatDuration(durations[index])} from ${formatTime(starts[index])}: ${values.join(", ")}`;
  };
  const ends = starts.map((start, index) => start + durations[index]);
  const gapIndices = [...starts.keys()].filter((index) => ends[index] < starts[index + 1]);
  const missing = {
    starts: gapIndices.map((index) => ends[index]),
    durations: gapIndices.map((index) => starts[index + 1] - ends[index]),
    causes: gapIndices.map(() => "no video"),
  };
  const keys = lines.map(({ name, color }) =>
    createElement("span", { className: "key", style: `--color: ${color}` }, name),
  );
  parent.append(createElement("p", { className: "legend" }, ...keys));
  appendChart(parent, label, { starts, ends, lines, missing, thresholds: [], changes: [], describePoint }, print);
  const columns = [
    defineColumn("From", (index) => formatTime(starts[index])),
    ...lines.map(({ name, values }) => defineNumericColumn(name, (index) => formatNumber(values[index]))),
    defineNumericColumn("Coverage", (index) => formatCoverage(coverage[index])),
  ];
  const visibleRowCount = print?.maxRowCount ?? 24;
  parent.append(createTable({ title: `By ${payload.widthName}`, columns, rowCount: starts.length, visibleRowCount }));
}

function appendChart(parent, label, data, print) {
  return print ? appendPrintChart(parent, data, print.scale) : new Chart(parent, data, label);
}

/** A point is a frame, or a time bucket if `chart` has `peaks`. */
function buildSeriesChartData({ chart, thresholds, changes }, missing = NO_INTERVALS) {
  const { starts, durations, means, minimums, peaks, frameOffsets } = chart;
  const describePoint = (index) => {
    const frameTime = formatTime(starts[index] + frameOffsets[index]);
    if (!peaks) return `${formatNumber(means[index])} people at ${frameTime}`;
    const mean = `mean ${formatNumber(means[index], 1)} over ${formatDuration(durations[index])}`;
    return `Peak of ${formatNumber(peaks[index])} people at ${frameTime}; ${mean}`;
  };
  const meanLine = { values: means, color: COLORS.primary };
  return {
    starts,
    ends: starts.map((start, index) => start + durations[index]),
    lines: peaks ? [{ values: peaks, color: COLORS.band }, { values: minimums }, meanLine] : [meanLine],
    band: peaks && [0, 1],
    peakLineIndex: 0,
    range: clock,
    missing,
    thresholds,
    changes,
    describePoint,
  };
}

function createDayTable({ days, thresholds }, print) {
  const { starts, means, peaks, peakOffsets, coverage, widthName } = days;
  const formatPeakTime = (time) => (widthName === "day" ? formatTimeOfDay(time) : formatTime(time));
  const columns = [
    defineColumn(widthName === "day" ? "Day" : "From", (index) => formatDay(starts[index])),
    defineNumericColumn("Mean", (index) => formatNumber(means[index], 1)),
    defineNumericColumn("Peak", (index) => formatNumber(peaks[index])),
    defineColumn("At", (index) => (peaks[index] === null ? "–" : formatPeakTime(starts[index] + peakOffsets[index]))),
    ...thresholds.map(({ label, dailyDurations }) =>
      defineNumericColumn(`Above ${label}`, (index) =>
        peaks[index] === null ? "–" : formatDuration(dailyDurations[index]),
      ),
    ),
    defineNumericColumn("Coverage", (index) => formatCoverage(coverage[index])),
  ];
  const visibleRowCount = Math.max(print?.maxRowCount ?? 0, VISIBLE_DAY_COUNT);
  return createTable({ title: `By ${widthName}`, columns, rowCount: starts.length, visibleRowCount });
}
