//! What a process's failure was, by the same rules for `report` and the daemon.

mod vram;

use hsatrace_trace::{
    Call, Death, Domain, Exit, ExitReason, Frame, FrameKind, HeadState, LastLook, Memory, MemoryOp,
    Space, text::signal_name,
};
use serde::Serialize;
pub(crate) use vram::listed;
pub use vram::{Fullness, Vram};

use crate::{frames, is_communication};

/// SIGHUP, SIGINT and SIGTERM. A shell or a handler turns each into the status 128 more.
const REQUESTS_TO_STOP: [i32; 3] = [1, 2, 15];
/// A process that has launched kernels this long after a failed allocation has got over it.
const RECOVERED_NS: u64 = 10_000_000_000;
/// The daemon may see a packet end this long after it did.
pub const SEEN_WITHIN_NS: u64 = 300_000_000;

/// Whether a process ended with an error, other than by being asked to stop.
pub fn is_failure(exit: &Exit) -> bool {
    let signal = exit.signal.or(exit.code.map(|code| code.wrapping_sub(128)));
    exit.code != Some(0) && signal.is_some_and(|signal| !REQUESTS_TO_STOP.contains(&signal))
}

/// Whether a signal is one that a fault raises. ROCr aborts on a GPU's.
pub fn is_crash(signal: i32) -> bool {
    // SIGILL to SIGFPE, SIGSEGV and SIGSYS.
    matches!(signal, 4..=8 | 11 | 31)
}

/// The exit that follows a death, perhaps after a long core dump.
pub fn exit_of(&Death { owner, time_ns, signal, .. }: &Death) -> Exit {
    Exit { owner, time_ns, reason: ExitReason::Signal, code: None, signal: Some(signal) }
}

/// `died of SIGABRT` or `exited with status 1`.
pub fn ending(exit: &Exit) -> String {
    match (exit.signal, exit.code) {
        (Some(signal), _) => format!("died of {}", signal_name(signal)),
        (None, Some(code)) => format!("exited with status {code}"),
        (None, None) => "ended".into(),
    }
}

/// Whether a call told the program that there is no memory left. What the runtime fails to allocate
/// on its own behalf, it often tries again.
#[inline]
pub fn is_out_of_memory(call: &Call) -> bool {
    let (name, is_programs) = (&call.function.name, call.parent.is_none());
    match (call.result, call.function.domain) {
        (Some(2), Domain::Hip | Domain::Cuda) => call.failed() && !name.contains("LastError"),
        (Some(0x1008), Domain::Hsa) => {
            is_programs && (name.ends_with("_allocate") || name.ends_with("_handle_create"))
        }
        _ => is_programs && is_refused_by_driver(call),
    }
}

/// The size that an allocation asked for.
pub fn asked_bytes(call: &Call) -> Option<u64> {
    ["size", "sizeBytes", "bytes"].iter().find_map(|name| call.unsigned_arg(name))
}

/// Whether a call is an allocation that the driver had no memory for.
#[inline]
pub(crate) fn is_refused_by_driver(call: &Call) -> bool {
    call.result == Some(-12) && call.function.name == "AMDKFD_IOC_ALLOC_MEMORY_OF_GPU"
}

/// What became of a process after an allocation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It ended with an error.
    Died,
    /// It went on with its work.
    Recovered,
    /// It has done neither.
    Unknown,
}

/// When a process last launched a kernel, and last allocated memory.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Progress {
    pub launched_ns: u64,
    pub allocated_ns: u64,
}

impl Progress {
    /// Takes a launch, if its time is known.
    #[inline]
    pub fn launched(&mut self, submit_ns: Option<u64>) {
        self.launched_ns = self.launched_ns.max(submit_ns.unwrap_or(0));
    }

    /// Takes an allocation or a free. Pinned memory is no sign that there is room on a GPU.
    pub fn add(&mut self, memory: &Memory) {
        if memory.op == MemoryOp::Allocate && memory.space != Some(Space::Host) {
            self.allocated_ns = self.allocated_ns.max(memory.time_ns);
        }
    }

    /// `failed_ns` is the time of its last failed allocation. One that dies may still launch a few
    /// kernels as it cleans up.
    pub fn outcome(self, failed_ns: u64, exit: Option<&Exit>) -> Outcome {
        let (has_launched, has_allocated) =
            (self.launched_ns > failed_ns, self.allocated_ns > failed_ns);
        if has_launched && has_allocated
            || self.launched_ns.saturating_sub(failed_ns) > RECOVERED_NS
        {
            Outcome::Recovered
        } else if exit.is_some_and(is_failure) {
            Outcome::Died
        } else if has_launched || has_allocated {
            Outcome::Recovered
        } else {
            Outcome::Unknown
        }
    }
}

/// The kernel that is known to have been running as a process died. Of several, it is one that does
/// not merely wait for other ranks.
pub fn running(death: &Death) -> Option<&LastLook> {
    let kernels = death.queues.iter().filter(|it| it.at_signal && it.head == HeadState::Kernel);
    kernels.min_by_key(|it| it.kernel.as_deref().map_or(2, |name| u8::from(is_communication(name))))
}

/// The queues of a dead process that may have been running a kernel on a GPU, which is `None` if
/// not known. Only if there is just one is it the one that faulted.
pub fn suspects(death: &Death, gpu_id: Option<u32>) -> impl Iterator<Item = &LastLook> {
    let on_gpu = death.queues.iter().filter(move |it| gpu_id.is_none() || it.gpu_id == gpu_id);
    on_gpu.filter(|it| may_run_kernel(it))
}

/// A packet that could not be read may be a kernel too.
pub(crate) fn may_run_kernel(look: &LastLook) -> bool {
    !matches!(look.head, HeadState::Idle | HeadState::Barrier)
}

/// The line of the program that a thread crashed in. The runtime's own threads have none.
pub fn line(death: &Death) -> Option<&Frame> {
    Some(&death.frames[frames::line(&death.frames).filter(|_| death.from_outside != Some(true))?])
}

/// Where the main thread was, if another thread crashed.
pub fn main_line(death: &Death) -> Option<&Frame> {
    Some(&death.main_frames[frames::line(&death.main_frames)?])
}

/// Where the program was as the runtime's thread aborted it for a GPU's fault.
pub fn line_at_fault(death: &Death) -> Option<&Frame> {
    let (own, main) = (line(death), main_line(death).filter(|_| death.from_outside != Some(true)));
    own.filter(|it| it.kind == FrameKind::Python).or(main).or(own)
}

#[cfg(test)]
mod tests {
    use super::{Outcome::*, *};

    #[test]
    fn a_request_to_stop_is_no_failure() {
        let exit = |code, signal| Exit { code, signal, ..Exit::default() };
        for (code, signal, expected) in [
            (Some(0), None, false),
            (None, None, false),
            (None, Some(15), false),
            (Some(130), None, false),
            (Some(1), None, true),
            (Some(2), None, true),
            (None, Some(9), true),
        ] {
            assert_eq!(is_failure(&exit(code, signal)), expected, "{code:?} {signal:?}");
        }
    }

    #[test]
    fn cleaning_up_is_no_recovery_and_a_later_death_has_another_cause() {
        let failed = Exit { code: Some(1), ..Exit::default() };
        for (launched_ns, allocated_ns, exit, expected) in [
            (0, 0, Some(&failed), Died),
            (9, 0, Some(&failed), Died),
            (9, 8, Some(&failed), Recovered),
            (2 * RECOVERED_NS, 0, Some(&failed), Recovered),
            (9, 0, None, Recovered),
            (0, 0, None, Unknown),
        ] {
            assert_eq!(Progress { launched_ns, allocated_ns }.outcome(5, exit), expected);
        }
    }
}
