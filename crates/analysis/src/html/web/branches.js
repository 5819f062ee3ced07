// The flame graph's tree: GPU time and idle time, from the outermost frame to the kernel.

import { data } from "./load.js";

/** `short` is what a box shows. `leaves` are all that pass through it.
 * @typedef {{name: string, short: string, sort: string}} Step
 * @typedef {Step & {weight: number, leaves: Leaf[], parent?: Branch, children: Map<string, Branch>}} Branch */

/** @param {string} name @param {string} sort @returns {Step} */
const plainStep = (name, sort) => ({ name, short: name, sort });

/** A path's frames, outermost first. Unless `isWhole`, a stack that has Python frames keeps only
 * those and its operators. @param {Maybe} id @param {boolean} isWhole @returns {Step[]} */
export function stepsOf(id, isWhole) {
  if (id === null) return [plainStep("[no stack]", "cut")];
  const path = data.flame.paths[id];
  const frames = path.frames.map((frame) => data.flame.frames[frame]).reverse();
  const keepsAll = isWhole || !frames.some((frame) => frame.python || frame.operator);
  const steps = path.cut ? [plainStep("[cut: outer frames unknown]", "cut")] : [];
  for (const { name, short, python, operator } of frames) {
    if (keepsAll || python) steps.push({ name, short, sort: python ? "python" : "frame" });
    else if (operator && operator !== steps.at(-1)?.name) steps.push(plainStep(operator, "operator"));
  }
  return steps;
}

/** @param {Leaf} leaf @returns {Step} */
function lastStep({ idle, kernel }) {
  if (idle || kernel === null) return idle ? plainStep("[idle]", "idle") : plainStep("[unnamed]", "kernel");
  const { name, short, communication } = data.kernels[kernel];
  return { name, short, sort: communication ? "collective" : "kernel" };
}

/** @param {"dispatches" | "time_ns"} measure @param {boolean} isWhole */
export function grow(measure, isWhole) {
  const leaves = data.flame.leaves.filter((leaf) => leaf[measure] > 0);
  const hasIdle = leaves.some((leaf) => leaf.idle);
  const hasSeveral = leaves.some((leaf) => leaf.process !== leaves[0].process);
  /** @type {Branch} */
  const root = { ...plainStep("all", "root"), weight: 0, leaves, children: new Map() };
  for (const leaf of leaves) {
    const side = hasIdle ? [leaf.idle ? plainStep("GPU idle", "idle") : plainStep("GPU time", "root")] : [];
    const process = hasSeveral ? [plainStep(data.flame.processes[leaf.process].name, "root")] : [];
    root.weight += leaf[measure];
    let parent = root;
    for (const step of [...side, ...process, ...stepsOf(leaf.path, isWhole), lastStep(leaf)]) {
      /** @type {Branch} */
      const branch = parent.children.get(step.sort + step.name) ?? { ...step, weight: 0, leaves: [], parent, children: new Map() };
      parent.children.set(step.sort + step.name, branch);
      branch.weight += leaf[measure];
      branch.leaves.push(leaf);
      parent = branch;
    }
  }
  return root;
}
