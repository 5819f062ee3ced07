//! What a process asked of its GPUs: packets, copies and memory.

use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer, ser::SerializeMap};

use super::{Address, Domain, Kernel, Owner};

/// What a [`Dispatch`] and a [`Barrier`] have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Packet {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// The thread that rang the doorbell for it.
    pub tid: Option<u32>,
    /// The GPU.
    pub gpu_id: Option<u32>,
    /// Its [`Queue`](super::Queue).
    pub queue: u64,
    /// Its place in that queue, from 0.
    pub index: u64,
    /// The HIP stream of the call that made it.
    pub stream: Option<Address>,
    /// That of the outermost HIP call open on its thread, or else of the outermost call.
    pub correlation: Option<u64>,
    /// How it was seen.
    pub source: Source,
    /// Whether the GPU had consumed it first, so that its type was told from its body.
    pub recovered: bool,
    /// When a doorbell first revealed it.
    pub submit_ns: Option<u64>,
    /// See [`Timing`].
    pub start_ns: Option<u64>,
    /// See [`Timing`].
    pub end_ns: Option<u64>,
    /// What `start_ns` and `end_ns` mean.
    pub timing: Timing,
    /// What gave a bounded packet its `end_ns`.
    pub bound_by: Option<BoundBy>,
}

/// How a [`Packet`] was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Source {
    /// At its doorbell.
    #[default]
    Probe,
    /// By reading its queue from outside.
    Poll,
    /// In another tool's file.
    Import,
}

/// What the times of GPU work mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Timing {
    /// They are the GPU's own stamps.
    Measured,
    /// It ran somewhere inside this window. Never add windows up.
    Bounded,
    /// There are none.
    #[default]
    None,
}

/// The evidence that a bounded [`Packet`] had ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum BoundBy {
    /// Its own completion signal had dropped.
    Signal,
    /// A later packet with the barrier bit had started or completed.
    LaterPacket,
    /// The read index had passed a later packet with the barrier bit.
    LaterReadIndex,
    /// The read index had passed it. This alone assumes that the index moves after completion.
    ReadIndex,
}

/// One launch of a kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Dispatch {
    /// Where it came from and when it ran.
    #[serde(flatten)]
    pub packet: Packet,
    /// `None` if it could not be named for certain.
    #[serde(flatten, serialize_with = "kernel_names")]
    pub kernel: Option<Arc<Kernel>>,
    /// In work-items.
    pub grid: Option<[u32; 3]>,
    /// In work-items.
    pub workgroup: Option<[u32; 3]>,
    /// Static and dynamic LDS.
    pub lds_bytes: Option<u32>,
    /// Scratch for each work-item.
    pub scratch_bytes: Option<u32>,
}

fn kernel_names<S: Serializer>(kernel: &Option<Arc<Kernel>>, to: S) -> Result<S::Ok, S::Error> {
    let kernel = kernel.as_deref();
    let mut map = to.serialize_map(None)?;
    map.serialize_entry("kernel_id", &kernel.map(|k| k.kernel_id))?;
    map.serialize_entry("symbol", &kernel.and_then(Kernel::real_symbol))?;
    map.serialize_entry("kernel", &kernel.map(|k| &k.kernel))?;
    map.end()
}

/// A packet that holds its queue until signals have dropped, or only marks a point in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Barrier {
    /// Where it came from and when it ran.
    #[serde(flatten)]
    pub packet: Packet,
    /// The signals.
    pub waits_on: Vec<Address>,
}

/// A run of samples of a queue that all saw the same thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueSample {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// Its [`Queue`](super::Queue).
    pub queue: u64,
    /// The end of the run before, unless sampling has just begun or resumed. So a queue's runs
    /// leave no gaps, and each stands for `end_ns - start_ns`, whatever the rate was.
    pub start_ns: u64,
    /// The time of the run's last sample, plus any short delay of the next if that saw something
    /// else. A process's queues are sampled at the same instants.
    pub end_ns: u64,
    /// How many samples. A long delay, in which the queue moved on, is a run of none: its `index`
    /// is only what the sample before it saw.
    pub samples: u32,
    /// The oldest unfinished packet, or `None` if the queue was idle.
    pub index: Option<u64>,
    /// The write index less the read index, at the last sample.
    pub pending: u64,
}

/// A copy of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryCopy {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// The thread that asked for it.
    pub tid: Option<u32>,
    /// The call that asked for it.
    pub correlation: Option<u64>,
    /// That call's HIP stream.
    pub stream: Option<Address>,
    /// Its size.
    pub bytes: Option<u64>,
    /// Between which kinds of memory.
    pub direction: Option<Direction>,
    /// The GPU copied from.
    pub src_gpu_id: Option<u32>,
    /// The GPU copied to.
    pub dst_gpu_id: Option<u32>,
    /// When it was asked for.
    pub submit_ns: Option<u64>,
    /// See [`Timing`].
    pub start_ns: Option<u64>,
    /// See [`Timing`].
    pub end_ns: Option<u64>,
    /// What `start_ns` and `end_ns` mean.
    pub timing: Timing,
}

/// Between which kinds of memory a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Direction {
    HostToHost,
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

/// An allocation or a free. Where one interface calls another, only the outermost gives one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// The thread.
    pub tid: Option<u32>,
    /// The call.
    pub correlation: Option<u64>,
    /// That call's interface.
    pub domain: Option<Domain>,
    /// When it took effect.
    pub time_ns: u64,
    /// Which of the two it is.
    pub op: MemoryOp,
    /// Where the memory lies.
    pub space: Option<Space>,
    /// Its address.
    pub address: Option<Address>,
    /// Its size. Unknown for a free of what was allocated before the trace.
    pub bytes: Option<u64>,
    /// The GPU that holds it.
    pub gpu_id: Option<u32>,
}

/// What a [`Memory`] record did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names say it all")]
pub enum MemoryOp {
    #[default]
    Allocate,
    Free,
}

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Space {
    /// VRAM.
    Device,
    /// Host memory that GPUs can reach.
    Host,
    /// Either, as the driver migrates it.
    Managed,
    /// VRAM that the runtime gave a queue for its kernels' private segments.
    Scratch,
}
