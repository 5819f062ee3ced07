// Draws the timeline. The work goes with the number of pixels, not of spans.

import { groupName, nameOf } from "./describe.js";
import { element } from "./dom.js";
import { legend, spans } from "./load.js";
import { instant, roundStep, shade } from "./text.js";
import { firstAbove, laneOf, rowOf, rows, subjectOf, windowMates } from "./tracks.js";

export const RULER = 24;
export const HEADING = 26;
export const ROW = 20;
/** Links that are drawn from one call. */
const MOST_LINKS = 600;

/** @typedef {CanvasRenderingContext2D} Pen */

/** The first hue, the range of hues, and the saturation.
 * @type {Record<Hue, [number, number, number]>} */
const HUES = {
  kernel: [185, 55, 62],
  communication: [30, 6, 92],
  call: [95, 65, 42],
  marker: [255, 35, 52],
  copy: [318, 10, 58],
  idle: [350, 25, 70],
  barrier: [220, 0, 8],
  sample: [220, 0, 8],
  unwatched: [48, 0, 70],
  lost: [2, 0, 85],
  event: [2, 0, 85],
  failed: [2, 0, 85],
};

/** The page's colours and the textures of the looks, as they are now. */
export function readTheme() {
  const style = getComputedStyle(document.body);
  const [paper, ink, faint, line, wash, dimmed, lightness] = ["paper", "ink", "faint", "line", "wash", "dimmed", "slice-lightness"].map(
    (name) => style.getPropertyValue(`--${name}`),
  );
  /** @param {(x: number, y: number) => boolean} isPale */
  const texture = (isPale) => {
    const tile = element("canvas", { width: 6, height: 6 });
    const pen = /** @type {Pen} */ (tile.getContext("2d"));
    [pen.fillStyle, pen.globalAlpha] = [paper, 0.72];
    for (let i = 0; i < 36; i++) if (isPale(i % 6, Math.floor(i / 6))) pen.fillRect(i % 6, Math.floor(i / 6), 1, 1);
    return pen.createPattern(tile, "repeat");
  };
  /** @type {Partial<Record<Look, CanvasPattern | null>>} */
  const textures = {
    bounded: texture((x, y) => (x + y) % 6 < 3),
    sampled: texture((x, y) => x % 3 === 2 || (y + Math.floor(x / 3) * 3) % 6 > 2),
    open: texture((_, y) => y % 3 === 0),
  };
  /** @param {Hue} sort @param {number} variant */
  const colour = (sort, variant) => {
    const [hue, range, saturation] = HUES[sort];
    return `hsl(${hue + range * variant} ${saturation}% ${Number(lightness) + ((variant * 97) % 1) * 10 - 5}%)`;
  };
  return { paper, ink, faint, line, wash, dimmed, textures, colour, font: style.fontFamily, known: new Map() };
}

/** @typedef {ReturnType<typeof readTheme>} Theme */

/** @param {Theme} theme @param {number} span @returns {string} */
function colourOf(theme, span) {
  const [{ kind, look }, name] = [laneOf(subjectOf[span]), nameOf(span)];
  if (look === "failed") return theme.colour("failed", 0.5);
  let colour = theme.known.get(name);
  if (!colour) theme.known.set(name, (colour = theme.colour(name.communication ? "communication" : kind, shade(name.name))));
  return colour;
}

/** @param {HTMLCanvasElement} target @param {number} width @param {number} height */
export function penFor(target, width, height) {
  [target.width, target.height] = [width * devicePixelRatio, height * devicePixelRatio];
  Object.assign(target.style, { width: `${width}px`, height: `${height}px` });
  const pen = /** @type {Pen} */ (target.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

/** One slice, in the timeline or in its legend.
 * @param {Pen} pen @param {Theme} theme @param {string} colour @param {Look} look
 * @param {boolean} merged @param {number} x @param {number} y @param {number} width */
export function paintSlice(pen, theme, colour, look, merged, x, y, width) {
  const [top, height] = merged ? [y + 6, ROW - 12] : [y + 1, ROW - 2];
  pen.fillStyle = colour;
  if (look === "instant" && !merged) {
    pen.fillRect(x, top, 1, height);
    pen.fillRect(x - 2, top, 5, 5);
    return;
  }
  pen.fillRect(x, top, width, height);
  const texture = theme.textures[look];
  if (!texture) return;
  pen.fillStyle = texture;
  pen.fillRect(x, top, width, height);
}

/** @param {Scene} scene @param {number} time */
const xOf = ({ from, to, gutter, width }, time) => gutter + ((time - from) / (to - from)) * (width - gutter);

/** @param {Scene} scene @param {number} x */
export const timeAt = ({ from, to, gutter, width }, x) => from + ((x - gutter) / (width - gutter)) * (to - from);

/** Visits the spans in view, but only one of those that end in the same pixel.
 * @param {Scene} scene @param {Run} run
 * @param {(span: number, x: number, width: number) => void} visit */
function eachInView(scene, run, visit) {
  for (let place = firstAbove(run.reach, scene.from - 1); place < run.spans.length; ) {
    const span = run.spans[place];
    if (spans.start[span] > scene.to) return;
    const left = Math.floor(Math.max(scene.gutter, xOf(scene, spans.start[span])));
    const right = Math.max(left + 1, Math.round(Math.min(scene.width, xOf(scene, spans.end[span]))));
    visit(span, left, right - left);
    place = firstAbove(run.reach, Math.max(spans.end[span], timeAt(scene, right)), place + 1);
  }
}

/** @param {Pen} pen @param {string} text @param {number} x @param {number} y @param {number} room */
function fitText(pen, text, x, y, room) {
  const width = pen.measureText(text).width;
  const fits = Math.floor((text.length * room) / width) - 2;
  if (width <= room || fits > 1) pen.fillText(width <= room ? text : `${text.slice(0, fits)}…`, x, y, room);
}

/** @param {Pen} pen @param {Theme} theme @param {Scene} scene @param {Run} run @param {number} y
 * @param {boolean} isDimmed */
function paintRun(pen, theme, scene, run, y, isDimmed) {
  eachInView(scene, run, (span, x, width) => {
    const [merged, { look }] = [spans.more[span] > 0, laneOf(span)];
    paintSlice(pen, theme, isDimmed ? theme.dimmed : colourOf(theme, span), look, merged, x, y, width - Number(width > 3));
    if (width < 38 || merged) return;
    const mates = windowMates(span).length;
    const caption = mates > 1 ? `${mates} packets` : nameOf(span).short;
    if (theme.textures[look]) {
      // Text is hard to read on a texture.
      [pen.fillStyle, pen.globalAlpha] = [theme.paper, 0.75];
      pen.fillRect(x + 3, y + 4, Math.min(width - 7, pen.measureText(caption).width + 2), ROW - 8);
      pen.globalAlpha = 1;
    }
    pen.fillStyle = theme.ink;
    fitText(pen, caption, x + 4, y + ROW / 2 + 0.5, width - 8);
  });
}

/** @param {Pen} pen @param {Theme} theme @param {Scene} scene */
function paintRows(pen, theme, scene) {
  const { width, height, gutter, scroll } = scene;
  for (const row of rows) {
    const y = row.y - scroll;
    if (row.y < 0 || y < 0 || y > height) continue;
    pen.fillStyle = theme.line;
    if (row.startsTrack) pen.fillRect(0, y - 3, width, 1);
    pen.fillStyle = row.startsTrack ? theme.ink : theme.faint;
    fitText(pen, row.label, row.startsTrack ? 10 : 20, y + ROW / 2, gutter - 16);
    paintRun(pen, theme, scene, row, y, Boolean(row.found));
    if (row.found) paintRun(pen, theme, scene, row.found, y, false);
  }
}

/** Each process's heading, and a tint over it where its records were lost.
 * @param {Pen} pen @param {Theme} theme @param {Scene} scene */
function paintBands(pen, theme, scene) {
  const losses = rows.filter((row) => row.kind === "lost");
  for (const band of scene.bands) {
    const y = band.y - scene.scroll;
    if (y > scene.height || y + band.height < 0) continue;
    pen.fillStyle = theme.wash;
    pen.fillRect(0, y, scene.width, HEADING);
    pen.fillStyle = "rgb(230 60 50 / 14%)";
    for (const row of losses) {
      const { pid, file } = legend.groups[row.group];
      if (row.group !== band.group && (pid !== null || file !== legend.groups[band.group].file)) continue;
      eachInView(scene, row, (_, x, width) => pen.fillRect(x, y, Math.max(2, width), band.height));
    }
    pen.fillStyle = theme.ink;
    fitText(pen, groupName(band.group), 10, y + HEADING / 2, scene.width - 20);
  }
}

/** @param {Pen} pen @param {Scene} scene */
function paintShade(pen, scene) {
  const { shaded, from, to } = scene;
  if (!shaded || shaded[1] < from || shaded[0] > to) return;
  const [left, right] = [Math.max(from, shaded[0]), Math.min(to, shaded[1])].map((time) => xOf(scene, time));
  pen.fillStyle = "rgb(235 150 20 / 22%)";
  pen.fillRect(left, 0, Math.max(2, right - left), scene.height);
}

/** Outlines the chosen spans, and joins the first to the others.
 * @param {Pen} pen @param {Theme} theme @param {Scene} scene */
function paintChosen(pen, theme, scene) {
  const near = (/** @type {number} */ time) => Math.max(-1e4, Math.min(1e4, xOf(scene, time)));
  const boxes = scene.chosen.slice(0, MOST_LINKS).map((span) => ({
    x: near(spans.start[span]),
    right: near(spans.end[span]),
    y: rows[rowOf[span]].y - scene.scroll,
  }));
  pen.save();
  pen.beginPath();
  pen.rect(scene.gutter, 0, scene.width, scene.height);
  pen.clip();
  pen.strokeStyle = theme.ink;
  boxes.forEach(({ x, right, y }, place) => {
    pen.lineWidth = place ? 1 : 2;
    pen.strokeRect(x, y + 1, Math.max(2, right - x), ROW - 2);
    if (!place) return;
    const [first, middle] = [boxes[0], (boxes[0].y + y + ROW) / 2];
    pen.beginPath();
    pen.moveTo(first.x, first.y + ROW / 2);
    pen.bezierCurveTo(first.x, middle, x, middle, x, y + ROW / 2);
    pen.stroke();
  });
  pen.restore();
}

/** @param {Pen} pen @param {Theme} theme @param {Scene} scene */
export function paintScene(pen, theme, scene) {
  const { from, to, width, height, gutter } = scene;
  const step = roundStep(((to - from) * 105) / (width - gutter));
  const first = Math.ceil(from / step);
  const ticks = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
  pen.textBaseline = "middle";
  pen.fillStyle = theme.paper;
  pen.fillRect(0, 0, width, height);
  pen.fillStyle = theme.wash;
  for (const tick of ticks) pen.fillRect(Math.round(xOf(scene, tick)), 0, 1, height);
  pen.font = `600 12px ${theme.font}`;
  paintBands(pen, theme, scene);
  pen.font = `11.5px ${theme.font}`;
  paintShade(pen, scene);
  paintRows(pen, theme, scene);
  paintChosen(pen, theme, scene);
  pen.fillStyle = theme.paper;
  pen.fillRect(0, 0, width, RULER);
  pen.fillStyle = theme.faint;
  for (const tick of ticks) {
    const x = Math.round(xOf(scene, tick));
    pen.fillRect(x, RULER - 16, 1, 16);
    const label = instant(tick, step);
    if (x + 5 + pen.measureText(label).width < width) pen.fillText(label, x + 5, RULER / 2 + 1);
  }
}
