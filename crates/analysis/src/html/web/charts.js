// A line chart, for step times and for memory.

import { element, explainOnHover, shape } from "./dom.js";
import { count, roundStep } from "./text.js";

const CHART = { height: 190, left: 76, right: 20, top: 14, bottom: 26 };
const MOST_SERIES = 16;
/** A longer series is a line without dots. */
const MOST_DOTS = 150;

/** @typedef {{x: number, y: number, text: string, onclick: () => void, isOpen?: boolean}} Point */
/** @typedef {{name: string, points: Point[]}} Series */
/** A level is of bytes, and holds until its next point.
 * @typedef {{x: (x: number) => string, y: (y: number) => string, isLog?: boolean, isLevel?: boolean}} Axes */

/** The values to rule, and how high each value stands, from 0 to 1.
 * @param {number[]} ys @param {Axes} axes */
function scaleOf(ys, { isLog, isLevel }) {
  const high = Math.max(1, ...ys);
  if (isLog) {
    const low = Math.max(1, Math.min(high, ...ys.filter(Boolean))) / 1.5;
    const all = Array.from({ length: 16 }, (_, power) => (high > 300 * low ? [1] : [1, 3]).map((first) => first * 10 ** power));
    const height = (/** @type {number} */ y) => Math.log(Math.max(y, low) / low) / Math.log(high / low);
    return { rules: all.flat().filter((y) => y >= low && y <= high), height };
  }
  const low = Math.min(0, ...ys);
  const step = isLevel ? 2 ** Math.max(0, Math.ceil(Math.log2((high - low) / 5))) : roundStep((high - low) / 5);
  const first = Math.ceil(low / step);
  const rules = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
  return { rules, height: (/** @type {number} */ y) => (y - low) / (high - low) };
}

/** @param {Series[]} series @param {Axes} axes @param {number} width */
function plot(series, axes, width) {
  const { height, left, right, top, bottom } = CHART;
  const { isLevel } = axes;
  const all = series.flatMap(({ points }) => points);
  const [xs, scale] = [all.map(({ x }) => x), scaleOf(all.map(({ y }) => y), axes)];
  const firstX = Math.min(...xs);
  const rangeX = Math.max(1, Math.max(...xs) - firstX);
  const stepX = roundStep((rangeX * 90) / Math.max(90, width - left - right));
  const across = (/** @type {number} */ x) => left + ((x - firstX) / rangeX) * (width - left - right);
  const up = (/** @type {number} */ y) => top + (1 - scale.height(y)) * (height - top - bottom);

  const svg = shape("svg", { width, height });
  for (const y of scale.rules) {
    svg.append(shape("path", { class: "rule", d: `M${left} ${Math.round(up(y)) + 0.5}H${width - right}` }));
    svg.append(shape("text", { x: left - 8, y: up(y) + 4, "text-anchor": "end" }, y ? axes.y(y) : "0"));
  }
  for (let tick = 0; tick <= rangeX / stepX; tick++) {
    const x = (Math.ceil(firstX / stepX) + tick) * stepX;
    if (across(x) < width - right - 8) svg.append(shape("text", { x: across(x), y: height - 8, "text-anchor": "middle" }, axes.x(x)));
  }
  series.forEach(({ points }, place) => {
    const lines = points.filter(({ isOpen }) => !isOpen).map(({ x, y }) => (isLevel ? `H${across(x)}V${up(y)}` : `L${across(x)} ${up(y)}`));
    const d = `M${across(points[0].x)} ${up(points[0].y)}${lines.join("")}${isLevel ? `H${width - right}` : ""}`;
    const group = shape("g", { class: `series s${place % 8}` });
    group.append(shape("path", { class: "line", d }));
    for (const { x, y, isOpen } of points) {
      if (isOpen) group.append(shape("circle", { class: "line", cx: across(x), cy: up(y), r: 3 }));
      else if (points.length <= MOST_DOTS) group.append(shape("circle", { cx: across(x), cy: up(y), r: 2.2 }));
    }
    svg.append(group);
  });
  const placed = series.flatMap(({ name, points }) => points.map((point) => ({ name, point, x: across(point.x), y: up(point.y) })));
  return { svg, placed };
}

/** @param {string} title @param {Series[]} all @param {Axes} axes */
export function lineChart(title, all, axes) {
  const series = all.slice(0, MOST_SERIES);
  const ariaLabel = `${title}: arrows read each point, and Enter shows it in the timeline`;
  const area = element("div", { className: "chart", role: "application", tabIndex: 0, ariaLabel });
  let drawn = plot(series, axes, 600);
  new ResizeObserver(() => {
    drawn = plot(series, axes, area.clientWidth);
    area.replaceChildren(drawn.svg);
  }).observe(area);
  const closest = (/** @type {MouseEvent} */ { offsetX, offsetY }) => {
    const apart = (/** @type {{x: number, y: number}} */ { x, y }) => Math.hypot(x - offsetX, (y - offsetY) / 8);
    return drawn.placed.reduce((a, b) => (apart(b) < apart(a) ? b : a));
  };
  explainOnHover(area, (pointer) => [closest(pointer).point.text, closest(pointer).name]);
  area.onclick = (pointer) => closest(pointer).point.onclick();
  const readout = element("li", { ariaLive: "polite" });
  let cursor = -1;
  area.onkeydown = ({ key }) => {
    if (key === "Enter") drawn.placed[cursor]?.point.onclick();
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    cursor = Math.max(0, Math.min(drawn.placed.length - 1, cursor + (key === "ArrowLeft" ? -1 : 1)));
    const { name, point, x } = drawn.placed[cursor];
    readout.textContent = `${name}: ${point.text}`;
    drawn.svg.querySelector(".cursor")?.remove();
    drawn.svg.append(shape("path", { class: "cursor", d: `M${x} 0V${CHART.height - CHART.bottom}` }));
  };
  const names = series.map(({ name }, place) => element("li", {}, element("i", { className: `s${place % 8}` }), name));
  const rest = all.length > series.length && element("li", {}, `${count(all.length - series.length)} more are not drawn`);
  return element("div", { className: "card" }, area, element("ul", { className: "key" }, ...names, rest, readout));
}
