// Keeps the reader's place in the address, so that Back, a reload and a link all return to it.

import { legend } from "./load.js";
import { arrange, choose, processBox, reveal, scene, search, searchBox, setView, showRow, viewport } from "./timeline.js";

const IN_TIMELINE = "#timeline?";
/** A browser limits how often the address may change. */
const SETTLE_MS = 150;

/** The place that the address last had, or would have if the reader had not moved. */
let known = "";
/** @type {ReturnType<typeof setTimeout> | undefined} */
let timer;

function placeInTimeline() {
  const fields = {
    view: [scene.from, scene.to].map(Math.round).join("_"),
    shade: scene.shaded?.join("_"),
    span: scene.chosen[0]?.toString(),
    process: processBox.value,
    [searchBox.dataset.match === "whole" ? "name" : "find"]: searchBox.value,
  };
  return IN_TIMELINE + new URLSearchParams(Object.entries(fields).flatMap(([key, value]) => (value ? [[key, value]] : [])));
}

function keepPlace() {
  clearTimeout(timer);
  if (placeInTimeline() !== known) history.replaceState(null, "", (known = placeInTimeline()));
}

/** Moves the reader, who can come Back to the section that they were in. @param {() => void} move */
export function goOn(move) {
  const origin = document.activeElement?.closest("section");
  if (origin) history.replaceState(null, "", `#${origin.id}`);
  history.pushState(null, "");
  move();
  known = "";
  keepPlace();
}

/** @param {URLSearchParams} fields */
function restoreTimeline(fields) {
  /** @param {string} key @returns {[number, number] | undefined} */
  const times = (key) => {
    const [from, to] = fields.get(key)?.split("_").map(Number) ?? [];
    return Number.isFinite(from + to) ? [from, to] : undefined;
  };
  const [view, span] = [times("view"), Number(fields.get("span") ?? -1)];
  processBox.value = fields.get("process") ?? "";
  processBox.selectedIndex = Math.max(0, processBox.selectedIndex);
  searchBox.value = fields.get("name") ?? fields.get("find") ?? "";
  scene.shaded = times("shade");
  choose(Number.isInteger(span) && span >= 0 && span < legend.spans ? span : undefined);
  arrange();
  search(fields.has("name"));
  if (view) setView(...view);
  scene.chosen.slice(0, 1).forEach(showRow);
  reveal();
}

function restore() {
  const { hash } = location;
  if (hash.startsWith(IN_TIMELINE)) restoreTimeline(new URLSearchParams(hash.slice(IN_TIMELINE.length)));
  known = placeInTimeline();
}

/** Goes to the place in the address. The page must be showing. */
export function followAddress() {
  restore();
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
  addEventListener("popstate", restore);
  viewport.addEventListener("change", () => {
    clearTimeout(timer);
    timer = setTimeout(keepPlace, SETTLE_MS);
  });
}
