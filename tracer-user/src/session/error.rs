//! Why a session cannot start.

use std::io;

use hsatrace_trace::secrets::mask;

use super::InProcess;

/// Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options are wrong, or contradict each other.
    #[error("{0}")]
    Config(String),
    /// This cannot be done from outside a process.
    #[error("{0} cannot be done from outside a process; use rocprofv3 for it")]
    NeedsRocprofv3(InProcess),
    /// No process has this pid.
    #[error(
        "there is no process {0}; give the pid as `ps` shows it here, since a container numbers its processes differently, and sees the host's only with --pid=host"
    )]
    NoSuchProcess(u32),
    /// Probes need `CAP_SYS_ADMIN`.
    #[error(
        "no permission to load probes, which needs root; run it with sudo, or add --no-probes to trace the dispatches of a process of your own"
    )]
    ProbesNotPermitted,
    /// The process's memory may not be read.
    #[error(
        "no permission to read process {0}; run it with sudo (without root, the process must be yours and kernel.yama.ptrace_scope must be 0)"
    )]
    ReadNotPermitted(u32),
    /// The kernel lacks something that probes need, and nothing that was asked for can be polled.
    #[error(
        "this kernel cannot run the probes ({0}); they need Linux 5.17 or later with BTF, so upgrade it, or trace dispatches with --no-probes"
    )]
    KernelTooOld(io::Error),
    /// The machine is not x86-64.
    #[error(
        "live tracing works only on x86-64, and this is {}; report, diff, dump and export work here",
        std::env::consts::ARCH
    )]
    Architecture,
    /// `/proc` numbers processes differently from this process's pid namespace.
    #[error(
        "/proc belongs to another pid namespace; mount this one's (unshare --mount-proc), or run in the host's (docker run --pid=host)"
    )]
    ForeignProc,
    /// The command could not be started.
    #[error("cannot run {}: {error}; check its path and that it is executable", mask(.program))]
    Command {
        /// Its first word.
        program: String,
        /// What exec gave.
        error: io::Error,
    },
    /// The system refused something else.
    #[error(transparent)]
    Io(#[from] io::Error),
}
