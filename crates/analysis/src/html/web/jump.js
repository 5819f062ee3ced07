// Leads from a finding, a table or a chart to its place in the timeline.

import { legend, report, spans } from "./load.js";
import { RULER } from "./paint.js";
import { goOn } from "./place.js";
import { choose, foundSpans, frameTime, reveal, scene, search, searchBox, showAll, showEveryProcess, showRow, viewport, visit } from "./timeline.js";
import { distance, firstAbove, gpuOf, laneOf, linked, nearest, rows, subjectOf } from "./tracks.js";

/** `isGap` if the moment is one in which the GPU ran nothing. `call` was open in it.
 * @typedef {{pid?: number, rank?: Maybe, gpu_id?: number, query?: string, failed?: boolean,
 *   moment?: [number, number] | null, isGap?: boolean, call?: string}} Target */

/** @param {number[]} all @param {(span: number) => number} cost */
const least = (all, cost) => (all.length ? all.reduce((a, b) => (cost(b) < cost(a) ? b : a)) : undefined);

/** Chooses the call that was open in a gap, or else what ended it, and shows its GPU.
 * @param {Row[]} own The rows of its process. @param {Target} target @param {number} start @param {number} end */
function explainGap(own, { gpu_id, call }, start, end) {
  const isOnGpu = (/** @type {Row} */ row) =>
    ["kernel", "sample"].includes(row.kind) && (gpu_id === undefined || gpuOf(laneOf(row.spans[0])) === gpu_id);
  const later = own.filter(isOnGpu).map((row) => row.spans[Math.min(firstAbove(row.reach, end - 1), row.spans.length - 1)]);
  const work = least(later, (span) => distance(span, end));
  const middle = (start + end) / 2;
  const calls = own.filter((row) => row.kind === "call").map((row) => nearest(row, middle));
  const open = least(calls.filter((span) => legend.names[spans.name[span]] === call), (span) => distance(span, middle));
  const chosen = open ?? (work === undefined ? undefined : (linked(subjectOf[work]).at(0) ?? work));
  choose(chosen);
  for (const span of [chosen, work]) if (span !== undefined) showRow(span);
}

/** Brings the timeline on screen at a stretch of time, or else at a typical step. @param {Target} target */
function show(target) {
  const { pid, rank, query = "", moment, failed, isGap } = target;
  const isMeant = (/** @type {{pid: Maybe, rank: Maybe}} */ of) =>
    (pid === undefined || of.pid === pid) && (typeof rank !== "number" || of.rank === rank);
  const isOwn = (/** @type {{group: number}} */ { group }) => isMeant(legend.groups[group]);
  const { times, median_ns } = (pid !== undefined && report.processes.find(isMeant)?.steps) || report.steps;
  const oddness = (/** @type {number[]} */ step) => Math.abs(step[1] - (median_ns ?? 0));
  const stretch = moment ?? [...times].sort((a, b) => oddness(a) - oddness(b))[0];
  showEveryProcess();
  searchBox.value = query;
  search(!query.includes("*"));
  choose();
  scene.shaded = moment ? [moment[0], moment[0] + moment[1]] : undefined;
  if (stretch) {
    const margin = stretch[1] ? 0 : (median_ns ?? 1e7);
    frameTime(stretch[0] - margin, stretch[0] + stretch[1] + margin);
  } else showAll();
  viewport.scrollTop = (scene.bands.find(isOwn)?.y ?? 0) - RULER;
  const found = foundSpans(isOwn).filter((span) => !failed || laneOf(span).look === "failed");
  const inView = found.filter((span) => spans.end[span] >= scene.from && spans.start[span] <= scene.to);
  const longest = least(inView, (span) => spans.start[span] - spans.end[span]);
  if (isGap && scene.shaded) explainGap(rows.filter(isOwn), target, ...scene.shaded);
  else if (longest !== undefined) visit(longest, !stretch);
  else if (found.length && !moment) visit(found[0], true);
  reveal();
  viewport.focus({ preventScroll: true });
}

/** @param {Target} target */
export const jumpTo = (target) => goOn(() => show(target));
