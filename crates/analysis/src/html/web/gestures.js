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
  const shown = rows.filter((row) => row.y >= 0);
  const span = scene.chosen.at(0);
  if (span === undefined) return shown.length ? visit(nearest(shown[0], (scene.from + scene.to) / 2)) : undefined;
  const row = rows[rowOf[span]];
  const middle = (Math.max(scene.from, spans.start[span]) + Math.min(scene.to, spans.end[span])) / 2;
  const next = down ? nearest(shown[shown.indexOf(row) + down] ?? row, middle) : row.spans[row.spans.indexOf(span) + right];
  visit(next ?? span);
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
  escape: () => choose(),
  arrowleft: () => moveSelection(-1, 0),
  arrowright: () => moveSelection(1, 0),
  arrowup: () => moveSelection(0, -1),
  arrowdown: () => moveSelection(0, 1),
};

function listenToPointer() {
  let [lastX, travelled] = [0, 0];
  canvas.onpointerdown = (pointer) => {
    [lastX, travelled] = [pointer.clientX, 0];
    canvas.setPointerCapture(pointer.pointerId);
  };
  canvas.onpointermove = (pointer) => {
    if (!canvas.hasPointerCapture(pointer.pointerId)) return;
    pan((lastX - pointer.clientX) * nsPerPixel());
    [lastX, travelled] = [pointer.clientX, travelled + Math.abs(lastX - pointer.clientX)];
  };
  canvas.onclick = (pointer) => travelled < REACH_PX && choose(spanUnder(pointer));
  canvas.ondblclick = (pointer) => frameSpan(spanUnder(pointer));
  explainOnHover(canvas, (pointer) => {
    const span = pointer.buttons ? undefined : spanUnder(pointer);
    return span === undefined ? [] : describe(span, false);
  });
  // A plain wheel is left to scroll the page. A pinch comes as a wheel with Ctrl.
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
