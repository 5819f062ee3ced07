// The mouse, touch and keys of the timeline.

import { describe } from "./describe.js";
import { byId, explainOnHover } from "./dom.js";
import { spans } from "./load.js";
import { ROW, RULER, timeAt } from "./paint.js";
import { arrange, canvas, choose, frameTime, processBox, redraw, scene, search, searchBox, setView, showAll, viewport, visit, visitFound } from "./timeline.js";
import { distance, nearest, rowOf, rows } from "./tracks.js";

/** How far a pointer may be from a slice, and how far it may move in a click. */
const REACH_PX = 4;

const nsPerPixel = () => timeAt(scene, 1) - timeAt(scene, 0);

/** @param {number} ns */
const pan = (ns) => setView(scene.from + ns, scene.to + ns);

/** @param {number} factor @param {number} [around] By default the selection, if it is in view. */
function zoom(factor, around) {
  const { from, to, chosen } = scene;
  const selected = (spans.start[chosen[0]] + spans.end[chosen[0]]) / 2;
  around ??= selected > from && selected < to ? selected : (from + to) / 2;
  setView(around - (around - from) * factor, around + (to - around) * factor);
}

/** @param {MouseEvent} pointer */
function spanUnder({ offsetX, offsetY }) {
  const [time, y] = [timeAt(scene, offsetX), offsetY + scene.scroll];
  const row = rows.find((row) => row.y >= 0 && y >= row.y && y < row.y + ROW);
  if (!row || offsetX < scene.gutter || offsetY < RULER) return undefined;
  const span = nearest(row, time);
  return distance(span, time) <= REACH_PX * nsPerPixel() ? span : undefined;
}

/** Moves the selection along its row, or to another row. @param {number} right @param {number} down */
function moveSelection(right, down) {
  const { from, to, chosen } = scene;
  const span = chosen.at(0);
  if (span !== undefined && right) {
    const line = rows[rowOf[span]].spans;
    return visit(line[line.indexOf(span) + right] ?? span);
  }
  const [start, end] = span === undefined ? [from, to] : [Math.max(from, spans.start[span]), Math.min(to, spans.end[span])];
  const middle = start <= end ? (start + end) / 2 : (from + to) / 2;
  const ahead = span === undefined ? rows : down > 0 ? rows.slice(rowOf[span] + 1) : rows.slice(0, rowOf[span]).reverse();
  // A row with nothing in view is passed over, so that the view stays.
  const inView = (/** @type {Row} */ row) =>
    [middle, (from + to) / 2].map((time) => nearest(row, time)).filter((near) => spans.end[near] >= from && spans.start[near] <= to);
  const next = ahead.filter((row) => row.y >= 0).flatMap(inView).at(0);
  if (next !== undefined) visit(next);
}

/** @param {number} [span] */
const frameSpan = (span) => span !== undefined && frameTime(spans.start[span], spans.end[span]);

/** @type {Record<string, (() => unknown) | undefined>} */
const KEYS = {
  w: () => zoom(0.5),
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  s: () => zoom(2),
  "-": () => zoom(2),
  a: () => pan((scene.from - scene.to) / 5),
  d: () => pan((scene.to - scene.from) / 5),
  0: showAll,
  f: () => frameSpan(scene.chosen.at(0)),
  escape: () => {
    scene.shaded = undefined;
    choose();
  },
  arrowleft: () => moveSelection(-1, 0),
  arrowright: () => moveSelection(1, 0),
  arrowup: () => moveSelection(0, -1),
  arrowdown: () => moveSelection(0, 1),
};

function listenToPointer() {
  /** Where each finger or button is that is down. @type {Map<number, number>} */
  const down = new Map();
  let travelled = 0;
  canvas.onpointerdown = (pointer) => {
    travelled = down.size ? Infinity : 0;
    down.set(pointer.pointerId, pointer.offsetX);
    canvas.setPointerCapture(pointer.pointerId);
  };
  canvas.onlostpointercapture = (pointer) => down.delete(pointer.pointerId);
  canvas.onpointermove = ({ pointerId, offsetX: x }) => {
    const lastX = down.get(pointerId);
    if (lastX === undefined) return;
    const otherX = [...down].find(([id]) => id !== pointerId)?.[1];
    const spread = (/** @type {number} */ one) => Math.max(2 * REACH_PX, Math.abs(one - (otherX ?? 0)));
    if (otherX === undefined) pan((lastX - x) * nsPerPixel());
    else zoom(spread(lastX) / spread(x), timeAt(scene, otherX));
    travelled += Math.abs(lastX - x);
    down.set(pointerId, x);
  };
  canvas.onclick = (pointer) => travelled < REACH_PX && choose(spanUnder(pointer));
  canvas.ondblclick = (pointer) => frameSpan(spanUnder(pointer));
  explainOnHover(canvas, (pointer) => {
    const span = pointer.buttons ? undefined : spanUnder(pointer);
    return span === undefined ? [] : describe(span, false);
  });
  // A plain wheel is left to scroll the page. A pinch on a touchpad comes as a wheel with Ctrl.
  canvas.addEventListener("wheel", (wheel) => {
    const { deltaX, deltaY } = wheel;
    if (wheel.ctrlKey || wheel.metaKey) {
      zoom(Math.exp(Math.max(-50, Math.min(50, deltaY)) / 100), timeAt(scene, Math.max(scene.gutter, wheel.offsetX)));
    } else if (wheel.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) pan((deltaX || deltaY) * nsPerPixel());
    else return;
    wheel.preventDefault();
  }, { passive: false });
}

export function listen() {
  listenToPointer();
  viewport.onscroll = redraw;
  viewport.onkeydown = (press) => {
    const act = press.ctrlKey || press.metaKey || press.altKey ? undefined : KEYS[press.key.toLowerCase()];
    if (act) press.preventDefault();
    act?.();
  };
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-all").onclick = showAll;
  processBox.onchange = arrange;
  searchBox.oninput = () => search(false);
  searchBox.onkeydown = (press) => {
    if (press.key === "Enter") visitFound(press.shiftKey ? -1 : 1);
  };
}
