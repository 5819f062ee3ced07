// What each page of tests/e2e/html_report.rs must show, as a user would find it.

import assert from "node:assert/strict";

import { find, firstColumn, picture, shows, view } from "./reading.js";

/** @typedef {import("playwright-core").Page} Page */

/** @param {Page} page */
async function zoomsAndPans(page) {
  await page.click("#zoom-all");
  const [whole, before] = [await view(page), await picture(page)];
  await page.press("#viewport", "w");
  const half = await view(page);
  assert.ok(Math.abs(half.length - whole.length / 2) <= 2);
  assert.notEqual(await picture(page), before);
  await page.locator("#canvas").hover({ position: { x: 700, y: 10 } });
  const { x } = (await page.locator("#canvas").boundingBox()) ?? assert.fail();
  await page.mouse.down();
  await page.mouse.move(x + 600, 300);
  await page.mouse.up();
  assert.ok((await view(page)).from > half.from);
  await page.locator("#canvas").dispatchEvent("wheel", { ctrlKey: true, deltaY: -100 });
  assert.ok((await view(page)).length < half.length * 0.7);
  await page.press("#viewport", "0");
  assert.deepEqual(await view(page), whole);
}

/** @type {Record<string, (page: Page) => Promise<void>>} */
export const checks = {
  async times(page) {
    await find(page, "stamped");
    await shows(page, "#chosen", /^stamped\nMeasured: 20.0 ms from 0.010000 s/);
    await page.locator("#chosen").getByRole("button", { name: "hipLaunchKernel" }).click();
    await shows(page, "#chosen", /^hipLaunchKernel\nMeasured: 8.00 ms[^]*It launched\s+stamped/);
    await page.press("#viewport", "ArrowDown");
    await shows(page, "#chosen", /^hipInner/);
    await find(page, "second_of_two");
    await shows(page, "#chosen", /somewhere in the 38.0 ms from 0.022000 s.\n2 packets share[^]*hipGraphLaunch/);
    await page.press("#viewport", "ArrowDown");
    await shows(page, "#chosen", /^second_of_two\nSampled: .* about 9.00 ms/);
    await find(page, "hipWait");
    await shows(page, "#chosen", /open for at least 30.0 ms/);
    await find(page, "not watched");
    await shows(page, "#chosen", /hipFree\nFor 5.00 ms from 0.095000 s.\nover the overhead budget/);
    await find(page, "lost");
    await shows(page, "#chosen", /Somewhere in the 10.0 ms from 0.080000 s.\n5: the ring was full/);
    await shows(page, "#omissions", /5 dispatch records: the ring was full\n.*hipFree, for up to 5.00 ms/);
    await shows(page, "#findings", /lower bounds/);

    await page.click("#zoom-all");
    const canvas = page.locator("#canvas");
    const { width, height } = (await canvas.boundingBox()) ?? assert.fail();
    await canvas.hover({ position: { x: 176 + (width - 176) * 0.2, y: height - 56 } });
    await shows(page, "#tooltip", /^stamped\nMeasured/);
    const swatches = await page.locator("#key canvas").evaluateAll((/** @type {HTMLCanvasElement[]} */ all) => all.map((one) => one.toDataURL()));
    assert.equal(new Set(swatches).size, swatches.length);

    const frames = () => page.locator(".flame button").evaluateAll((all) => all.map((frame) => frame.ariaLabel));
    const stamped = (/** @type {string} */ figure) => ["main", "forward", "stamped"].map((name) => `${name}: ${figure}`);
    // The bounded windows add nothing.
    assert.deepEqual((await frames()).slice(1, 4), stamped("20.0 ms measured, 66.7%"));
    await page.getByLabel("Width of a frame").selectOption("By dispatches");
    assert.deepEqual(await frames(), [
      "all: 4 dispatches, 100.0%",
      "[cut: outer frames unknown]: 2 dispatches, 50.0%",
      "backward: 2 dispatches, 50.0%",
      "first_of_two: 1 dispatch, 25.0%",
      "second_of_two: 1 dispatch, 25.0%",
      ...stamped("1 dispatch, 25.0%"),
      "[no stack]: 1 dispatch, 25.0%",
      "orphan: 1 dispatch, 25.0%",
    ]);
    await page.locator(".flame").getByText("backward").focus();
    await shows(page, "#stacks .key", /^backward: 2 dispatches, 50.0%/);
    await page.locator(".flame").getByText("forward").tap();
    await shows(page, "#stacks .key", /^forward: 1 dispatch, 25.0%/);
    assert.deepEqual((await frames()).slice(1), stamped("1 dispatch, 25.0%"));
  },

  async job(page) {
    await shows(page, "#sections > section:first-of-type", /^Findings[^]*memory-growth/);
    await shows(page, "#memory", /Rank 1 \(pid 4001\)[^]*\+80.0 MiB/);
    await shows(page, "#stacks", /record --stacks/);
    await shows(page, "#kernels", /A sampled time is an estimate/);
    await shows(page, "#collectives", /ncclAllReduce/);
    assert.equal(await page.locator("#memory .line").count(), 2);
    await zoomsAndPans(page);

    assert.equal((await firstColumn(page, "#kernels"))[0], "gemm");
    await page.locator("#kernels").getByRole("button", { name: "Dispatches" }).press("Enter");
    assert.equal((await firstColumn(page, "#kernels"))[0], "add_bias");
    const byName = page.locator("#kernels").getByRole("button", { name: /^Kernel/ });
    await byName.click();
    await page.fill("#kernels input", " AD ");
    assert.deepEqual(await firstColumn(page, "#kernels"), ["adam_step", "add_bias"]);
    await byName.click();
    assert.deepEqual(await firstColumn(page, "#kernels"), ["add_bias", "adam_step"]);
    await page.locator("#kernels").getByRole("button", { name: "adam_step" }).click();
    await shows(page, "#found", /^80 found/);
    await shows(page, "#chosen", /^adam_step\nBounded/);

    await page.click("#zoom-all");
    await page.click("#steps .chart");
    assert.ok((await view(page)).length < 25_000);
    for (const key of ["ArrowRight", "Enter"]) await page.press("#steps .chart", key);
    assert.equal((await view(page)).from, 0);
    await page.selectOption("#process", { index: 2 });
    await page.press("#viewport", "ArrowRight");
    await shows(page, "#chosen", /Rank 1 \(pid 4001\)/);
    const ground = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const [light, lightGround] = [await picture(page), await ground()];
    await page.emulateMedia({ colorScheme: "dark" });
    assert.notEqual(await picture(page), light);
    assert.notEqual(await ground(), lightGround);
  },

  async hostile(page) {
    const name = /<\/script><\/pre><!--<img src=\S+ onerror=alert\(1\)>"'\\&amp;\\u\{1b\}\[2J\\u\{a\}\\u\{202e\}/;
    await find(page, "onerror");
    await shows(page, "#found", /^3 found/);
    await page.locator(".flame button", { hasText: "onerror" }).first().focus();
    for (const place of ["#chosen", "#calls", "#stacks .key", "#omissions", ".verdict"]) await shows(page, place, name);
    await shows(page, "#title", /^<b>.hsat$/);
    await find(page, "xxx");
    await shows(page, "#chosen", /^x{2000}\n/);
    assert.deepEqual([await page.locator("img").count(), await page.locator("script").count()], [0, 1]);

    const reopen = async (/** @type {boolean} */ javaScriptEnabled) => {
      const again = (await page.context().browser()?.newPage({ javaScriptEnabled, offline: true })) ?? assert.fail();
      await again.goto(page.url());
      return again;
    };
    await shows(await reopen(false), "#plain", /Kernels[^]*Lost\n[^]*<\/script><\/pre><!--<img[^]*&amp;/);
    // The policy's refusal is logged as an error, so this needs a page of its own.
    await assert.rejects((await reopen(true)).evaluate(() => document.write("<i>")), /TrustedHTML/);
  },

  async merged(page) {
    await shows(page, "#caveats", /[\d,]{9} events shorter than .* were merged.*--from and --to/);
    await shows(page, "#tiles", /Dispatches\s+990,000/);
    await page.press("#viewport", "ArrowDown");
    for (let row = 0; row < 9; row++) await page.keyboard.press("ArrowDown");
    await shows(page, "#chosen", /^\d+ \w+ records, merged/);
  },

  async window(page) {
    assert.equal(await page.textContent("#caveats"), "");
    assert.deepEqual(await view(page), { from: 1_000_000, length: 74_000_000 });
    await zoomsAndPans(page);
    // Over a million events, and the timeline has each that the tables count.
    await page.fill("#find", "*");
    assert.ok(Number((await page.innerText("#found")).replace(/\D/g, "")) > 1_000_000);
    await page.fill("#find", "add_bias");
    const dispatches = await page.locator("#kernels tr", { hasText: "add_bias" }).locator("td").nth(3).innerText();
    assert.equal(await page.innerText("#found"), `${dispatches} found`);
  },

  async empty(page) {
    await shows(page, "#findings", /cut short[^]*No dispatch or call[^]*No findings/);
    for (const key of ["w", "ArrowDown", "f"]) await page.press("#viewport", key);
    await shows(page, "#caveats", /Nothing was recorded/);
  },

  async recorded(page) {
    await page.locator("#kernels td button").first().click();
    await shows(page, "#chosen", /Queue \d+, GPU \d+\nLaunched by\s+hip\w*Launch/);
    await page.getByLabel("Width of a frame").selectOption("By dispatches");
    const frames = await page.locator(".flame button").evaluateAll((all) => all.map((frame) => frame.ariaLabel));
    assert.equal(frames[0], "all: 40 dispatches, 100.0%");
    assert.match(frames.join("\n"), /^launch: [^]*^gemm/m);
  },

  async profile(page) {
    const labels = () => page.locator(".flame button").evaluateAll((all) => all.map((frame) => frame.ariaLabel).join("\n"));
    assert.match(await labels(), /^GPU time: [^]*^<module>[^]*^few_long \(shared_kernels.py:\d+\): .* sampled[^]*^gemm[^]*^GPU idle: [^]*^read \(/m);
    assert.doesNotMatch(await labels(), /ffi_call/);
    await page.getByLabel("Frames", { exact: true }).selectOption("Native frames too");
    assert.match(await labels(), /ffi_call/);

    await page.getByLabel("Find in the flame graph").fill(" FEW_long ");
    await shows(page, "#stacks .tools", /[12]\d\.\d% found/);
    const lit = await page.locator(".flame button:not(.dimmed)").allTextContents();
    assert.ok(lit.length > 0 && lit.every((name) => name.startsWith("few_long")), lit.join());

    await page.locator(".flame").getByText(/^read /).first().click();
    await page.locator("#stacks").getByRole("button", { name: "Show in the timeline" }).click();
    await shows(page, "#chosen", /read \(.*shared_kernels.py:\d+\)/);
    assert.ok((await view(page)).length < 200_000);
    await page.locator("#chosen").getByRole("button", { name: /flame graph/ }).click();
    await shows(page, "#stacks .key", /read \(|sleep/);

    await page.locator("#lines").getByRole("button", { name: /^layers/ }).click();
    assert.match(await page.getByLabel("Find in the flame graph").inputValue(), /^layers/);
  },

  async training(page) {
    await shows(page, "#tiles", /43,915[^]*39.4 ms[^]*80.0%[^]*68.7%/);
    const jump = (/** @type {string} */ id) => page.locator(".finding", { hasText: id }).getByRole("button").click();
    await jump("exposed-communication");
    await shows(page, "#chosen", /^ncclDevKernel_Generic_1.*\nMeasured/);
    await shows(page, "#found", /^1,310 found/);
    await shows(page, "#findings", /32.7\sms of a mean step of 47.6\sms/);
    await page.fill("#kernels input", "vectorized_elementwise_kernel<4, bfloat16");
    assert.ok((await firstColumn(page, "#kernels")).length >= 2);
    await jump("idle-gaps");
    // The longest gap, with an eighth of it on each side.
    assert.equal(Math.round((await view(page)).length / 1250), 2625);
  },
};
