//! Copies of a caller's stack. ROCm has no frame pointers, so the collector unwinds it.

use tracer_common::{
    maps::Lost,
    wire::{Header, PIECE_BYTES, Piece, kind},
};

use crate::{
    helpers::{now_ns, read_bytes},
    maps::{EVENTS, QUIETLY, count_loss, send_words},
    thread::Thread,
};

/// Enough for PyTorch's dispatcher and autograd under an interpreter.
const MAX_PAGES: u32 = 16;

#[inline(never)]
pub fn send(thread: &Thread, return_address: u64, stack_pointer: u64, rbp: u64) {
    let header = thread.header(kind::STACK, now_ns());
    if !send_words(header, [return_address, stack_pointer, rbp]) {
        return count_loss(thread.process, Lost::Stack, 0);
    }
    let mut address = stack_pointer;
    for _ in 0..MAX_PAGES {
        // A stack that lacks its last pieces is marked as cut, so they need no count.
        let Some(mut room) = EVENTS.reserve::<Piece>(0) else { return };
        // SAFETY: any bytes are a piece.
        let piece = unsafe { room.assume_init_mut() };
        let bytes = PIECE_BYTES - address as usize % PIECE_BYTES;
        piece.header = Header { kind: kind::PIECE, count: bytes as u32, ..header };
        if !read_bytes(&mut piece.bytes, bytes, address) {
            return room.discard(QUIETLY);
        }
        room.submit(QUIETLY);
        address += bytes as u64;
    }
}
