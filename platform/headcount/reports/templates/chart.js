// An interactive chart: zoom, pan and a readout, by mouse, touch and keyboard.

import { createButton, createElement } from "report/elements";
import { formatTime, SECOND } from "report/format";
import { createPlot } from "report/plot";

const MIN_VISIBLE_DURATION = 10 * SECOND;
const SCREEN_HEIGHT = 260;
const PRINT_SIZE = { width: 700, height: 200 };
const KEYBOARD_HELP = "Left and right arrows read values. Plus and minus zoom, P selects the peak, and 0 resets.";

/**
 * `data` has, for each point, `starts` and `ends`; `lines` of {values, color}; optionally `band`, the indices of an
 * upper and a lower line, and `peakLineIndex`; `missing` {starts, durations, causes}; `thresholds` of {level, label};
 * `changes` of {time, kind}; `describePoint(index)`; and optionally the `range` {start, end} of the x axis.
 */
export class Chart {
  #data;
  #plot;
  #container = createElement("div", { className: "chart", tabIndex: 0, role: "application" });
  #readout = createElement("output", {}, "Point at the chart, tap it, or focus it and press an arrow key.");
  #shouldClipPeaks = true;
  #selectedTime = null;
  #touchXs = new Map();

  constructor(parent, data, label) {
    this.#data = data;
    this.#container.ariaLabel = `${label}. ${KEYBOARD_HELP}`;
    parent.append(this.#createToolbar(), this.#container, this.#readout);
    this.#plot = createPlot(this.#container, data, {
      width: this.#container.clientWidth,
      height: SCREEN_HEIGHT,
      shouldClipPeaks: () => this.#shouldClipPeaks,
      onZoom: () => this.#updateCursor(),
    });
    new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width) this.#plot.setSize({ width: contentRect.width, height: SCREEN_HEIGHT });
    }).observe(this.#container);
    this.#container.onkeydown = (event) => this.#handleKey(event);
    const { over } = this.#plot;
    over.onpointerdown = over.onpointermove = (event) => this.#handlePointer(event);
    over.onpointerup = over.onpointercancel = (event) => this.#touchXs.delete(event.pointerId);
  }

  /** Zoom to [start, end] with a margin, and scroll the chart into view. */
  showInterval(start, end) {
    const { starts, ends } = this.#data;
    const index = Math.max(0, this.#findIndex(start));
    const margin = Math.max(end - start, 10 * (ends[index] - starts[index] || SECOND));
    this.#setRange(start - margin, end + margin);
    this.#selectTime(start);
    this.#container.focus({ preventScroll: true });
    this.#container.scrollIntoView({ block: "center" });
  }

  #createToolbar() {
    const toolbar = createElement(
      "div",
      { className: "toolbar" },
      createButton("+", () => this.#zoom(0.5), { ariaLabel: "Zoom in" }),
      createButton("−", () => this.#zoom(2), { ariaLabel: "Zoom out" }),
      createButton("←", () => this.#pan(-0.5), { ariaLabel: "Earlier" }),
      createButton("→", () => this.#pan(0.5), { ariaLabel: "Later" }),
      createButton("Reset", () => this.#zoom(Infinity)),
    );
    if (this.#data.peakLineIndex === undefined) return toolbar;
    const onchange = (event) => {
      this.#shouldClipPeaks = !event.target.checked;
      this.#pan(0);
    };
    toolbar.append(createElement("label", {}, createElement("input", { type: "checkbox", onchange }), "Full height"));
    return toolbar;
  }

  #setRange(min, max) {
    const [first, last] = [this.#plot.data[0][0], this.#plot.data[0].at(-1)];
    const duration = Math.min(Math.max(max - min, MIN_VISIBLE_DURATION), last - first);
    const start = Math.max(first, Math.min(min, last - duration));
    this.#plot.batch(() => this.#plot.setScale("x", { min: start, max: start + duration }));
  }

  /** Multiply the visible duration by `factor`, and keep `fixedTime` at its position. */
  #zoom(factor, fixedTime = this.#selectedTime) {
    const { min, max } = this.#plot.scales.x;
    if (factor === Infinity) return this.#setRange(-Infinity, Infinity);
    if (factor < 1 && max - min <= MIN_VISIBLE_DURATION) return;
    const center = fixedTime !== null && fixedTime >= min && fixedTime <= max ? fixedTime : (min + max) / 2;
    this.#setRange(center - factor * (center - min), center + factor * (max - center));
  }

  #pan(fraction) {
    const { min, max } = this.#plot.scales.x;
    this.#setRange(min + fraction * (max - min), max + fraction * (max - min));
  }

  /** Return the index of the last point that starts at or before `time`, or -1. */
  #findIndex(time) {
    return this.#data.starts.findLastIndex((start) => start <= time);
  }

  #selectTime(time) {
    const { ends, missing, describePoint } = this.#data;
    const index = this.#findIndex(time);
    const outageIndex = missing.starts.findIndex((start, at) => start <= time && time < start + missing.durations[at]);
    this.#selectedTime = time;
    this.#updateCursor();
    if (time < ends[index]) {
      this.#readout.value = describePoint(index);
    } else if (outageIndex < 0) {
      this.#readout.value = "No data";
    } else {
      const [start, duration] = [missing.starts[outageIndex], missing.durations[outageIndex]];
      const interval = `${formatTime(start)} to ${formatTime(start + duration)}`;
      this.#readout.value = `No data (${missing.causes[outageIndex]}) from ${interval}`;
    }
  }

  #selectIndex(index) {
    const { starts } = this.#data;
    const time = starts[Math.max(0, Math.min(index, starts.length - 1))];
    if (time === undefined) return;
    const { min, max } = this.#plot.scales.x;
    if (time < min || time > max) this.#setRange(time - (max - min) / 2, time + (max - min) / 2);
    this.#selectTime(time);
  }

  #updateCursor() {
    if (this.#selectedTime === null) return;
    this.#plot.setCursor({ left: this.#plot.valToPos(this.#selectedTime, "x"), top: 0 });
  }

  /** Return the index of the highest point that overlaps [min, max], or -1. */
  #findPeakIndex(min, max) {
    const { starts, ends, lines, peakLineIndex = 0 } = this.#data;
    const { values } = lines[peakLineIndex];
    let peakIndex = -1;
    for (let index = Math.max(0, this.#findIndex(min)); starts[index] <= max; index++) {
      if (ends[index] > min && (peakIndex < 0 || values[index] > values[peakIndex])) peakIndex = index;
    }
    return peakIndex;
  }

  #handleKey(event) {
    const { min, max } = this.#plot.scales.x;
    const index = this.#findIndex(this.#selectedTime ?? min);
    const actions = {
      ArrowLeft: () => this.#selectIndex(index - 1),
      ArrowRight: () => this.#selectIndex(index + 1),
      Home: () => this.#selectIndex(0),
      End: () => this.#selectIndex(Infinity),
      PageUp: () => this.#pan(-0.5),
      PageDown: () => this.#pan(0.5),
      p: () => this.#selectIndex(this.#findPeakIndex(min, max)),
      "+": () => this.#zoom(0.5),
      "=": () => this.#zoom(0.5),
      "-": () => this.#zoom(2),
      0: () => this.#zoom(Infinity),
    };
    const action = actions[event.key] ?? actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  /** One pointer reads a value, and two fingers zoom and pan. uPlot itself zooms to a range that a mouse drags. */
  #handlePointer(event) {
    const plot = this.#plot;
    const x = event.clientX - plot.over.getBoundingClientRect().left;
    if (event.pointerType === "touch") {
      event.preventDefault(); // Suppresses the emulated mouse events, which would start uPlot's drag.
      const previousX = this.#touchXs.get(event.pointerId);
      const otherX = [...this.#touchXs].find(([id]) => id !== event.pointerId)?.[1];
      this.#touchXs.set(event.pointerId, x);
      if (otherX !== undefined) {
        const factor = (previousX - otherX) / (x - otherX);
        if (factor > 0 && Number.isFinite(factor)) this.#zoom(factor, plot.posToVal(otherX, "x"));
        return;
      }
    }
    if (event.pointerType === "mouse" && event.buttons) return;
    // Where several points share the pixels under the pointer, select the highest, so that a spike can be read.
    const radius = event.pointerType === "touch" ? 8 : 2;
    const [min, time, max] = [x - radius, x, x + radius].map((position) => plot.posToVal(position, "x"));
    const isDense = this.#findIndex(max) - this.#findIndex(min) > 1;
    const peakIndex = isDense || !(time < this.#data.ends[this.#findIndex(time)]) ? this.#findPeakIndex(min, max) : -1;
    this.#selectTime(peakIndex < 0 ? time : this.#data.starts[peakIndex]);
  }
}

/** Append a static chart of the whole time range. The content that `parent` already has stays on the chart's page. */
export function appendPrintChart(parent, data, scale) {
  const container = createElement("div", { className: "print-chart" }, ...parent.children);
  parent.append(container);
  const plot = createPlot(container, data, { ...PRINT_SIZE, scale, shouldClipPeaks: () => true });
  plot.batch(() => {}); // Draws now. uPlot would draw in a microtask, which Firefox runs only after printing.
  const { canvas } = plot.ctx;
  plot.destroy();
  container.append(canvas); // The canvas alone can be scaled to the page by CSS.
}
