//! Code loads and unloads, at the hook that ROCr's loader calls under its lock.

use aya_ebpf::bindings::{BPF_ANY, BPF_RB_AVAIL_DATA};
use tracer_common::{
    aql::{LinkNode, LoaderState},
    maps::Lost,
    wire::{CHUNK_BYTES, Chunk, Header, Load, kind},
};

use crate::{
    helpers::{Flow, at_most, now_ns, read, read_bytes, read_text, repeat},
    maps::{AT_ONCE, CONTROL, CONTROL_BYTES, QUIETLY, UNLOADS, count_loss},
    thread::Thread,
};

const MAX_NODES: u32 = 1 << 16;
/// Code from memory may be gone before the collector wakes, so a small file is copied now. That
/// is read from the host's buffer: touching VRAM from the target could make the driver move it.
const MAX_COPY_BYTES: u64 = 256 << 10;

#[inline(never)]
pub fn changed(thread: &mut Thread, state_address: u64) {
    let Some(state) = read::<LoaderState>(state_address) else { return };
    match state.change {
        LoaderState::DELETING => {
            let noted = UNLOADS.insert(thread.process, now_ns(), BPF_ANY.into());
            if noted.is_err() {
                count_loss(0, Lost::Control, 0);
            }
        }
        LoaderState::ADDING => {
            thread.list_end = state_address + core::mem::offset_of!(LoaderState, first) as u64;
            repeat(MAX_NODES, &mut &mut *thread, pass_node);
        }
        _ if thread.list_end != 0 => {
            repeat(MAX_NODES, &mut &mut *thread, send_node);
            thread.list_end = 0;
        }
        _ => {}
    }
}

/// Moves past the next node of the list, and gives its address.
#[inline(always)]
fn next_node(thread: &mut Thread) -> Option<u64> {
    let address = read::<u64>(thread.list_end).filter(|&address| address != 0)?;
    thread.list_end = address + core::mem::offset_of!(LinkNode, next) as u64;
    Some(address)
}

extern "C" fn pass_node(_: u64, thread: &mut &mut Thread) -> Flow {
    if next_node(thread).is_some() { Flow::Continue } else { Flow::Stop }
}

extern "C" fn send_node(_: u64, thread: &mut &mut Thread) -> Flow {
    let Some(address) = next_node(thread) else { return Flow::Stop };
    if send_load(thread, address) {
        return Flow::Continue;
    }
    count_loss(0, Lost::Control, 0);
    Flow::Stop
}

#[inline(always)]
fn send_load(thread: &mut Thread, node_address: u64) -> bool {
    let Some(node) = read::<LinkNode>(node_address) else { return false };
    let header = thread.header(kind::CHUNK, now_ns());
    let text = &mut thread.entry_draft().tail[..URI_PREFIX_BYTES];
    read_text(text, node.uri);
    // The other scheme is `file`.
    if text[0] == b'm' {
        thread.code = HostCode { header, address: 0, size: 0, fields: 0 };
        repeat(URI_PREFIX_BYTES as u32, &mut &mut *thread, parse_character);
        if thread.code.size <= MAX_COPY_BYTES
            && CONTROL.query(BPF_RB_AVAIL_DATA.into()) < (CONTROL_BYTES / 2).into()
        {
            repeat(MAX_COPY_BYTES as u32 / CHUNK_BYTES as u32, &mut &mut *thread, send_chunk);
        }
    }

    let Some(mut room) = CONTROL.reserve::<Load>(0) else { return false };
    // SAFETY: any bytes are a load.
    let load = unsafe { room.assume_init_mut() };
    let count = read_text(&mut load.uri, node.uri) as u32;
    (load.header, load.base) = (Header { kind: kind::LOAD, count, ..header }, node.base);
    room.submit(AT_ONCE);
    true
}

/// Holds the longest `memory://PID#offset=0xHEX&size=DECIMAL`.
const URI_PREFIX_BYTES: usize = 96;

/// A code object in the host's memory, or what is left to send of it.
#[repr(C)]
pub struct HostCode {
    header: Header,
    address: u64,
    size: u64,
    /// How many `=` and `&` of its URI have been passed.
    fields: u64,
}

extern "C" fn parse_character(index: u64, thread: &mut &mut Thread) -> Flow {
    let character = thread.entry_draft().tail[at_most(index as usize, URI_PREFIX_BYTES - 1)];
    let code = &mut thread.code;
    let digit = match character {
        0 => return Flow::Stop,
        b'=' | b'&' => {
            code.fields += 1;
            return Flow::Continue;
        }
        b'0'..=b'9' => u64::from(character - b'0'),
        b'a'..=b'f' => u64::from(character - b'a' + 10),
        _ => return Flow::Continue,
    };
    match code.fields {
        1 => code.address = code.address << 4 | digit,
        3 => code.size = code.size.wrapping_mul(10).wrapping_add(digit),
        _ => {}
    }
    Flow::Continue
}

extern "C" fn send_chunk(_: u64, thread: &mut &mut Thread) -> Flow {
    let code = &mut thread.code;
    let bytes = code.size.min(CHUNK_BYTES as u64);
    let Some(mut room) = CONTROL.reserve::<Chunk>(0) else { return Flow::Stop };
    // SAFETY: any bytes are a chunk.
    let chunk = unsafe { room.assume_init_mut() };
    chunk.header = Header { count: bytes as u32, ..code.header };
    if bytes == 0 || !read_bytes(&mut chunk.bytes, bytes as usize, code.address) {
        room.discard(QUIETLY);
        return Flow::Stop;
    }
    room.submit(QUIETLY);
    (code.address, code.size) = (code.address + bytes, code.size - bytes);
    Flow::Continue
}
