// The top of the page, with the findings, and its end, with what the trace lacks.

import { shortName } from "./describe.js";
import { byId, element, link, note, section } from "./dom.js";
import { jumpTo } from "./jump.js";
import { data, legend, report } from "./load.js";
import { count, counted, duration, instant, percent, processName } from "./text.js";

const FILES_NAMED = 3;
const GRAVE = ["collective-mismatch", "crash", "gpu-event", "hang", "out-of-memory"];
/** The findings whose moment is a gap in a GPU's work, or a call. */
const GAPS = ["collective-mismatch", "cpu-starved", "delayed-start", "exposed-copies", "idle-gaps", "launch-bound", "straggler"];

/** @param {string} label @param {string | false} value @param {Basis} [basis] */
function tile(label, value, basis) {
  const tag = basis === "sampled" && element("span", { className: "basis sampled" }, basis);
  return value ? [element("div", {}, element("dt", {}, label), element("dd", {}, value, tag))] : [];
}

/** One figure if the GPUs agree, and else their range. @param {string} label @param {keyof Load} field */
function loadTile(label, field) {
  const steady = report.gpus.every((gpu) => gpu.steady[field] !== null);
  const values = report.gpus.flatMap((gpu) => (steady ? gpu.steady : gpu)[field] ?? []);
  const ends = new Set([Math.min(...values), Math.max(...values)].map(percent));
  const basis = report.gpus.some((gpu) => gpu.basis === "sampled") ? "sampled" : null;
  return tile(steady ? `${label}, steady steps` : label, values.some(Boolean) && [...ends].join("–"), basis);
}

export function showHeadline() {
  const { files } = legend;
  const names = files.slice(0, FILES_NAMED).map((file) => file.name).join(", ");
  const title = files.length > FILES_NAMED ? `${names} and ${count(files.length - FILES_NAMED)} more` : names;
  const hosts = [...new Set(files.flatMap((file) => file.host ?? []))];
  const users = report.processes.filter((row) => row.uses_gpu);
  document.title = `${title} · hsatrace report`;
  byId("title").textContent = title;
  byId("origin").textContent = [
    hosts.length > FILES_NAMED ? `${count(hosts.length)} hosts` : hosts.join(", "),
    files[0]?.start_time?.replace(/\.\d+/, ""),
    report.window_ns && `only from ${report.window_ns.map((ns) => instant(ns, Math.min(1e6, report.duration_ns / 10))).join(" to ")}`,
    users.length === 1 ? processName(users[0]) : `${count(users.length)} processes`,
    counted(report.gpus.length, "GPU", "GPUs"),
    `hsatrace ${data.version}`,
  ].filter(Boolean).join(" · ");
  const calls = report.calls.reduce((sum, row) => sum + row.calls, 0);
  byId("tiles").append(
    ...tile(report.window_ns ? "Window" : "Duration", duration(report.duration_ns)),
    ...tile("Dispatches", count(report.kernels.reduce((sum, row) => sum + row.dispatches, 0))),
    ...tile("Calls", calls > 0 && count(calls)),
    ...tile("Median step", report.steps.median_ns !== null && duration(report.steps.median_ns)),
    ...loadTile("Busy", "busy_percent"),
    ...loadTile("Exposed comm.", "exposed_communication_percent"),
  );
}

/** @param {Finding} finding @param {number} place */
function findingCard({ id, text, cost_ns, symbol, name, pid, rank, gpu_id }, place) {
  const moment = data.moments[place];
  const query = moment ? "" : symbol ? shortName(symbol) : name;
  const way = id === "memory-growth"
    ? element("a", { href: "#memory" }, "Show the memory")
    : link("Show in the timeline", () => jumpTo({ pid, rank, gpu_id, moment, query, call: name, isGap: GAPS.includes(id), failed: id === "failed-calls" }));
  const cost = cost_ns !== null && element("span", { className: "cost" }, `costs ${duration(cost_ns)}`);
  const className = `card finding ${GRAVE.includes(id) ? "grave" : ""}`;
  const words = text.replace(/(\d) ([nµm]?s)\b/g, "$1\u00a0$2").split(/`([\w -]+)`/).map((part, i) => (i % 2 ? element("code", {}, part) : part));
  return element("li", { className }, element("div", {}, element("h3", {}, id), cost, way), element("p", {}, ...words));
}

export function showFindings() {
  const warnings = [
    !report.complete && "The trace was cut short: what came after its last record is unknown.",
    report.lost.length > 0 && "Records were lost, so counts and times are lower bounds.",
    !report.kernels.length && !report.calls.length && "No dispatch or call was recorded in this time.",
    ...report.notices,
  ].flatMap((text) => (text ? element("p", { className: "caveat" }, text) : []));
  const cards = report.findings.map(findingCard);
  const verdicts = report.verdicts.map(({ text }) => element("pre", { className: "card verdict" }, text.join("\n")));
  byId("findings").append(...warnings, ...verdicts, cards.length ? element("ol", {}, ...cards) : element("p", {}, "No findings."));
}

export function showOmissions() {
  const lines = [
    ...report.lost.map(({ what, count: lost, cause }) => `Lost: ${lost === null ? "an unknown number of" : count(lost)} ${what === "any" ? "" : `${what} `}records: ${cause}`),
    ...report.not_watched.map(({ what, longest_ns, cause }) => `Not watched: ${what}, for up to ${duration(longest_ns)}: ${cause}`),
    ...(report.complete ? [] : ["The trace was cut short."]),
  ];
  const list = element("ul", { className: "card omissions" }, ...lines.map((line) => element("li", {}, line)));
  section("omissions", "Lost or not watched", lines.length ? list : note("The trace records no loss, and no time when watching stopped."));
}
