// How the checks read a page.

import assert from "node:assert/strict";

/** @typedef {import("playwright-core").Page} Page */

/** @param {Page} page @param {string} selector @param {RegExp} expected */
export async function shows(page, selector, expected) {
  assert.match(await page.locator(selector).innerText(), expected);
}

/** Selects the next event of this name. @param {Page} page @param {string} name */
export async function find(page, name) {
  await page.fill("#find", name);
  await page.press("#find", "Enter");
}

/** @param {Page} page @param {string} section */
export const firstColumn = (page, section) => page.locator(`${section} td:first-child`).allInnerTexts();

/** The start and the length of the time in view, in microseconds. @param {Page} page */
export async function view(page) {
  const [, from, to] = (await page.innerText("#range")).match(/--from (\d+)us --to (\d+)us/)?.map(Number) ?? [];
  return { from, length: to - from };
}

/** The timeline as it is drawn. @param {Page} page */
export function picture(page) {
  return page.locator("#canvas").evaluate(async (/** @type {HTMLCanvasElement} */ canvas) => {
    for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
    return canvas.toDataURL();
  });
}
