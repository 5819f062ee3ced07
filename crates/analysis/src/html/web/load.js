// Unpacks the data that the page carries.

import { byId } from "./dom.js";
import { printable } from "./text.js";

/** @param {string} id */
function unpack(id) {
  const holder = byId(`packed-${id}`);
  const text = atob(holder.textContent);
  holder.remove();
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  return new Response(new Response(packed).body?.pipeThrough(new DecompressionStream("gzip")));
}

/** The reverse of `write_columns` in spans.rs. @param {Uint8Array} input @param {number} length
 * @returns {Spans} */
function readColumns(input, length) {
  let at = 0;
  /** @template {Uint32Array | Float64Array} T @param {T} column @param {boolean} rises */
  function read(column, rises) {
    for (let i = 0, last = 0; i < length; i++) {
      // The sign is split off first: a zigzag may pass 2^53.
      let byte = input[at++];
      const negative = byte & 1;
      let size = (byte & 0x7f) >> 1;
      for (let scale = 64; byte & 0x80; scale *= 128) size += ((byte = input[at++]) & 0x7f) * scale;
      column[i] = last + (negative ? -size - 1 : size);
      if (rises) last = column[i];
    }
    return column;
  }
  const lane = read(new Uint32Array(length), true);
  const start = read(new Float64Array(length), true);
  return {
    lane,
    start,
    end: read(new Float64Array(length), false).map((ns, i) => start[i] + ns),
    lead: read(new Float64Array(length), false),
    link: read(new Float64Array(length), true),
    name: read(new Uint32Array(length), false),
    detail: read(new Uint32Array(length), false),
    index: read(new Uint32Array(length), true),
    path: read(new Uint32Array(length), false),
    more: read(new Uint32Array(length), false),
  };
}

/** @type {Data} */
export const data = JSON.parse(await unpack("data").text(), (_, value) =>
  typeof value === "string" ? printable(value) : value,
);
export const { report, timeline: legend } = data;
export const spans = readColumns(new Uint8Array(await unpack("spans").arrayBuffer()), legend.spans);
