// node run.js CHECK PAGE: opens a report in Chromium, and runs one of checks.js or journeys.js on it.
// Every page must also log no error, ask nothing of the network, and fit a phone.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { pathToFileURL } from "node:url";

import { chromium } from "playwright-core";

import { checks } from "./checks.js";
import { journeys } from "./journeys.js";

const [check, file] = process.argv.slice(2);
const address = pathToFileURL(file).href;
const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
/** @type {string[]} */
const problems = [];
try {
  const page = await browser.newPage({ viewport: { width: 1280, height: 900 }, offline: true, hasTouch: true });
  page.setDefaultTimeout(100_000);
  page.on("console", (message) => message.type() === "error" && problems.push(message.text()));
  page.on("pageerror", (error) => problems.push(String(error.stack)));
  page.on("dialog", (dialog) => problems.push(`a dialog: ${dialog.message()}`));
  page.on("request", (request) => request.url() === address || problems.push(`a request: ${request.url()}`));
  await page.goto(address);
  await page.locator("#page").waitFor();
  await (checks[check] ?? journeys[check])(page);
  await page.setViewportSize({ width: 360, height: 700 });
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it is wider than a phone");
} finally {
  await browser.close();
  assert.deepEqual(problems, []);
}
