// A table that sorts and searches.

import { element, link, note, section } from "./dom.js";
import { count, matcher } from "./text.js";

const FIRST_ROWS = 12;
const MORE_ROWS = 200;

/** A column of numbers says how to `show` them. One of text may have its own `cell`.
 * @template R
 * @typedef {[title: string, value: (row: R) => number | string | null,
 *   show?: ((value: number) => string) | null, cell?: (row: R) => Node]} Column */

/** Unknown values come last, whichever the direction.
 * @param {number | string | null} a @param {number | string | null} b @param {number} direction */
function compareCells(a, b, direction) {
  if (a === null || b === null) return Number(a === null) - Number(b === null);
  return direction * (typeof a === "number" ? a - Number(b) : a.localeCompare(String(b), "en"));
}

/** @template R @param {R} row @param {Column<R>} column */
function cellOf(row, [title, valueOf, show, cell]) {
  const value = valueOf(row);
  const className = show ? "number" : cell ? "name" : "";
  if (value === null) return element("td", { className: `${className} unknown`, title: "unknown" }, "–");
  if (title === "Basis") return element("td", {}, element("span", { className: `basis ${value}` }, String(value)));
  return element("td", { className }, cell?.(row) ?? show?.(Number(value)) ?? String(value));
}

/** @template R @param {R[]} all @param {Column<R>[]} wanted @param {string} name
 * @param {(row: R) => (string | null)[]} [aliases] What else a search finds a row by. */
export function table(all, wanted, name, aliases) {
  const columns = wanted.filter(([, value]) => all.some((row) => value(row) !== null));
  const texts = new Map(all.map((row) => [row, [columns.map(([, value, show]) => (show ? "" : value(row))).join(" "), ...(aliases?.(row) ?? [])]]));
  const [ordered, body, footer] = [[...all], element("tbody", {}), element("p", { className: "note links", role: "status" })];
  const box = element("input", { type: "search", placeholder: "Search", ariaLabel: `Search ${name}`, oninput: () => fill() });
  let most = FIRST_ROWS;

  function fill() {
    const matches = matcher(box.value);
    const found = ordered.filter((row) => texts.get(row)?.some((text) => matches(text ?? "")));
    const shown = found.slice(0, most);
    body.replaceChildren(...shown.map((row) => element("tr", {}, ...columns.map((column) => cellOf(row, column)))));
    footer.replaceChildren(shown.length < all.length ? `${count(shown.length)} of ${count(found.length)} ${box.value ? "found" : "rows"}` : "");
    if (shown.length === found.length) return;
    footer.append(link("Show more", () => {
      most += MORE_ROWS;
      fill();
    }));
  }

  const headings = columns.map(([title, value, show]) => {
    const heading = element("th", { scope: "col", className: show ? "number" : "" });
    const onclick = () => {
      const descends = heading.ariaSort ? heading.ariaSort === "ascending" : Boolean(show);
      for (const other of heading.parentElement?.children ?? []) other.ariaSort = null;
      heading.ariaSort = descends ? "descending" : "ascending";
      ordered.sort((a, b) => compareCells(value(a), value(b), descends ? -1 : 1));
      fill();
    };
    heading.append(element("button", { onclick }, title));
    return heading;
  });
  fill();
  const grid = element("table", { ariaLabel: name }, element("thead", {}, element("tr", {}, ...headings)), body);
  return [all.length > 1 && box, element("div", { className: "card scrolls" }, grid), footer];
}

/** A section with one table, if there are any rows.
 * @template R @param {string} title @param {R[]} all @param {Column<R>[]} columns @param {string | null} [remark]
 * @param {(row: R) => (string | null)[]} [aliases] */
export function tableSection(title, all, columns, remark, aliases) {
  if (all.length) section(title.toLowerCase(), title, ...table(all, columns, title, aliases), remark && note(remark));
}
