// Builds DOM elements. Text is always inserted as text, never as markup.

import { formatNumber, WEEKDAYS } from "report/format";

const INITIAL_ROW_COUNT = 10;
const ROWS_PER_CLICK = 2000;
const MAX_NARROW_COLUMN_COUNT = 5; // More columns do not fit side by side on a phone.

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createButton(text, onclick, properties = {}) {
  return createElement("button", { type: "button", onclick, ...properties }, text);
}

/**
 * Return a titled table. Each of `columns` is {name, getCell(rowIndex), isNumeric}.
 * It shows `visibleRowCount` rows, and a button for the others. `note` goes below it.
 */
export function createTable({ title, columns, rowCount, visibleRowCount = INITIAL_ROW_COUNT, note }) {
  const section = createElement("section", { className: "table" }, createElement("h4", {}, title));
  if (rowCount === 0) {
    section.firstChild.append(": none");
    return section;
  }
  const createRow = (tag, getContent) => {
    const row = createElement("tr");
    for (const column of columns) {
      row.append(createElement(tag, { className: column.isNumeric ? "number" : "" }, getContent(column)));
      if (column !== columns[0]) row.lastChild.dataset.name = column.name;
    }
    return row;
  };
  const body = createElement("tbody");
  const footer = createElement("p", { className: "muted" });
  const appendRows = (count) => {
    const end = Math.min(rowCount, body.rows.length + count);
    for (let index = body.rows.length; index < end; index++) {
      body.append(createRow("td", (column) => column.getCell(index)));
    }
    footer.replaceChildren(note ?? "");
    if (end === rowCount) return;
    const label = `Show ${formatNumber(Math.min(rowCount - end, ROWS_PER_CLICK))} more`;
    footer.prepend(
      `${formatNumber(end)} of ${formatNumber(rowCount)} rows. `,
      createButton(label, () => appendRows(ROWS_PER_CLICK)),
      " ",
    );
  };
  appendRows(visibleRowCount);
  const header = createRow("th", (column) => column.name);
  const className = columns.length > MAX_NARROW_COLUMN_COUNT ? "stacked" : "";
  section.append(createElement("table", { className }, createElement("thead", {}, header), body), footer);
  return section;
}

/** Return a weekday-by-hour heat map of 168 `means`, of which the first is Monday at 00:00. */
export function createHeatMap(means) {
  const sorted = means.filter((mean) => mean !== null).sort((first, second) => first - second);
  // The color scale ends at the 97th percentile, so that one surge does not fade all other cells.
  const maxMean = sorted[Math.floor(0.97 * sorted.length)] || sorted.at(-1) || 1;
  const decimals = sorted.at(-1) < 9.95 ? 1 : 0;
  const hours = Array.from({ length: 24 }, (_, hour) => String(hour).padStart(2, "0"));
  const createCell = (mean) => {
    if (mean === null) return createElement("td", { className: "missing", ariaLabel: "no data" });
    const cell = createElement("td", {}, mean < 9999.5 ? mean.toFixed(decimals) : `${Math.round(mean / 1000)}k`);
    cell.style.setProperty("--level", `${Math.round(100 * Math.min(1, mean / maxMean))}%`);
    return cell;
  };
  const rows = [
    [createElement("td"), ...hours.map((hour) => createElement("th", { scope: "col" }, hour))],
    ...WEEKDAYS.map((weekday, index) => [
      createElement("th", { scope: "row" }, weekday),
      ...means.slice(24 * index, 24 * index + 24).map(createCell),
    ]),
  ];
  return createElement(
    "section",
    { className: "heat-map" },
    createElement("h4", {}, "Mean by weekday and hour"),
    createElement("table", {}, ...rows.map((cells) => createElement("tr", {}, ...cells))),
  );
}
