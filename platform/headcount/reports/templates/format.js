// Formats numbers and times as reports/formatting.py does. Times are milliseconds since the Unix epoch.

export const [SECOND, MINUTE, HOUR, DAY] = [1, 60, 3600, 86400].map((seconds) => seconds * 1000);
export const WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];
const MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

// The report's time range, and the UTC offsets in it. They come from the report, and not from the browser's database.
export const clock = JSON.parse(document.getElementById("clock").textContent);
const numberFormats = [0, 1, 2].map(
  (digits) => new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);

export function findOffset(time) {
  return clock.offsets.findLast((entry) => entry.start <= time) ?? clock.offsets[0];
}

/** Return a Date whose UTC fields are the wall-clock fields of `time`. */
function toWallDate(time) {
  return new Date(time + findOffset(time).offset);
}

export function formatTime(time) {
  const text = toWallDate(time).toISOString();
  return `${text.slice(0, 10)} ${text.slice(11, 19)} ${findOffset(time).name}`;
}

export function formatTimeOfDay(time, hasSeconds = false) {
  const text = toWallDate(time).toISOString();
  return text.slice(11, hasSeconds ? 19 : 16);
}

export function formatDay(time) {
  const date = toWallDate(time);
  return `${WEEKDAYS.at(date.getUTCDay() - 1)} ${date.toISOString().slice(0, 10)}`;
}

export function formatShortDay(time) {
  const date = toWallDate(time);
  return `${date.getUTCDate()} ${MONTHS[date.getUTCMonth()]}`;
}

export function formatNumber(value, decimals = 0) {
  return value === null ? "–" : numberFormats[decimals].format(value);
}

/** Format a fraction. Only a complete one is 100%, and only an empty one is 0%. */
export function formatCoverage(fraction) {
  const percent = Math.round(100 * fraction);
  if (percent === 100 && fraction < 0.9999) return ">99%";
  return percent === 0 && fraction > 0 ? "<1%" : `${percent}%`;
}

/** Format a duration with its two largest units, such as "2 h 5 min". */
export function formatDuration(duration) {
  if (duration < 9.5 * SECOND) return `${Number((duration / SECOND).toPrecision(2))} s`;
  const units = Object.entries({ d: DAY, h: HOUR, min: MINUTE, s: SECOND });
  const index = Math.min(
    units.findIndex(([, size]) => duration >= size),
    units.length - 2,
  );
  const [[majorName, majorSize], [minorName, minorSize]] = units.slice(index);
  const rounded = Math.round(duration / minorSize) * minorSize;
  const parts = [
    [Math.floor(rounded / majorSize), majorName],
    [(rounded % majorSize) / minorSize, minorName],
  ];
  return parts
    .filter(([count]) => count)
    .map(([count, name]) => `${formatNumber(count)} ${name}`)
    .join(" ");
}
