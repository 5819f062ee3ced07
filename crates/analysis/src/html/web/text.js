// Figures and names as people read them, in the units of the text report.

const wholeNumbers = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

/** @param {number} number */
export const count = (number) => wholeNumbers.format(number);

/** @param {number} number @param {string} one @param {string} many */
export const counted = (number, one, many) => `${count(number)} ${number === 1 ? one : many}`;

/** @param {number} share */
export const percent = (share) => `${share.toFixed(1)}%`;

/** @param {number} ns */
export function duration(ns) {
  if (ns < 1000) return `${Math.round(ns)} ns`;
  const [value, unit] = ns < 999.5e3 ? [ns / 1e3, "µs"] : ns < 999.5e6 ? [ns / 1e6, "ms"] : [ns / 1e9, "s"];
  return `${value < 99.95 ? value.toFixed(value < 9.995 ? 2 : 1) : count(value)} ${unit}`;
}

/** A time of the trace, fine enough to tell apart two that differ by `step`.
 * @param {number} ns @param {number} step */
export function instant(ns, step) {
  const digits = Math.max(0, Math.min(9, Math.ceil(9 - Math.log10(step) - 1e-9)));
  return `${(ns / 1e9).toFixed(digits)} s`;
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.floor(Math.log2(Math.max(1, Math.abs(size))) / 10);
  return power ? `${(size / 1024 ** power).toFixed(1)} ${"KMGTPE"[power - 1]}iB` : `${Math.round(size)} B`;
}

/** @param {number} change */
export const signedBytes = (change) => (change > 0 ? "+" : "") + bytes(change);

/** @param {{pid: Maybe, rank: Maybe}} process */
export function processName({ pid, rank }) {
  if (pid === null) return "All processes";
  return rank === null ? `Process ${pid}` : `Rank ${rank} (pid ${pid})`;
}

/** Escapes what would be invisible, or would reorder a line. @param {string} text */
export function printable(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`);
}

/** A test for texts that hold the parts of the query in order, where `*` stands between parts.
 * @param {string} query */
export function matcher(query) {
  const parts = query.trim().toLowerCase().split("*");
  return (/** @type {string} */ text) => {
    const lower = text.toLowerCase();
    let from = 0;
    return parts.every((part) => {
      const place = lower.indexOf(part, from);
      from = place + part.length;
      return place >= 0;
    });
  };
}

/** The first of 1, 2, 5, 10… that is at least `least`. @param {number} least */
export function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, least)));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

/** A number from 0 to 1 that a name keeps, for its colour. @param {string} name */
export function shade(name) {
  let hash = 7;
  for (let i = 0; i < name.length; i++) hash = Math.imul(hash ^ name.charCodeAt(i), 0x9e3779b1);
  return (hash >>> 8) / 2 ** 24;
}
