//! Records about a process, and the things in it that other records refer to.

use serde::{Deserialize, Serialize};

use super::Address;

/// The process that a record is about.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Owner {
    /// As the tracer's pid namespace sees it.
    pub pid: u32,
    /// Unique in the session, and new after an exec.
    pub process: u32,
}

/// A traced process. It is given again, whole, if more of its libraries arrive or its label changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// Its ids.
    #[serde(flatten)]
    pub owner: Owner,
    /// Its parent.
    pub ppid: Option<u32>,
    /// Its pid as it sees it.
    pub ns_pid: Option<u32>,
    /// Its real user.
    pub uid: Option<u32>,
    /// The path of its program.
    pub exe: Option<String>,
    /// Its arguments, the program first, with `***` for each credential.
    pub command: Vec<String>,
    /// The title that it gave itself, such as `VLLM::Worker_TP3`.
    pub label: Option<String>,
    /// When it was forked.
    pub start_ns: Option<u64>,
    /// Its cgroup's path.
    pub cgroup: Option<String>,
    /// Its container's id.
    pub container: Option<String>,
    /// Its Kubernetes pod.
    pub pod: Option<String>,
    /// That pod's namespace.
    pub namespace: Option<String>,
    /// That pod's UID.
    pub pod_uid: Option<String>,
    /// Whether the kubelet named the pod. If not, the pod's author could have chosen both names.
    pub pod_verified: Option<bool>,
    /// Its Slurm job.
    pub job: Option<String>,
    /// Whether Slurm's cgroup named the job. If not, its user could have.
    pub job_verified: Option<bool>,
    /// The job's SLUID, where its cgroup has that name.
    pub job_sluid: Option<String>,
    /// Its step: a number, `batch`, `extern` or `interactive`.
    pub job_step: Option<String>,
    /// The task of an array that the job is, such as `81723_2`, by its environment.
    pub job_array: Option<String>,
    /// The component of a heterogeneous job that it is, such as `81723+1`, by its environment.
    pub job_het: Option<String>,
    /// Its rank in the job.
    pub rank: Option<u32>,
    /// The number of ranks.
    pub world_size: Option<u32>,
    /// The ROCm libraries that it has mapped.
    pub libraries: Vec<Library>,
}

/// A ROCm library in a [`Process`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Library {
    /// As the process sees it.
    pub path: String,
    /// The library's own version.
    pub version: Option<String>,
    /// The GNU build id, in hex.
    pub build_id: Option<String>,
}

/// A thread's name. It is given again if the name changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Thread {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// As the tracer's pid namespace sees it.
    pub tid: u32,
    /// The kernel's name for it, or the one given to `roctxNameOsThread`.
    pub name: Option<String>,
}

/// How a thread spent some time, by the scheduler. Only a thread that waited for a CPU has these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThreadSample {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// As the tracer's pid namespace sees it.
    pub tid: u32,
    /// The reading before.
    pub start_ns: u64,
    /// This reading.
    pub end_ns: u64,
    /// How long it ran.
    pub running_ns: u64,
    /// How long it could have run, and had no CPU.
    pub runnable_ns: u64,
}

/// The end of a [`Process`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// The process.
    #[serde(flatten)]
    pub owner: Owner,
    /// When it ended.
    pub time_ns: u64,
    /// How. Without probes, an exit may have neither `code` nor `signal`.
    pub reason: ExitReason,
    /// Its exit status.
    pub code: Option<i32>,
    /// The signal that killed it.
    pub signal: Option<i32>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ExitReason {
    /// It exited.
    #[default]
    Exit,
    /// A signal killed it.
    Signal,
    /// It became another program, with the same pid.
    Exec,
}

/// An AQL queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// `hsa_queue_t.id`.
    pub queue: u64,
    /// The GPU that runs it.
    pub gpu_id: Option<u32>,
    /// The base address of its ring.
    pub ring: Option<Address>,
    /// The ring's size in packets.
    pub size: Option<u32>,
}

/// GPU code, loaded for one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CodeObject {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// Unique in the process.
    pub code_object: u32,
    /// The GPU.
    pub gpu_id: Option<u32>,
    /// The loader's `file://` or `memory://` name for it.
    pub uri: Option<String>,
    /// Where it is loaded.
    pub address: Option<Address>,
    /// Its loaded size.
    pub bytes: Option<u64>,
    /// A SHA-256 that identifies its code, in hex, where one was taken.
    pub hash: Option<String>,
}

/// A kernel of a [`CodeObject`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// Unique in the process.
    pub kernel_id: u32,
    /// The code object that holds it.
    pub code_object: Option<u32>,
    /// Its symbol, without `.kd`.
    pub symbol: String,
    /// The symbol demangled.
    pub kernel: String,
    /// Static LDS.
    pub lds_bytes: Option<u32>,
    /// Scratch for each work-item.
    pub scratch_bytes: Option<u32>,
    /// Vector registers allocated.
    pub vgprs: Option<u32>,
    /// Accumulation registers allocated.
    pub accum_vgprs: Option<u32>,
    /// Scalar registers allocated.
    pub sgprs: Option<u32>,
}

impl Kernel {
    /// Stands for both names of ROCr's own copy and fill kernels, which are in no code object.
    pub const BUILT_IN: &str = "[ROCr copy or fill]";

    /// Its symbol, unless it is [`Kernel::BUILT_IN`].
    pub fn real_symbol(&self) -> Option<&str> {
        Some(&*self.symbol).filter(|&symbol| symbol != Self::BUILT_IN)
    }
}

/// A host call stack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// Unique in the process.
    pub stack: u32,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Whether unwinding stopped before the thread's first frame.
    pub cut: bool,
}

/// A frame of a [`Stack`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// Demangled.
    pub function: Option<String>,
    /// The program or library, or Python's source file.
    pub file: Option<String>,
    /// The offset in that file, or the address if there is none. Of Python, the offset in the
    /// function's bytecode.
    pub offset: Address,
    /// Whose code it is.
    #[serde(default)]
    pub kind: FrameKind,
    /// The line in Python's source file.
    pub line: Option<u32>,
}

/// Whose code a [`Frame`] runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FrameKind {
    /// Machine code of the process.
    #[default]
    Native,
    /// A Python function, in place of the interpreter's own frames.
    Python,
    /// Linux, or its driver.
    Kernel,
}

/// A name that the program gave to a device or a stream, through roctx.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Name {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// `hip-stream`, `hip-device` or `hsa-agent`.
    pub what: String,
    /// The stream, the device's ordinal or the agent.
    pub handle: Address,
    /// The name.
    pub name: String,
}
