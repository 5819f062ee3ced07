//! The records in the ring buffers. Each starts with a [`Header`].

use bytemuck::{Pod, Zeroable};

use crate::aql::Packet;

/// The most argument words that an [`Entry`] carries.
pub const MAX_SLOTS: usize = 12;
/// The longest text that an [`Entry`] carries, with its NUL.
pub const MAX_TEXT_BYTES: usize = 4096;
/// How much of an ioctl's argument struct is sent.
pub const MAX_IOCTL_BYTES: usize = 96;
/// The longest URI that a [`Load`] carries, with its NUL.
pub const MAX_URI_BYTES: usize = 1024;
/// The most that a [`Piece`] carries: a page.
pub const PIECE_BYTES: usize = 4096;

/// The values of [`Header::kind`].
pub mod kind {
    /// An [`Entry`](super::Entry).
    pub const ENTRY: u8 = 1;
    /// An [`Exit`](super::Exit).
    pub const EXIT: u8 = 2;
    /// A [`Rung`](super::Rung).
    pub const RUNG: u8 = 3;
    /// A [`Words`](super::Words): a thread's name, before its first record.
    pub const THREAD: u8 = 4;
    /// A [`Words`](super::Words): a signal's address and stamps, as it is destroyed.
    pub const SIGNAL_END: u8 = 5;
    /// A [`Words`](super::Words): a queue's id, write index and read index, as it is destroyed.
    pub const QUEUE_END: u8 = 6;
    /// A [`Words`](super::Words): the return address, `rsp` and `rbp` of the next entry's caller.
    /// The stack follows in pieces.
    pub const STACK: u8 = 7;
    /// A [`Piece`](super::Piece) of that stack, or on the rare ring of the next load's file.
    pub const PIECE: u8 = 8;
    /// Rare, a [`Load`](super::Load).
    pub const LOAD: u8 = 9;
    /// Rare, a [`Words`](super::Words): a new process's pid, and its parent's number.
    pub const FORK: u8 = 10;
    /// Rare, a [`Words`](super::Words): the pid, the old number, and whether the leader called it.
    pub const EXEC: u8 = 11;
    /// Rare, a [`Words`](super::Words): the pid and the wait status.
    pub const PROCESS_END: u8 = 12;
    /// Rare, a [`Words`](super::Words) with nothing in it.
    pub const THREAD_END: u8 = 13;
    /// Rare, a [`Words`](super::Words): the pid of a process that opened `/dev/kfd`.
    pub const KFD_OPEN: u8 = 14;
    /// Rare, a [`Words`](super::Words) for the end of any process: its wait status with its parent's
    /// pid above it, and then its name. The header's `tid` is its pid, and `count` its user.
    pub const OBITUARY: u8 = 32;
}

/// Who, when and what.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Header {
    /// `CLOCK_BOOTTIME`.
    pub time_ns: u64,
    /// The process's number in the map of targets, which is new after an exec.
    pub process: u32,
    /// As the collector's pid namespace sees it.
    pub tid: u32,
    /// One of [`kind`].
    pub kind: u8,
    /// Constants of the record's type.
    pub flags: u8,
    /// For a call, its index in the table of functions.
    pub function: u16,
    /// For an entry the number of argument words, and for a piece or a load its bytes.
    pub count: u32,
}

/// A call began. Its argument words follow, and then its input. An ioctl's words, if it has any,
/// are its file's device, inode and `rdev`, for the collector to tell whether that is KFD.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Entry {
    /// Who, when and what.
    pub header: Header,
    /// The call's id. A thread's ids rise.
    pub correlation: u64,
    /// The id of the call that it is inside, or 0.
    pub parent: u64,
}

impl Entry {
    /// No exit will follow.
    pub const ENTRY_ONLY: u8 = 1;
}

/// A call returned. Its outputs follow, if they could be read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Exit {
    /// Who, when and what.
    pub header: Header,
    /// The call's id.
    pub correlation: u64,
    /// The whole register.
    pub result: u64,
}

/// A doorbell revealed a packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Rung {
    /// Its time is after the indexes were read and the packet was published.
    pub header: Header,
    /// `hsa_queue_t.id`.
    pub queue: u64,
    /// The packet's index.
    pub index: u64,
    /// The queue's write index.
    pub write_index: u64,
    /// The queue's read index.
    pub read_index: u64,
    /// The call that the thread is in, or 0.
    pub correlation: u64,
    /// That call's stream.
    pub stream: u64,
    /// What the completion signal held, which is of its previous use.
    pub stamps: [u64; 2],
    /// The slot.
    pub packet: Packet,
}

impl Rung {
    /// The doorbell was rung with this index.
    pub const OWN: u8 = 1;
    /// This is the one time that a walk takes this index.
    pub const WALKED: u8 = 1 << 1;
    /// The slot may have been written again, or could not be read.
    pub const NO_BODY: u8 = 1 << 2;
    /// `stream` is known.
    pub const STREAM: u8 = 1 << 3;
    /// The queue is profiled, and `stamps` were read before the GPU took the packet.
    pub const STAMPS: u8 = 1 << 4;
    /// The thread was slow to ring, so a busy GPU may have taken the packet well before this.
    pub const HELD_UP: u8 = 1 << 5;
}

/// A record that is a few numbers, which its [`kind`] explains.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Words {
    /// Who, when and what.
    pub header: Header,
    /// Unused ones are 0.
    pub words: [u64; 3],
}

/// Some of the target's memory.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Piece {
    /// Who, when and what.
    pub header: Header,
    /// It goes on where the last piece ended.
    pub bytes: [u8; PIECE_BYTES],
}

/// The loader added a code object.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Load {
    /// Who, when and what.
    pub header: Header,
    /// Where it is.
    pub base: u64,
    /// Its URI.
    pub uri: [u8; MAX_URI_BYTES],
}
