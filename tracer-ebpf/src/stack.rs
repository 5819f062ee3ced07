//! Copies of a caller's stack. ROCm has no frame pointers, so the collector unwinds it.

use tracer_common::{
    maps::Lost,
    wire::{CHUNK_BYTES, Chunk, Header, StackStart, kind},
};

use crate::{
    helpers::{now_ns, read_bytes},
    maps::{EVENTS, QUIETLY, count_loss, send_message},
    thread::Thread,
};

/// Enough for PyTorch's dispatcher and autograd under an interpreter.
const MAX_PAGES: u32 = 16;

#[inline(never)]
pub fn send(thread: &Thread, return_address: u64, stack_pointer: u64, rbp: u64) {
    let header = thread.header(kind::STACK, now_ns());
    if !send_message(header, StackStart { ip: return_address, sp: stack_pointer, bp: rbp }) {
        return count_loss(thread.process, Lost::Stack, 0);
    }
    let mut address = stack_pointer;
    for _ in 0..MAX_PAGES {
        // A stack that lacks its last chunks is marked as cut, so they need no count.
        let Some(mut room) = EVENTS.reserve::<Chunk>(0) else { return };
        // SAFETY: any bytes are a chunk.
        let chunk = unsafe { room.assume_init_mut() };
        let bytes = CHUNK_BYTES - address as usize % CHUNK_BYTES;
        chunk.header = Header { kind: kind::CHUNK, count: bytes as u32, ..header };
        if !read_bytes(&mut chunk.bytes, bytes, address) {
            return room.discard(QUIETLY);
        }
        room.submit(QUIETLY);
        address += bytes as u64;
    }
}
