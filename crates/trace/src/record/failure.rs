//! How a process failed: its state as it died, a fault on a GPU, and what the daemon made of it.

use serde::{Deserialize, Serialize};

use super::{Address, Frame, Owner};

/// The state of a GPU process that a signal killed. It comes just before its [`Exit`](super::Exit).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Death {
    /// The process.
    #[serde(flatten)]
    pub owner: Owner,
    /// When the signal was delivered, or if that was not seen, when the process had ended.
    pub time_ns: u64,
    /// The signal.
    pub signal: i32,
    /// Whether Linux's out-of-memory killer chose it.
    pub oom_killed: Option<bool>,
    /// Whether another process sent the signal, so that the stack shows no cause.
    pub from_outside: Option<bool>,
    /// The address that the CPU faulted on.
    pub address: Option<Address>,
    /// The thread that took the signal. SIGKILL and the like go to all threads, so have none.
    pub tid: Option<u32>,
    /// If that went to a handler, how long before `time_ns`.
    pub handler_ns: Option<u64>,
    /// That thread's stack, innermost first, from where it was before any handler ran.
    pub frames: Vec<Frame>,
    /// Whether some of those frames are missing.
    pub cut: bool,
    /// The Python frames of the main thread, if another thread took the signal.
    pub main_frames: Vec<Frame>,
    /// The queues that were known.
    pub queues: Vec<LastLook>,
}

/// The last that was seen of one queue of a dying process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastLook {
    /// Its [`Queue`](super::Queue).
    pub queue: u64,
    /// The GPU.
    pub gpu_id: Option<u32>,
    /// When it was seen.
    pub time_ns: u64,
    /// Whether that was as the signal was delivered. If not, it was the last poll before.
    pub at_signal: bool,
    /// The oldest unfinished packet, or the write index if there is none.
    pub index: u64,
    /// The write index less `index`.
    pub pending: u64,
    /// What that packet is.
    pub head: HeadState,
    /// Its kernel's symbol.
    pub symbol: Option<String>,
    /// The same, demangled.
    pub kernel: Option<String>,
    /// In work-items.
    pub grid: Option<[u32; 3]>,
    /// In work-items.
    pub workgroup: Option<[u32; 3]>,
}

/// What a queue was at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum HeadState {
    /// It had no unfinished packet.
    Idle,
    /// It ran a kernel.
    Kernel,
    /// It waited for a signal.
    Barrier,
    /// The packet could not be read, or this GPU's queues do not show the one that runs.
    #[default]
    #[serde(other)]
    Unknown,
}

/// A GPU's memory fault, as the driver told it to the runtime.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuFault {
    /// The process.
    #[serde(flatten)]
    pub owner: Owner,
    /// When it was read, which is after it happened.
    pub time_ns: u64,
    /// The GPU.
    pub gpu_id: Option<u32>,
    /// The start of the page of 4 KiB.
    pub address: Address,
    /// What the GPU did there.
    pub access: Option<Access>,
}

/// What caused a [`GpuFault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Access {
    Read,
    Write,
    Execute,
    /// The address was right, and the memory had an error that could not be corrected.
    Ecc,
}

/// One reason for which the daemon saved a trace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// The process, unless it concerns a whole GPU.
    #[serde(flatten)]
    pub owner: Option<Owner>,
    /// When it happened, or was found.
    pub time_ns: u64,
    /// The same on the wall clock.
    pub time: String,
    /// `hang`, `crash`, `fault`, `reset`, `out-of-memory` or `low-memory`.
    pub cause: String,
    /// The GPU.
    pub gpu_id: Option<u32>,
    /// The login name of the process's user.
    pub user: Option<String>,
    /// For people.
    pub text: String,
    /// The kernel that was running, demangled.
    pub kernel: Option<String>,
    /// Where the program was, such as `step (train.py:88)`.
    pub line: Option<String>,
}
