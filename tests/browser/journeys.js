// Finding one's way in a page, on a small screen, by keyboard and by touch.

import assert from "node:assert/strict";

import { find, firstColumn, picture, shows, view } from "./reading.js";

/** @typedef {import("playwright-core").Page} Page */

const LAPTOP = { width: 1280, height: 720 };

/** @param {Page} page @param {string} selector */
function isOnScreen(page, selector) {
  return page.locator(selector).evaluate((element) => {
    const { top, bottom } = element.getBoundingClientRect();
    return top >= 0 && bottom <= innerHeight + 1;
  });
}

/** The colours of the timeline, each with how many pixels have it. @param {Page} page */
async function colours(page) {
  await picture(page);
  return page.locator("#canvas").evaluate((/** @type {HTMLCanvasElement} */ canvas) => {
    const pixels = canvas.getContext("2d")?.getImageData(0, 0, canvas.width, canvas.height).data ?? [];
    /** @type {Map<string, number>} */
    const counts = new Map();
    for (let i = 0; i < pixels.length; i += 4) {
      const colour = [pixels[i], pixels[i + 1], pixels[i + 2]].join();
      counts.set(colour, (counts.get(colour) ?? 0) + 1);
    }
    return [...counts].sort((a, b) => b[1] - a[1]).map(([colour, count]) => ({ rgb: colour.split(",").map(Number), count }));
  });
}

/** Follows a finding, and requires its gap to be shaded, with its GPU and its call on screen.
 * @param {Page} page @param {string} id @param {RegExp} call */
async function leadsToItsGap(page, id, call) {
  await page.setViewportSize(LAPTOP);
  await page.locator(".finding h3", { hasText: id }).locator("..").getByRole("button").click();
  await shows(page, "#chosen", call);
  assert.ok((await isOnScreen(page, "#viewport")) && (await isOnScreen(page, "#chosen")));
  const all = await colours(page);
  const [[red, , blue]] = all.map(({ rgb }) => rgb);
  assert.ok(red > blue + 30, "the gap fills most of the view");
  assert.ok(all.some(({ rgb: [r, , b], count }) => b > r + 60 && count > 20), "a kernel is in view");
}

/** @type {Record<string, (page: Page) => Promise<void>>} */
export const journeys = {
  async names(page) {
    await page.setViewportSize(LAPTOP);
    await shows(page, "#origin", /^Process 7 · 1 GPU/);
    await find(page, "not watched");
    await shows(page, "#chosen", /rccl\nFor 1.00 ms/);
    await find(page, "fill");
    await shows(page, "#chosen", /somewhere in the 2.00 ms from 0.020000 s/);
    assert.ok((await isOnScreen(page, "#viewport")) && (await isOnScreen(page, "#chosen")));
    for (const [query, found] of [["vec_f*mul_mat", /^0 found/], ["mul_mat*vec_f", /^1 found/]]) {
      await page.fill("#find", String(query));
      await shows(page, "#found", new RegExp(found));
    }

    await find(page, "node_4");
    await page.locator("#chosen").getByRole("button", { name: "and 21 more" }).press("Enter");
    await shows(page, "#chosen", /node_33/);
    await page.press("#viewport", "ArrowDown");
    await shows(page, "#chosen", /^node_4\nSampled: .* 20.0 ms.*\ngrid 512×1×1[^]*Launched by\s+hipGraphLaunch/);
    await page.press("#viewport", "ArrowRight");
    await shows(page, "#chosen", /^node_4\nSampled: .* 20.0 ms/);
    const before = await view(page);
    await page.locator("#chosen").getByRole("button", { name: "hipGraphLaunch" }).press("Enter");
    assert.deepEqual([await view(page), await page.evaluate(() => document.activeElement?.id)], [before, "viewport"]);

    await page.locator("#kernels").getByRole("button", { name: /^Kernel/ }).click();
    const shown = (await firstColumn(page, "#kernels")).map((text) => text.split("\n")[0]);
    assert.deepEqual(shown, [...shown].sort((a, b) => a.localeCompare(b, "en")));
    await page.fill("#kernels input", "elementwise_kernel<4, Zero");
    await page.locator("#kernels").getByRole("button", { name: "full name" }).click();
    const whole = page.locator("#kernels code:visible");
    await whole.click({ clickCount: 3 });
    assert.match(await page.evaluate(() => String(getSelection())), /^void at::native::.{1700,}>\(int\)/);
    await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
    await page.locator("#kernels").getByRole("button", { name: "Copy" }).click();
    assert.equal(await page.evaluate(() => navigator.clipboard.readText()), await whole.innerText());
  },

  async gap(page) {
    await leadsToItsGap(page, "idle-gaps", /^hipLaunchKernel\n[^]*Rank 3 [^]*It launched\s+embed/);
    await page.press("#viewport", "Escape");
    const before = await view(page);
    for (let row = 0; row < 12; row++) await page.keyboard.press("ArrowDown");
    assert.deepEqual(await view(page), before);

    const { x, y } = (await page.locator("#viewport").boundingBox()) ?? assert.fail();
    const touch = await page.context().newCDPSession(page);
    const fingers = (/** @type {number} */ apart) => [-1, 1].map((side, id) => ({ id, x: x + 700 + side * apart, y: y + 100 }));
    await touch.send("Input.dispatchTouchEvent", { type: "touchStart", touchPoints: fingers(50) });
    for (const apart of [100, 150, 200]) await touch.send("Input.dispatchTouchEvent", { type: "touchMove", touchPoints: fingers(apart) });
    await touch.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
    await picture(page);
    assert.ok(Math.abs((await view(page)).length / before.length - 0.25) < 0.05);

    await page.emulateMedia({ colorScheme: "dark" });
    await page.click("#zoom-all");
    await page.fill("#find", "nothing has this name");
    const lightness = (await colours(page)).slice(0, 3).map(({ rgb }) => rgb[1]);
    assert.ok(Math.max(...lightness) >= Math.min(...lightness) + 50, "dimmed rows stand out from the ground");
  },

  brief: (page) => leadsToItsGap(page, "launch-bound", /^hip\w+\n/),

  async place(page) {
    await page.setViewportSize(LAPTOP);
    await page.locator("#kernels").getByRole("button", { name: "adam_step" }).click();
    await page.keyboard.press("w");
    await page.keyboard.press("ArrowRight");
    const state = async () => [await view(page), await page.innerText("#chosen"), await page.innerText("#found"), await isOnScreen(page, "#chosen")];
    const [there, address] = [await state(), page.url()];
    await page.waitForTimeout(1000);
    await page.reload();
    await page.locator("#page").waitFor();
    assert.deepEqual(await state(), there);
    await page.goBack();
    await page.waitForURL(/#kernels$/);
    await page.waitForFunction(() => (document.querySelector("#kernels td")?.getBoundingClientRect().top ?? Infinity) < innerHeight);
    await page.goForward();
    assert.deepEqual(await state(), there);

    const other = await page.context().browser()?.newPage({ viewport: LAPTOP, offline: true }) ?? assert.fail();
    await other.goto(address.replace(/#.*/, "#kernels"));
    await other.locator("#page").waitFor();
    assert.ok(await isOnScreen(other, "#kernels h2"));
    await other.goto(address.replace(/#.*/, "#timeline?view=x_1&span=99999999&process=9&shade=1"));
    await shows(other, "#range", /--from 0us/);
  },

  async inside(page) {
    await shows(page, "#origin", /only from 0.4540 s to 0.4600 s/);
    assert.equal(await page.locator("#steps").count(), 0);
  },

  async steps(page) {
    await shows(page, "#steps", /50 steps[^]*The slowest: Step 7: 5.00 s/);
    const heights = await page.locator("#steps circle").evaluateAll((dots) => dots.map((dot) => Number(dot.getAttribute("cy"))));
    assert.equal(heights.length, 50);
    assert.ok(heights[6] < heights[19] - 30 && heights[19] < heights[0] - 30);
    for (let step = 0; step < 20; step++) await page.press("#steps .chart", "ArrowRight");
    await shows(page, "#steps .key", /Step 20: 118 ms/);
  },
};
