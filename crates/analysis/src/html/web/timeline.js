// The timeline's state: what is in view, chosen and searched for.

import { stepsOf } from "./branches.js";
import { describe, groupName, nameOf } from "./describe.js";
import { byId, element, link, typed } from "./dom.js";
import { flameLink } from "./flame.js";
import { caveats, drawKey } from "./key.js";
import { data, legend, spans } from "./load.js";
import { HEADING, ROW, RULER, paintScene, penFor, readTheme } from "./paint.js";
import { count, duration, matcher } from "./text.js";
import { laneOf, linked, rowOf, rows, runOf, subjectOf, windowMates } from "./tracks.js";

const NARROWEST_NS = 200;
/** Buttons for the linked spans of one selection: at first, and each time that more are asked for. */
const FIRST_BUTTONS = 8;
const MORE_BUTTONS = 200;

export const viewport = byId("viewport");
export const canvas = typed("canvas", HTMLCanvasElement);
export const searchBox = typed("find", HTMLInputElement);
export const processBox = typed("process", HTMLSelectElement);

const firstNs = Math.min(...legend.files.map((file) => file.extent[0]));
const lastNs = Math.max(firstNs + NARROWEST_NS, ...legend.files.map((file) => file.extent[1]));

/** @type {Scene} */
export const scene = { from: firstNs, to: lastNs, width: 0, height: 0, gutter: 0, scroll: 0, bands: [], chosen: [] };
let theme = readTheme();
let frame = 0;

export function redraw() {
  const [from, to] = [Math.floor(scene.from / 1e3), Math.ceil(scene.to / 1e3)];
  byId("range").textContent = `${duration(scene.to - scene.from)} in view: --from ${from}us --to ${to}us`;
  viewport.dispatchEvent(new Event("change"));
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    const { clientWidth: width, clientHeight: height, scrollTop: scroll } = viewport;
    Object.assign(scene, { width, height, scroll, gutter: Math.min(176, Math.round(width / 4)) });
    if (width) paintScene(penFor(canvas, width, height), theme, scene);
  });
}

/** @param {number} from @param {number} to */
export function setView(from, to) {
  const length = Math.min(lastNs - firstNs, Math.max(NARROWEST_NS, to - from));
  scene.from = Math.max(firstNs, Math.min(lastNs - length, (from + to - length) / 2));
  scene.to = scene.from + length;
  redraw();
}

export const showAll = () => setView(firstNs, lastNs);

/** Shows a stretch of time with a margin. @param {number} from @param {number} to */
export const frameTime = (from, to) => setView(from - (to - from) / 8, to + (to - from) / 8);

/** Stacks the rows of the process that is asked for, or of all. */
export function arrange() {
  let y = RULER;
  scene.bands = [];
  for (const row of rows) {
    row.y = -1;
    if (processBox.value && Number(processBox.value) !== row.group) continue;
    if (scene.bands.at(-1)?.group !== row.group) {
      y += scene.bands.length ? 3 : 0;
      scene.bands.push({ group: row.group, y, height: 0 });
      y += HEADING - 2;
    }
    row.y = y += row.startsTrack ? 5 : 0;
    y += ROW;
    const band = scene.bands[scene.bands.length - 1];
    band.height = y - band.y;
  }
  byId("extent").style.height = `${y + 6}px`;
  scene.chosen = scene.chosen.filter((span) => rows[rowOf[span]].y >= 0);
  redraw();
}

/** A line of buttons that each choose a span. @param {string} title @param {number[]} list */
function buttons(title, list) {
  const line = element("div", { className: "links" }, title);
  const button = (/** @type {number} */ span) => link(nameOf(span).short, () => {
    visit(span);
    viewport.focus({ preventScroll: true });
  });
  /** @param {number} from @param {number} to */
  function add(from, to) {
    const added = list.slice(from, to).map(button);
    const more = link(`and ${count(list.length - to)} more`, () => {
      more.remove();
      add(to, to + MORE_BUTTONS).focus({ preventScroll: true });
    });
    line.append(...added, ...(to < list.length ? [more] : []));
    return added[0];
  }
  add(0, FIRST_BUTTONS);
  return list.length ? [line] : [];
}

/** The stack of a span or of its call, and the way to the flame graph.
 * @param {number} span @param {number[]} others Those linked to it. */
function stackOf(span, others) {
  const subject = subjectOf[span];
  const { kind } = laneOf(subject);
  const path = Math.max(0, ...[subject, ...(kind === "call" ? [] : others)].map((it) => spans.path[it])) - 1;
  if (path < 0) {
    const toKernel = kind === "kernel" && flameLink("Find it in the flame graph", nameOf(span).short);
    return toKernel ? [element("div", { className: "links" }, toKernel)] : [];
  }
  const { line } = data.flame.paths[path];
  const names = stepsOf(path, false).map((step) => step.short).reverse();
  const isIts = (/** @type {Leaf} */ leaf) => leaf.path === path && leaf.idle === (kind === "idle");
  const toFrames = flameLink("Show in the flame graph", line === null ? "" : data.flame.frames[line].short, isIts);
  return [element("div", { className: "links" }, `Stack: ${names.join(" < ")}`, toFrames)];
}

/** @param {number} [span] */
export function choose(span) {
  const others = span === undefined ? [] : linked(subjectOf[span]);
  scene.chosen = span === undefined ? [] : [span, ...others];
  redraw();
  if (span === undefined) return byId("chosen").replaceChildren();
  byId("chosen").replaceChildren(
    ...describe(span, true).map((line) => element("div", {}, line)),
    ...buttons(laneOf(span).kind === "call" ? "It launched" : "Launched by", others),
    ...stackOf(span, others),
    ...buttons("In the same slice", windowMates(span).filter((other) => other !== span)),
  );
}

/** Scrolls the timeline to a span's row. @param {number} span */
export function showRow(span) {
  const { y } = rows[rowOf[span]];
  viewport.scrollTop = Math.max(y + 2 * ROW - viewport.clientHeight, Math.min(viewport.scrollTop, y - RULER - ROW));
}

/** Scrolls the page to the timeline, and to the details of what is chosen. */
export function reveal() {
  byId("timeline").scrollIntoView();
  byId("chosen").scrollIntoView({ block: "nearest" });
}

/** Chooses a span and brings it into view. @param {number} span @param {boolean} zoom */
export function visit(span, zoom = false) {
  const [row, start, end] = [rows[rowOf[span]], spans.start[span], spans.end[span]];
  if (row.y < 0) showEveryProcess();
  const half = zoom ? Math.max(2 * (end - start), 5000) : (scene.to - scene.from) / 2;
  if (zoom || end < scene.from || start > scene.to) setView((start + end) / 2 - half, (start + end) / 2 + half);
  showRow(span);
  choose(span);
}

export function showEveryProcess() {
  processBox.value = "";
  arrange();
}

/** Dims all but the spans whose names match the search box.
 * @param {boolean} isWhole Whether it holds a whole name, which longer names do not match. */
export function search(isWhole) {
  const [query, known] = [searchBox.value.trim(), new Map()];
  const matches = matcher(query);
  searchBox.dataset.match = isWhole ? "whole" : "part";
  let total = 0;
  const isFound = (/** @type {number} */ span) => {
    const name = nameOf(span);
    if (!known.has(name)) known.set(name, isWhole ? name.short === searchBox.value : [name.short, name.name, name.symbol ?? ""].some(matches));
    return !spans.more[span] && known.get(name);
  };
  for (const row of rows) {
    row.found = query ? runOf(row.spans.filter(isFound)) : undefined;
    total += row.kind === "sample" ? 0 : (row.found?.spans.length ?? 0);
  }
  byId("found").textContent = query && `${count(total)} found${legend.grain_ns ? ", merged events aside" : ""}`;
  redraw();
}

/** What the search found, in order of time. @param {(row: Row) => boolean} isWanted */
export function foundSpans(isWanted) {
  const found = rows.filter((row) => row.kind !== "sample" && isWanted(row)).flatMap((row) => [...(row.found?.spans ?? [])]);
  return found.sort((a, b) => spans.start[a] - spans.start[b]);
}

/** @param {number} step 1 for the next, -1 for the one before. */
export function visitFound(step) {
  const found = foundSpans((row) => row.y >= 0);
  const place = found.indexOf(scene.chosen[0]);
  const next = place < 0 ? found.find((span) => spans.end[span] >= scene.from) : found.at((place + step) % found.length);
  if (!found.length) return;
  visit(next ?? found[0], true);
  reveal();
}

export function startTimeline() {
  arrange();
  processBox.append(...scene.bands.map(({ group }) => new Option(groupName(group), String(group))));
  processBox.hidden = scene.bands.length < 2;
  byId("caveats").append(...caveats());
  drawKey(theme);
  new ResizeObserver(redraw).observe(viewport);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    theme = readTheme();
    drawKey(theme);
    redraw();
  });
}
