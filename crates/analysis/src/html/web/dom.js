// Builds elements. Strings only ever become text nodes.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Partial<HTMLElement & Record<"href" | "type" | "placeholder" | "scope", string> & Record<"width" | "height", number>>} Properties */

/** @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag @param {Properties} properties @param {Child[]} children
 * @returns {HTMLElementTagNameMap[T]} */
export function element(tag, properties, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children.flatMap((child) => child || []));
  return made;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {string} text */
export function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(text);
  return made;
}

/** @template {HTMLElement} T @param {string} id @param {new () => T} type */
export function typed(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`the page lacks #${id}`);
  return found;
}

/** @param {string} id */
export const byId = (id) => typed(id, HTMLElement);

/** @param {string} text */
export const note = (text) => element("p", { className: "note" }, text);

/** @param {string} text @param {() => void} onclick */
export const link = (text, onclick) => element("button", { className: "link", onclick }, text);

/** Adds a section to the page, and to its contents.
 * @param {string} id @param {string} title @param {Child[]} children */
export function section(id, title, ...children) {
  byId("sections").append(element("section", { id }, element("h2", {}, title), ...children));
  byId("contents").append(element("a", { href: `#${id}` }, title));
}

/** @param {MouseEvent} pointer @param {string[]} lines None hide it. */
export function tooltip(pointer, lines) {
  const tip = byId("tooltip");
  tip.hidden = lines.length === 0;
  tip.replaceChildren(...lines.map((line) => element("div", {}, line)));
  const [x, y] = [pointer.clientX + 14, pointer.clientY + 16];
  tip.style.left = `${Math.max(4, Math.min(x, document.body.clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${y + tip.offsetHeight > innerHeight ? y - tip.offsetHeight - 28 : y}px`;
}

/** @param {HTMLElement} target @param {(pointer: MouseEvent) => string[]} lines */
export function explainOnHover(target, lines) {
  target.addEventListener("pointermove", (pointer) => tooltip(pointer, lines(pointer)));
  target.addEventListener("pointerleave", (pointer) => tooltip(pointer, []));
}
