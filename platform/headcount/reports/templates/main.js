// Owns the page's state: which sections are rendered, the filter and the order of the overview, and printing.

import { createElement } from "report/elements";
import { decodePayload } from "report/payload";
import { renderCrossings, renderSeries } from "report/sections";

const MAX_HIGH_RESOLUTION_CHARTS = 100;
const MAX_PRINTED_ROWS = 20000; // Divided among the sections, for each kind of table.

const sections = [...document.querySelectorAll("details[data-payload]")];
const renderedSections = new Set();
const overviewBody = document.querySelector("#overview tbody");

function renderSection(section, print = null) {
  const { kind = "series", payload, cameraSection } = section.dataset;
  const label = section.querySelector("h3").textContent;
  const content = createElement("div", { className: "section-content" });
  (print ? document.getElementById(`printed-${kind}`) : section).append(content);
  if (print) content.append(createElement("h3", {}, `${kind === "series" ? "Occupancy" : "Crossings"} of ${label}`));
  const data = decodePayload(payload);
  if (kind === "crossings") return renderCrossings(content, label, data, print);
  const cameraData = cameraSection ? decodePayload(document.getElementById(cameraSection).dataset.payload) : data;
  renderSeries(content, label, data, cameraData, print);
}

function renderIfOpen(section) {
  if (!section.open || renderedSections.has(section)) return;
  renderedSections.add(section);
  renderSection(section);
}

function openLinkedSection(hash) {
  const section = sections.find(({ id }) => `#${id}` === hash);
  if (!section) return;
  Object.assign(section, { hidden: false, open: true });
  renderIfOpen(section);
  section.scrollIntoView();
}

function applyFilter(text) {
  const query = text.trim().toLowerCase();
  for (const element of document.querySelectorAll("[data-label]")) {
    element.hidden = !element.dataset.label.toLowerCase().includes(query);
  }
}

/** Sort the overview by the descending value of `data-KEY`. Rows without a value come last. */
function sortOverview(key) {
  const getValue = (row) => Number(row.dataset[key] || -Number.MAX_VALUE);
  overviewBody.append(...[...overviewBody.rows].sort((first, second) => getValue(second) - getValue(first)));
}

/** Render every section that the filter selects, whether or not it is open. */
function renderPrintedSections() {
  removePrintedSections();
  const selected = sections.filter((section) => !section.hidden);
  const scale = selected.length <= MAX_HIGH_RESOLUTION_CHARTS ? 2 : 1;
  const maxRowCount = Math.max(10, Math.floor(MAX_PRINTED_ROWS / selected.length));
  for (const section of selected) renderSection(section, { scale, maxRowCount });
}

function removePrintedSections() {
  for (const container of document.querySelectorAll("[id^=printed-]")) container.replaceChildren();
}

for (const section of sections) {
  section.ontoggle = () => renderIfOpen(section);
  renderIfOpen(section);
}
openLinkedSection(location.hash);
addEventListener("click", (event) => openLinkedSection(event.target.closest("a")?.hash));
addEventListener("beforeprint", renderPrintedSections);
addEventListener("afterprint", removePrintedSections);
document.getElementById("filter")?.addEventListener("input", (event) => applyFilter(event.target.value));
document.getElementById("order")?.addEventListener("change", (event) => sortOverview(event.target.value));
