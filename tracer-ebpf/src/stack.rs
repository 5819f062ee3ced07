//! Copies of a thread's stack. ROCm has no frame pointers, so the collector unwinds it.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE};
use tracer_common::{
    maps::Lost,
    wire::{CHUNK_BYTES, Chunk, Header, StackStart, kind},
};

use crate::{
    helpers::{now_ns, read_bytes},
    maps::{EVENTS, QUIETLY, count_loss, send_message},
    python,
    task::Task,
    thread::Thread,
};

/// Enough for PyTorch's dispatcher and autograd under an interpreter.
const MAX_PAGES: u32 = 16;

/// Gives whether any of it was sent.
#[inline(never)]
pub fn send(thread: &mut Thread, ip: u64, sp: u64, bp: u64) -> bool {
    let header = thread.header(kind::STACK, now_ns());
    // Stacks are large, so they leave half of the ring to the records of every process.
    let has_room =
        EVENTS.query(BPF_RB_AVAIL_DATA.into()) < EVENTS.query(BPF_RB_RING_SIZE.into()) / 2;
    if !has_room || !send_message(header, StackStart { ip, sp, bp }) {
        count_loss(thread.process, Lost::Stack, 0);
        return false;
    }
    send_pages(&header, sp);
    python::send(thread, header.time_ns);
    true
}

#[inline(never)]
fn send_pages(header: &Header, mut address: u64) {
    // glibc puts a thread's descriptor at the top of its stack, and other memory may follow that.
    let pthread = Task::current().pthread();
    let end = if pthread > address { pthread } else { u64::MAX };
    for _ in 0..MAX_PAGES {
        if address >= end {
            return;
        }
        // A stack that lacks its last chunks is marked as cut, so they need no count.
        let Some(mut room) = EVENTS.reserve::<Chunk>(0) else { return };
        // SAFETY: any bytes are a chunk.
        let chunk = unsafe { room.assume_init_mut() };
        let bytes = CHUNK_BYTES - address as usize % CHUNK_BYTES;
        chunk.header = Header { kind: kind::CHUNK, count: bytes as u32, ..*header };
        if !read_bytes(&mut chunk.bytes, bytes, address) {
            return room.discard(QUIETLY);
        }
        room.submit(QUIETLY);
        address += bytes as u64;
    }
}
