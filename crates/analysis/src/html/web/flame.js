// The flame graph: who launched each kernel, outermost frame on top.

import { element, explainOnHover, note, section } from "./dom.js";
import { data } from "./load.js";
import { count, counted, duration, percent, shade } from "./text.js";

const FRAME_PX = 21;
/** Frames with a smaller share of the view appear only on zooming in. */
const THINNEST = 0.002;

/** The figures of the frame that was last focused or touched. */
const reading = element("p", { className: "key" });

/** @typedef {{name: string, sort: string, weight: number, parent?: Branch, children: Map<string, Branch>}} Branch */

/** @param {"dispatches" | "time_ns"} measure */
function grow(measure) {
  const { frames, paths, leaves } = data.flame;
  /** @type {Branch} */
  const root = { name: "all", sort: "root", weight: 0, children: new Map() };
  for (const leaf of leaves) {
    const [path, kernel] = [paths[leaf.path], data.kernels[leaf.kernel]];
    const steps = path.frames.map((frame) => [frames[frame], "frame"]).reverse();
    if (path.cut) steps.unshift(["[cut: outer frames unknown]", "cut"]);
    steps.push([kernel.short, kernel.communication ? "collective" : "kernel"]);
    root.weight += leaf[measure];
    let parent = root;
    for (const [name, sort] of steps) {
      const branch = parent.children.get(sort + name) ?? { name, sort, weight: 0, parent, children: new Map() };
      parent.children.set(sort + name, branch);
      branch.weight += leaf[measure];
      parent = branch;
    }
  }
  return root;
}

/** @param {HTMLElement} area @param {Branch} root @param {Branch} focus @param {(weight: number) => string} show */
function drawFlame(area, root, focus, show) {
  const hadFocus = area.contains(document.activeElement);
  let deepest = 0;
  /** @param {Branch} branch @param {number} depth @param {number} left @param {number} width */
  const box = (branch, depth, left, width) => {
    const figure = `${show(branch.weight)}, ${percent((100 * branch.weight) / root.weight)}`;
    const onclick = () => {
      drawFlame(area, root, branch, show);
      reading.textContent = button.ariaLabel;
    };
    const button = element("button", { className: branch.sort, ariaLabel: `${branch.name}: ${figure}`, onclick }, branch.name);
    Object.assign(button.style, { top: `${depth * FRAME_PX}px`, left: `${left * 100}%`, width: `${width * 100}%` });
    button.style.setProperty("--shade", String(shade(branch.name)));
    button.onfocus = () => (reading.textContent = button.ariaLabel);
    explainOnHover(button, () => [branch.name, figure]);
    deepest = Math.max(deepest, depth);
    area.append(button);
    if (hadFocus && branch === focus) button.focus({ preventScroll: true });
  };
  /** @param {Branch} branch @param {number} depth @param {number} left */
  const descend = (branch, depth, left) => {
    box(branch, depth, left, branch.weight / focus.weight);
    for (const child of [...branch.children.values()].sort((a, b) => b.weight - a.weight)) {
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
}

export function showStacks() {
  const { leaves, stackless } = data.flame;
  if (!leaves.length) {
    const how = element("code", {}, "hsatrace record --stacks");
    const text = element("p", { className: "note" }, "No dispatch here has a stack. To see which code launched each kernel, record with ", how, ".");
    return section("stacks", "Launch stacks", text);
  }
  const total = (/** @type {"dispatches" | "measured" | "time_ns"} */ field) => leaves.reduce((sum, leaf) => sum + leaf[field], 0);
  const area = element("div", { className: "flame" });
  const choice = element("select", { ariaLabel: "Width of a frame" }, new Option("By dispatches"));
  if (total("time_ns")) choice.append(new Option(`By GPU time of the ${count(total("measured"))} measured of ${count(total("dispatches"))}`));
  const draw = () => {
    reading.textContent = "";
    const root = grow(choice.selectedIndex ? "time_ns" : "dispatches");
    drawFlame(area, root, root, (weight) => (choice.selectedIndex ? `${duration(weight)} measured` : counted(weight, "dispatch", "dispatches")));
  };
  choice.onchange = draw;
  draw();
  const missing = stackless ? ` Left out for want of a stack: ${counted(stackless, "dispatch", "dispatches")}.` : "";
  section("stacks", "Launch stacks", choice, element("div", { className: "card" }, area, reading), note(`Callers are on top, and kernels at the bottom. Click a frame to zoom.${missing}`));
}
