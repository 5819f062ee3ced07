// Lays spans out in rows: by process, then by thread or queue, then by depth.

import { legend, spans } from "./load.js";

/** Spans that would lie deeper share the last row. */
const DEEPEST = 12;
/** A GPU's stamps for one kernel's end and the next one's start may cross by this much. */
const STAMP_SLACK_NS = 1000;
/** The end of what never ended. */
const FOR_EVER = 2 ** 52;

/** @type {Record<Kind, [track: number, layer: number]>} */
const PLACES = {
  lost: [0, 0],
  unwatched: [0, 1],
  event: [0, 2],
  marker: [1, 0],
  call: [1, 1],
  idle: [1, 2],
  kernel: [2, 0],
  barrier: [2, 0],
  sample: [2, 3],
  copy: [3, 0],
};

/** @param {number} span */
export const laneOf = (span) => legend.lanes[spans.lane[span]];

/** The first place in a sorted list that holds more than `value`.
 * @param {ArrayLike<number>} sorted @param {number} value */
export function firstAbove(sorted, value, low = 0) {
  for (let high = sorted.length; low < high; ) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] > value) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** @param {Uint32Array} members @returns {Run} */
export function runOf(members) {
  const reach = new Float64Array(members.length);
  members.forEach((span, i) => (reach[i] = Math.max(i && reach[i - 1], spans.end[span])));
  return { spans: members, reach };
}

/** Whether two packets retired together, and so have one window between them.
 * @param {number} a @param {number} b */
function shareWindow(a, b) {
  return spans.end[a] === spans.end[b] && laneOf(a).look === "bounded" && laneOf(b).look === "bounded";
}

/** Gives each span the first row that is free, which for nested calls is their depth.
 * @param {number[]} members @param {number} slack @param {number} deepest */
function pack(members, slack, deepest) {
  const { start, end } = spans;
  /** @type {number[][]} */
  const packed = [];
  for (const span of members.sort((a, b) => start[a] - start[b] || end[b] - end[a])) {
    let depth = 0;
    for (; depth < Math.min(packed.length, deepest - 1); depth++) {
      const last = packed[depth][packed[depth].length - 1];
      const allowed = end[span] > end[last] ? slack : 0;
      if (end[last] <= start[span] + allowed || shareWindow(last, span)) break;
    }
    (packed[depth] ??= []).push(span);
  }
  return packed;
}

/** Cuts each window that starts before its call, as those of an earlier release can. */
function startWindowsAtTheirCalls() {
  /** @type {Map<number, number>[]} */
  const starts = legend.groups.map(() => new Map());
  spans.link.forEach((id, span) => id && laneOf(span).kind === "call" && starts[laneOf(span).group].set(id, spans.start[span]));
  spans.link.forEach((id, span) => {
    const called = laneOf(span).look === "bounded" ? starts[laneOf(span).group].get(id) : undefined;
    if (called === undefined || called > spans.end[span]) return;
    spans.lead[span] = Math.max(0, Math.min(spans.lead[span], spans.start[span] - called));
    spans.start[span] = Math.max(spans.start[span], called);
  });
}

if (legend.lanes.some(({ look }) => look === "bounded")) startWindowsAtTheirCalls();

const threadNames = new Map(legend.threads.map(([group, tid, name]) => [`${group} ${tid}`, name]));
const queueGpus = new Map(legend.queues.map(({ group, id, gpu_id }) => [`${group} ${id}`, gpu_id]));

/** The GPU of a queue's lane. @param {Lane} lane */
export const gpuOf = ({ group, id }) => queueGpus.get(`${group} ${id}`);

/** @param {Lane} lane */
export function trackName(lane) {
  const { group, kind, id } = lane;
  const [thread, gpu] = [threadNames.get(`${group} ${id}`), gpuOf(lane)];
  const queue = `Queue ${id}${typeof gpu === "number" ? `, GPU ${gpu}` : ""}`;
  return ["Gaps and events", `${thread ?? "Thread"} ${id}`, queue, "Copies"][PLACES[kind][0]];
}

/** @param {number[]} a @param {number[]} b */
const byKeys = (a, b) => a.reduce((order, key, i) => order || key - b[i], 0);

/** Spans that are packed together, in the order of the page. */
function layers() {
  /** @type {Map<string, {key: number[], lane: Lane, merged: boolean, members: number[]}>} */
  const all = new Map();
  const looks = ["measured", "failed", "bounded", "sampled", "open", "instant"];
  /** @param {Lane} lane @param {boolean} merged */
  const membersOf = (lane, merged) => {
    const [track, layer] = PLACES[lane.kind];
    const { rank, pid, file } = legend.groups[lane.group];
    const onGpu = track > 1 ? Math.max(0, ["measured", "bounded", "instant"].indexOf(lane.look)) : 0;
    const sort = merged ? 1 + looks.indexOf(lane.look) : 0;
    const key = [rank ?? -1, file, pid ?? -1, lane.group, track, lane.id, layer + onGpu, sort];
    const found = all.get(key.join()) ?? { key, lane, merged, members: [] };
    all.set(key.join(), found);
    return found.members;
  };
  /** @type {number[][]} */
  const known = [];
  spans.lane.forEach((id, span) => {
    const merged = spans.more[span] > 0;
    (known[id * 2 + Number(merged)] ??= membersOf(legend.lanes[id], merged)).push(span);
    const lane = legend.lanes[id];
    if (spans.end[span] === FOR_EVER && lane.look === "open") {
      const { exit_ns, file } = legend.groups[lane.group];
      spans.end[span] = Math.max(spans.start[span], exit_ns ?? legend.files[file].extent[1]);
    }
  });
  return [...all.values()].sort((a, b) => byKeys(a.key, b.key));
}

/** @type {Row[]} */
export const rows = [];
/** Each span's place in `rows`. */
export const rowOf = new Uint32Array(legend.spans);

let trackAbove = "";
for (const { key, lane, merged, members } of layers()) {
  const { group, kind, look } = lane;
  const onGpu = PLACES[kind][0] > 1;
  const sort = [kind === "idle" && "GPU idle", onGpu && look.replace("instant", "untimed"), merged && "merged"].filter(Boolean).join(", ");
  pack(members, onGpu ? STAMP_SLACK_NS : 0, merged ? 1 : DEEPEST).forEach((line, depth) => {
    const track = key.slice(0, 6).join();
    const startsTrack = track !== trackAbove;
    trackAbove = track;
    line.forEach((span) => (rowOf[span] = rows.length));
    const label = startsTrack ? trackName(lane) : depth ? "" : sort;
    rows.push({ ...runOf(Uint32Array.from(line)), group, kind, label, startsTrack, y: 0 });
  });
}

/** The packets that have this one's window, itself among them. @param {number} span */
export function windowMates(span) {
  if (laneOf(span).look !== "bounded") return [];
  const [{ spans: line, reach }, end] = [rows[rowOf[span]], spans.end[span]];
  return [...line.subarray(firstAbove(reach, end - 1), firstAbove(reach, end))].filter((other) => shareWindow(other, span));
}

/** The span of a run that holds `time`, or else the nearest. @param {Run} run @param {number} time */
export function nearest(run, time) {
  const place = Math.min(firstAbove(run.reach, time), run.spans.length - 1);
  const [before, after] = [run.spans[Math.max(0, place - 1)], run.spans[place]];
  return distance(before, time) < distance(after, time) ? before : after;
}

/** @param {number} span @param {number} time */
export const distance = (span, time) => Math.max(0, spans.start[span] - time, time - spans.end[span]);

/** A call's work, or the call that caused this work. @param {number} span */
export function linked(span) {
  const [id, { group, kind }, found] = [spans.link[span], laneOf(span), /** @type {number[]} */ ([])];
  for (let other = -1; id && (other = spans.link.indexOf(id, other + 1)) >= 0; ) {
    const lane = laneOf(other);
    if (lane.group === group && (lane.kind === "call") !== (kind === "call")) found.push(other);
  }
  return found;
}

/** The packet that a run of samples saw at the head of its queue, or else the span itself. */
export const subjectOf = (() => {
  const subjects = new Uint32Array(legend.spans).map((_, span) => span);
  /** @type {Map<string, Map<number, number>>} */
  const wanted = new Map();
  const keys = legend.lanes.map(({ group, id }) => `${group} ${id}`);
  legend.lanes.forEach(({ kind }, id) => kind === "sample" && wanted.set(keys[id], new Map()));
  const packets = keys.map((key) => wanted.get(key));
  for (const kinds of [["kernel", "barrier"], ["sample"]]) {
    spans.lane.forEach((id, span) => {
      const byIndex = packets[id];
      if (!byIndex || spans.more[span] || !kinds.includes(legend.lanes[id].kind)) return;
      if (kinds[0] === "sample") subjects[span] = byIndex.get(spans.index[span]) ?? span;
      else byIndex.set(spans.index[span], span);
    });
  }
  return subjects;
})();
