//! The records in the ring buffers. Each starts with a [`Header`].

use bytemuck::{Pod, Zeroable};

use crate::aql::{Packet, QueueHead, Stamps};

/// The most argument words that an [`Entry`] carries.
pub const MAX_SLOTS: usize = 12;
/// The longest text that an [`Entry`] carries, with its NUL.
pub const MAX_TEXT_BYTES: usize = 4096;
/// How much of an ioctl's argument struct is sent.
pub const MAX_IOCTL_BYTES: usize = 96;
/// The longest URI that a [`Load`] carries, with its NUL.
pub const MAX_URI_BYTES: usize = 1024;
/// The most that a [`Chunk`] carries: a page.
pub const CHUNK_BYTES: usize = 4096;
/// The most of a Python frame that is copied. Its variables lie further on.
pub const PYTHON_FRAME_BYTES: usize = 120;

/// The values of [`Header::kind`]. Those from `LOAD` to `ANY_EXIT`, and from `REGION` on, come on
/// the control ring.
pub mod kind {
    /// An [`Entry`](super::Entry).
    pub const ENTRY: u8 = 1;
    /// An [`Exit`](super::Exit).
    pub const EXIT: u8 = 2;
    /// A [`PacketEvent`](super::PacketEvent).
    pub const PACKET: u8 = 3;
    /// A [`TaskName`](super::TaskName), before its thread's first record.
    pub const THREAD: u8 = 4;
    /// A [`SignalEnd`](super::SignalEnd).
    pub const SIGNAL_END: u8 = 5;
    /// A [`QueueEnd`](super::QueueEnd).
    pub const QUEUE_END: u8 = 6;
    /// A [`StackStart`](super::StackStart).
    pub const STACK: u8 = 7;
    /// A [`Chunk`](super::Chunk) of that stack, or on the control ring of the next load's file.
    pub const CHUNK: u8 = 8;
    /// A [`Load`](super::Load).
    pub const LOAD: u8 = 9;
    /// A [`NewProgram`](super::NewProgram), from its parent.
    pub const FORK: u8 = 10;
    /// A [`NewProgram`](super::NewProgram), from the program that it replaces.
    pub const EXEC: u8 = 11;
    /// A [`ProcessEnd`](super::ProcessEnd), of a target.
    pub const PROCESS_END: u8 = 12;
    /// A header alone.
    pub const THREAD_END: u8 = 13;
    /// A header alone, whose `tid` is the pid of a process that opened `/dev/kfd`.
    pub const KFD_OPEN: u8 = 14;
    /// An [`AnyExit`](super::AnyExit).
    pub const ANY_EXIT: u8 = 15;
    /// A [`PythonStart`](super::PythonStart) and some [`PythonFrame`](super::PythonFrame)s, of the
    /// stack that is being sent.
    pub const PYTHON: u8 = 16;
    /// A [`Launch`](super::Launch), after its stack.
    pub const LAUNCH: u8 = 17;
    /// A [`Region`](super::Region) of a dying process.
    pub const REGION: u8 = 18;
    /// A [`QueueCopy`](super::QueueCopy), after the regions of its ring.
    pub const QUEUE_COPY: u8 = 19;
    /// A [`Death`](super::Death), after all its regions and queues.
    pub const DEATH: u8 = 20;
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
    /// For an entry the number of argument words, and for a chunk or a load its bytes.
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
pub struct PacketEvent {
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
    pub stamps: Stamps,
    /// The slot.
    pub packet: Packet,
}

impl PacketEvent {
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

/// A header, and one of the small structs below. Their sizes are whole words, so it has no padding.
#[repr(C)]
pub struct Message<T> {
    /// Who, when and what.
    pub header: Header,
    /// What its kind says.
    pub body: T,
}

/// The name of a thread or process, padded with NULs.
pub type TaskName = [u64; 2];

/// A signal is being destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SignalEnd {
    /// Its address.
    pub address: u64,
    /// What it held.
    pub stamps: Stamps,
}

/// A queue is being destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct QueueEnd {
    /// `hsa_queue_t.id`.
    pub id: u64,
    /// Its last write index.
    pub write_index: u64,
    /// Its last read index.
    pub read_index: u64,
}

/// The registers of the next entry's caller, or at the next launch's doorbell. The stack follows in
/// chunks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct StackStart {
    /// The return address, or the doorbell's site.
    pub ip: u64,
    /// `rsp`.
    pub sp: u64,
    /// `rbp`.
    pub bp: u64,
}

/// Where a thread's chain of Python frames begins.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PythonStart {
    /// The address of its `PyThreadState`.
    pub state: u64,
    /// From 3.10 to 3.12, that of its innermost C frame.
    pub c_frame: u64,
    /// 1 if these are not the frames of the header's thread, but of the one that may wait for it.
    pub is_lead: u64,
}

/// A copy of the head of a Python frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonFrame {
    /// Where it is.
    pub address: u64,
    /// Words of its code object, which tell that from a later one at the same address.
    pub stamp: [u64; 4],
    /// As much as the layout says.
    pub head: [u64; PYTHON_FRAME_BYTES / 8],
}

/// A doorbell was sampled.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Launch {
    /// `hsa_queue_t.id`.
    pub queue: u64,
    /// The first packet that it was rung for.
    pub index: u64,
    /// How many there are.
    pub packets: u64,
    /// One over its chance of being sampled, in thousandths.
    pub weight: u64,
}

/// A target has forked or called exec. The header's `tid` is the new program's pid.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct NewProgram {
    /// The number of the program that it came from.
    pub from: u32,
    /// For an exec, 1 if the first thread called it.
    pub by_leader: u32,
}

/// A process has ended. The header's `tid` is its pid.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ProcessEnd {
    /// As `wait` gives it.
    pub status: u16,
    /// 1 if Linux's out-of-memory killer chose it.
    pub is_oom_victim: u16,
    /// 0 if it is outside our pid namespace, or was not read.
    pub parent_pid: u32,
}

/// The same for any process of the machine. The header's `count` is its user.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct AnyExit {
    /// How it ended.
    pub end: ProcessEnd,
    /// Its name.
    pub name: TaskName,
}

/// Some of the target's memory.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Chunk {
    /// Who, when and what.
    pub header: Header,
    /// It goes on where the last chunk ended.
    pub bytes: [u8; CHUNK_BYTES],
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

/// The most that is copied of one Python object of a dying process.
pub const DUMPED_OBJECT_BYTES: u64 = 128 << 10;
/// The most packets that are copied of one of its queues, and of all.
pub const DUMPED_SLOTS: (u64, u64) = (640, 6400);

/// Some of one page of a dying process. It is sent without its unused end.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Region {
    /// Who, when and what.
    pub header: Header,
    /// Where it was.
    pub address: u64,
    /// What was there.
    pub bytes: [u8; CHUNK_BYTES],
}

/// A queue of a dying process, as it was at the header's time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct QueueCopy {
    /// From before its packets were copied.
    pub head: QueueHead,
    /// From afterwards, since other threads may still launch.
    pub later: QueueHead,
    /// The most packets that are copied.
    pub slots: u64,
}

impl QueueCopy {
    /// The packets that are copied: the oldest unfinished ones, and the last to retire, which polls
    /// may not have seen.
    #[inline(always)]
    pub fn packets(&self) -> core::ops::Range<u64> {
        let QueueHead { read_index, .. } = self.head;
        let retired = self.slots / 5;
        self.head.first_intact().max(read_index.saturating_sub(retired))
            ..self.head.end_of_slots().min(read_index.saturating_add(self.slots - retired))
    }
}

/// A signal, and where its thread was.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Delivery {
    /// Its number, or 0 for none.
    pub signal: u32,
    /// `si_code`.
    pub code: i32,
    /// `si_addr`, or in the lower half `si_pid`.
    pub datum: u64,
    /// The next instruction, and the stack.
    pub registers: StackStart,
    /// The system call that it is returning from, or -1.
    pub call: i32,
    /// The thread.
    pub tid: u32,
    /// Its `pthread_t`.
    pub pthread: u64,
    /// When it was delivered.
    pub time_ns: u64,
}

/// A signal is ending a process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Death {
    /// It has no registers if all threads are killed at once.
    pub fatal: Delivery,
    /// An earlier signal of a crash, which went to a handler. That may have raised this one.
    pub handled: Delivery,
    /// The Python states of the threads of those two and of the main one, or 0.
    pub states: [u64; 3],
    /// 1 if time or room ran out before all was copied.
    pub is_cut: u64,
}
