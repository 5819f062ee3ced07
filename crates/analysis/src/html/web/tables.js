// The report's tables. Every figure but a mean is the report's own.

import { lineChart } from "./charts.js";
import { shortName } from "./describe.js";
import { element, link, note, section } from "./dom.js";
import { data, report } from "./load.js";
import { table, tableSection } from "./table.js";
import { bytes, count, duration, instant, percent, processName, signedBytes } from "./text.js";
import { jumpTo } from "./timeline.js";

/** @param {Maybe} ns @param {number} times */
const mean = (ns, times) => (ns === null || !times ? null : ns / times);

/** @param {number} perSecond */
const rate = (perSecond) => `${bytes(perSecond)}/s`;

/** A name that leads to its events. @param {string} query @param {string} title */
const finder = (query, title = query) => Object.assign(link(query, () => jumpTo({ query })), { title });

export function showGpus() {
  tableSection("GPUs", report.gpus, [
    ["Index", (row) => row.gpu_index, String],
    ["GPU", (row) => row.gpu_id, String],
    ["Name", (row) => row.name],
    ["Host", (row) => row.host],
    ["Rank", (row) => row.rank, String],
    ["Dispatches", (row) => row.dispatches, count],
    ["Busy", (row) => row.busy_percent, percent],
    ["Busy, steady", (row) => row.steady.busy_percent, percent],
    ["Exposed comm.", (row) => row.exposed_communication_percent, percent],
    ["Exposed, steady", (row) => row.steady.exposed_communication_percent, percent],
    ["Basis", (row) => row.basis],
  ]);
  tableSection("Processes", report.processes.length > 1 ? report.processes : [], [
    ["Pid", (row) => row.pid, String],
    ["Rank", (row) => row.rank, String],
    ["Label", (row) => row.label],
    ["Host", (row) => row.host],
    ["Dispatches", (row) => row.dispatches, count],
    ["Steps", (row) => row.steps.count || null, count],
    ["Median step", (row) => row.steps.median_ns, duration],
    ["In collectives", (row) => row.communication_percent, percent],
    ["Command", (row) => row.command, null, (row) => element("span", { title: row.command ?? "" }, row.command)],
  ]);
}

export function showSteps() {
  const stepping = report.processes.filter(({ steps }) => steps.times.length);
  if (!stepping.length) return;
  const series = stepping.map((process) => {
    const { times, count: all } = process.steps;
    const each = (all - 1) / times.length;
    const points = times.map(([start, ns], place) => ({
      x: Math.round(place * each) + 1,
      y: ns,
      text: `${duration(ns)}${each > 1 ? " on average" : ""}, from ${instant(start, 1e6)}`,
      onclick: () => jumpTo({ pid: process.pid, rank: process.rank, moment: [start, ns * each] }),
    }));
    return { name: processName(process), points };
  });
  const ceiling = 3 * stepping.reduce((most, { steps }) => Math.max(most, steps.median_ns ?? 0), 0);
  const isCut = series.some(({ points }) => points.some(({ y }) => y > ceiling));
  section(
    "steps",
    "Steps",
    element("p", {}, data.steps),
    lineChart("Step times", series, { x: (x) => `step ${count(x)}`, y: duration, ceiling }),
    note(`Click a step to see it in the timeline.${isCut ? " ▲ marks one over three times the median." : ""}`),
  );
}

export function showKernels() {
  // No sample says only that it is small.
  const timeOf = (/** @type {JobReport["kernels"][0]} */ row) => (row.samples === 0 ? null : row.time_ns);
  const hasBasis = (/** @type {Basis} */ basis) => report.kernels.some((row) => row.basis === basis);
  const remarks = [
    hasBasis("sampled") && "A sampled time is an estimate, from how often the kernel headed its queue.",
    hasBasis(null) && "A kernel with no basis was neither measured nor sampled. Bounded windows are never added up.",
  ];
  tableSection("Kernels", report.kernels, [
    ["Kernel", (row) => row.kernel ?? "[unnamed]", null, (row) => finder(shortName(row.symbol), row.kernel ?? "")],
    ["Time", timeOf, duration],
    ["Share", (row) => (timeOf(row) === null ? null : row.time_percent), percent, ({ time_percent: share, basis }) => {
      const bar = element("span", { className: `bar ${basis}` });
      bar.style.setProperty("--share", `${share}%`);
      return element("span", {}, percent(share ?? 0), bar);
    }],
    ["Dispatches", (row) => row.dispatches, count],
    ["Mean", (row) => mean(timeOf(row), row.dispatches), duration],
    ["Basis", (row) => row.basis],
  ], remarks.filter(Boolean).join(" "));
}

export function showHostWork() {
  tableSection("Calls", report.calls, [
    ["Function", (row) => row.name, null, (row) => finder(row.name)],
    ["Domain", (row) => row.domain],
    ["Time", (row) => row.time_ns, duration],
    ["Calls", (row) => row.calls, count],
    ["Errors", (row) => row.errors, count],
    ["Mean", (row) => mean(row.time_ns, row.calls), duration],
    ["Longest", (row) => row.longest_ns, duration],
  ]);
  tableSection("Markers", report.markers, [
    ["Text", (row) => row.text, null, (row) => finder(row.text)],
    ["Time", (row) => row.time_ns, duration],
    ["Count", (row) => row.count, count],
    ["Mean", (row) => mean(row.time_ns, row.count), duration],
  ]);
  tableSection("Copies", report.copies, [
    ["Direction", (row) => row.direction],
    ["Copies", (row) => row.copies, count],
    ["Bytes", (row) => row.bytes, bytes],
    ["Measured", (row) => row.measured, count],
    ["Their time", (row) => row.time_ns, duration],
    ["Bandwidth", (row) => row.bytes_per_s, rate],
  ]);
  tableSection("Collectives", report.collectives, [
    ["Operation", (row) => row.name, null, (row) => finder(row.name)],
    ["GPU time", (row) => row.time_ns, duration],
    ["Calls", (row) => row.calls, count],
    ["Ranks", (row) => row.world_size, count],
    ["Bytes", (row) => row.bytes, bytes],
    ["Bandwidth", (row) => row.bytes_per_s, rate],
    ["Basis", (row) => row.basis],
  ]);
}

export function showMemory() {
  if (!report.memory.length) return;
  const series = report.memory.map((pool) => ({
    name: [processName(pool), pool.space, pool.gpu_id !== null && `GPU ${pool.gpu_id}`].filter(Boolean).join(", "),
    points: pool.over_time.map(([x, y]) => ({
      x,
      y,
      text: `${signedBytes(y)} at ${instant(x, 1e6)}`,
      onclick: () => jumpTo({ pid: pool.pid, rank: pool.rank, moment: [x, 0] }),
    })),
  }));
  section(
    "memory",
    "Memory",
    lineChart("Live memory", series, { x: duration, y: signedBytes, isLevel: true }),
    note("Live memory, against the trace's start. Each point is the level at the end of a slice of time, so a brief peak may show only in the table."),
    ...table(report.memory, [
      ["Process", processName],
      ["Space", (row) => row.space],
      ["GPU", (row) => row.gpu_id, String],
      ["Allocations", (row) => row.allocations, count],
      ["Frees", (row) => row.frees, count],
      ["Allocated", (row) => row.allocated_bytes, bytes],
      ["Peak", (row) => row.peak_change_bytes, signedBytes],
      ["At end", (row) => row.change_bytes, signedBytes],
    ], "Memory"),
  );
}
