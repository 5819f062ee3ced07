// How to read the timeline: its legend, and what it leaves out.

import { byId, element } from "./dom.js";
import { data, legend, spans } from "./load.js";
import { paintSlice, penFor } from "./paint.js";
import { count, counted, duration } from "./text.js";
import { rows } from "./tracks.js";

/** The three sorts of time, and whichever other looks this trace has.
 * @param {ReturnType<typeof import("./paint.js").readTheme>} theme */
export function drawKey(theme) {
  const has = (/** @type {Kind | Look} */ word) => legend.lanes.some(({ kind, look }) => kind === word || look === word);
  /** @type {[isShown: boolean, text: string, hue: Hue, look: Look][]} */
  const entries = [
    [true, "measured", "kernel", "measured"],
    [true, "sampled: an estimate", "kernel", "sampled"],
    [true, "bounded: ran somewhere in a window", "kernel", "bounded"],
    [has("instant"), "no length", "kernel", "instant"],
    [has("open"), "one end not seen", "call", "open"],
    [legend.grain_ns > 0, "merged", "kernel", "measured"],
    [data.kernels.some((kernel) => kernel.communication), "collective", "communication", "measured"],
    [has("barrier"), "barrier", "barrier", "measured"],
    [has("copy"), "copy", "copy", "measured"],
    [has("call"), "call", "call", "measured"],
    [has("idle"), "a thread's line while its GPU was idle", "idle", "sampled"],
    [has("marker"), "marker", "marker", "measured"],
    [has("failed"), "failed call", "failed", "measured"],
    [has("lost"), "lost", "lost", "bounded"],
    [has("unwatched"), "not watched", "unwatched", "measured"],
  ];
  const items = entries.filter(([isShown]) => isShown).map(([, text, hue, look]) => {
    const [swatch, x] = [element("canvas", {}), look === "instant" ? 8 : 0];
    paintSlice(penFor(swatch, 18, 14), theme, theme.colour(hue, 0.5), look, text === "merged", x, -3, 18);
    return element("li", {}, swatch, text);
  });
  byId("key").replaceChildren(...items);
}

export function caveats() {
  const { grain_ns, not_drawn, files } = legend;
  const merged = spans.more.reduce((sum, more) => sum + (more && more + 1), 0);
  return [
    grain_ns > 0 &&
      `To keep this page small, ${count(merged)} events shorter than ${duration(grain_ns)} were merged with their ` +
        "neighbours. The tables count every event. For full detail, run hsatrace report again with --from and --to.",
    not_drawn > 0 &&
      `Not drawn: ${counted(not_drawn, "event", "events")} with no time, or on more threads and queues than a page holds.`,
    files.length > 1 && "Times count from each file's own start, so files line up only if they began together.",
    rows.length === 0 && "Nothing was recorded in this time.",
  ].flatMap((text) => (text ? element("p", { className: "caveat" }, text) : []));
}
