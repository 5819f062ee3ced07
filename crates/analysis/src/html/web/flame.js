// The flame graph: who launched each kernel, and who left the GPU idle. The outermost frame is on top.

import { grow } from "./branches.js";
import { byId, element, explainOnHover, link, note, section } from "./dom.js";
import { jumpTo } from "./jump.js";
import { data, legend, spans } from "./load.js";
import { goOn } from "./place.js";
import { counted, duration, matcher, percent, shade } from "./text.js";
import { reveal, searchBox, search, visit } from "./timeline.js";
import { laneOf, linked } from "./tracks.js";

/** @typedef {import("./branches.js").Branch} Branch */

const FRAME_PX = 21;
/** Frames with a smaller share of the view appear only on zooming in. */
const THINNEST = 0.002;

const area = element("div", { className: "flame" });
/** The figures of the frame that was last focused or touched. */
const reading = element("p", { className: "key" });
const frameBox = element("input", { type: "search", placeholder: "Find a frame", ariaLabel: "Find in the flame graph" });
const framesFound = element("span", { className: "note", role: "status" });
const measureBox = element("select", { ariaLabel: "Width of a frame" });
const nativeBox = element("select", { ariaLabel: "Frames" }, new Option("Python and operators"), new Option("Native frames too"));

/** @type {{root: Branch, focus: Branch}} */
let tree;

const isByTime = () => measureBox.value === "time_ns";

/** @param {Branch} branch */
function figureOf({ weight, leaves }) {
  const basis = leaves.some((leaf) => leaf.basis === "sampled") ? "sampled" : "measured";
  const dispatches = `${data.flame.estimates_dispatches ? "about " : ""}${counted(Math.round(weight), "dispatch", "dispatches")}`;
  const size = isByTime() ? `${duration(weight)} ${basis}` : dispatches;
  return `${size}, ${percent((100 * weight) / tree.root.weight)}`;
}

/** Goes to the longest idle time or call under a frame, or else to its kernel. @param {Branch} branch */
function toTimeline({ leaves }) {
  const key = (/** @type {Maybe} */ pid, /** @type {Maybe} */ path, /** @type {boolean} */ idle) => `${pid} ${path} ${idle}`;
  const wanted = new Set(leaves.map((leaf) => key(data.flame.processes[leaf.process].pid, leaf.path, leaf.idle)));
  const kernels = new Set(leaves.map((leaf) => leaf.kernel));
  /** @type {number[]} */
  const own = [];
  spans.path.forEach((path, span) => {
    if (path && wanted.has(key(legend.groups[laneOf(span).group].pid, path - 1, laneOf(span).kind === "idle"))) own.push(span);
  });
  own.sort((a, b) => spans.end[b] - spans.start[b] - (spans.end[a] - spans.start[a]));
  const fits = (/** @type {number} */ span) =>
    laneOf(span).kind === "idle" || linked(span).some((work) => laneOf(work).kind === "kernel" && kernels.has(spans.name[work] - 1));
  const span = own.slice(0, 200).find(fits) ?? own.at(0);
  const kernel = leaves.find((leaf) => leaf.kernel !== null)?.kernel ?? null;
  if (span === undefined) return jumpTo({ query: kernel === null ? "" : data.kernels[kernel].short });
  goOn(() => {
    searchBox.value = "";
    search(false);
    visit(span, true);
    reveal();
  });
}

/** @param {Branch} branch */
function readOut(branch) {
  reading.replaceChildren(element("span", {}, `${branch.name}: ${figureOf(branch)}`), link("Show in the timeline", () => toTimeline(branch)));
}

/** @param {Branch} branch @param {(name: string) => boolean} matches @returns {number} */
const weightFound = (branch, matches) =>
  matches(branch.name) || matches(branch.short) ? branch.weight : [...branch.children.values()].reduce((sum, child) => sum + weightFound(child, matches), 0);

function drawFlame() {
  const { root, focus } = tree;
  const hadFocus = area.contains(document.activeElement);
  const matches = frameBox.value.trim() ? matcher(frameBox.value) : undefined;
  let deepest = 0;
  /** @param {Branch} branch @param {number} depth @param {number} left @param {number} width */
  const box = (branch, depth, left, width) => {
    const onclick = () => {
      tree.focus = branch;
      drawFlame();
      readOut(branch);
    };
    const className = `${branch.sort} ${matches && !matches(branch.name) && !matches(branch.short) ? "dimmed" : ""}`;
    const button = element("button", { className, ariaLabel: `${branch.short}: ${figureOf(branch)}`, onclick }, branch.short);
    Object.assign(button.style, { top: `${depth * FRAME_PX}px`, left: `${left * 100}%`, width: `${width * 100}%` });
    button.style.setProperty("--shade", String(shade(branch.name)));
    button.onfocus = () => readOut(branch);
    explainOnHover(button, () => [branch.name, figureOf(branch)]);
    deepest = Math.max(deepest, depth);
    area.append(button);
    if (hadFocus && branch === focus) button.focus({ preventScroll: true });
  };
  /** @param {Branch} branch @param {number} depth @param {number} left */
  const descend = (branch, depth, left) => {
    box(branch, depth, left, branch.weight / focus.weight);
    const isIdle = (/** @type {Branch} */ child) => Number(child.sort === "idle");
    for (const child of [...branch.children.values()].sort((a, b) => isIdle(a) - isIdle(b) || b.weight - a.weight)) {
      if (child.weight >= THINNEST * focus.weight) descend(child, depth + 1, left);
      left += child.weight / focus.weight;
    }
  };
  const above = [];
  for (let branch = focus.parent; branch; branch = branch.parent) above.unshift(branch);
  area.replaceChildren();
  above.forEach((branch, depth) => box(branch, depth, 0, 1));
  descend(focus, above.length, 0);
  area.style.height = `${(deepest + 1) * FRAME_PX}px`;
  framesFound.textContent = matches ? `${percent((100 * weightFound(root, matches)) / root.weight)} found` : "";
}

function plant() {
  const root = grow(isByTime() ? "time_ns" : "dispatches", nativeBox.selectedIndex > 0);
  tree = { root, focus: root };
  reading.replaceChildren();
  drawFlame();
}

export const hasFlame = () => data.flame.leaves.some((leaf) => leaf.path !== null);

/** A link to the frames of a name. With `isIts`, it zooms to the innermost frame that all of those
 * leaves share. @param {string} text @param {string} name @param {(leaf: Leaf) => boolean} [isIts] */
export function flameLink(text, name, isIts) {
  const show = () => {
    /** @param {Branch} branch @returns {Branch} */
    const innermost = (branch) => {
      const [only, other] = [...branch.children.values()].filter((child) => isIts && child.leaves.some(isIts));
      return only && !other && only.children.size ? innermost(only) : branch;
    };
    frameBox.value = name;
    tree.focus = innermost(tree.root);
    drawFlame();
    readOut(tree.focus);
    history.replaceState(null, "", "#stacks");
    byId("stacks").scrollIntoView();
    frameBox.focus({ preventScroll: true });
  };
  return hasFlame() && link(text, () => {
    history.pushState(null, "");
    show();
  });
}

export function showStacks() {
  const { leaves, frames, left_out_ns } = data.flame;
  if (!hasFlame()) {
    const how = ["hsatrace profile", "hsatrace record --stacks"].map((command) => element("code", {}, command));
    const text = element("p", { className: "note" }, "Nothing here has a stack. To see which lines use the GPU and leave it idle, run ", how[0], " or ", how[1], ".");
    return section("stacks", "Flame graph", text);
  }
  if (leaves.some((leaf) => leaf.time_ns > 0)) measureBox.append(new Option("By time", "time_ns"));
  if (leaves.some((leaf) => leaf.dispatches > 0)) measureBox.append(new Option("By dispatches", "dispatches"));
  nativeBox.hidden = !frames.some((frame) => frame.python || frame.operator);
  measureBox.onchange = nativeBox.onchange = plant;
  frameBox.oninput = drawFlame;
  plant();
  const missing = left_out_ns ? ` Left out for want of room: ${duration(left_out_ns)}.` : "";
  const tools = element("div", { className: "tools" }, framesFound, frameBox, nativeBox, measureBox);
  section("stacks", "Flame graph", tools, element("div", { className: "card" }, area, reading), note(`Callers are on top, and kernels at the bottom. Click a frame to zoom.${missing}`));
}
