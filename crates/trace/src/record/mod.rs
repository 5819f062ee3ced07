//! The record model. Times are nanoseconds of the host's `CLOCK_BOOTTIME`; `None` is unknown.

mod address;
mod args;
mod call;
mod failure;
mod hang;
mod machine;
mod process;
mod profile;
mod session;
mod work;

use std::sync::Arc;

pub use address::Address;
pub use args::Args;
pub use call::*;
pub use failure::*;
pub use hang::*;
pub use machine::*;
pub use process::*;
pub use profile::*;
use serde::{Deserialize, Serialize};
pub use session::*;
pub use work::*;

/// One fact of a trace. As JSON it is an object with a `kind`.
///
/// Calls and dispatches cannot be read back from JSON: read the trace file instead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant is documented on the type that it holds")]
pub enum Record {
    Session(Box<Session>),
    End(End),
    Clock(Clock),
    Agent(Box<Agent>),
    Process(Box<Process>),
    Thread(Thread),
    ThreadSample(ThreadSample),
    Exit(Exit),
    Queue(Queue),
    CodeObject(CodeObject),
    Kernel(Arc<Kernel>),
    Stack(Stack),
    Name(Name),
    #[serde(skip_deserializing)]
    Call(Call),
    #[serde(skip_deserializing)]
    Dispatch(Dispatch),
    Barrier(Barrier),
    QueueSample(QueueSample),
    LaunchSample(LaunchSample),
    IdleSample(IdleSample),
    Copy(MemoryCopy),
    Memory(Memory),
    Marker(Marker),
    GpuEvent(GpuEvent),
    GpuSample(GpuSample),
    VramSample(VramSample),
    GpuFault(GpuFault),
    Death(Box<Death>),
    Incident(Box<Incident>),
    Verdict(Verdict),
    ThreadGroup(ThreadGroup),
    Coverage(Coverage),
    Loss(Loss),
    /// An operation that is still going on, as far as it is known. A record of the same
    /// [`Operation`] follows and replaces it, unless the tracer dies first. It stays inside
    /// hsatrace: the library and a file's reader give each operation once.
    #[doc(hidden)]
    #[serde(skip)]
    Begun(Box<Record>),
}

/// What ties a [`Record::Begun`] to the record that replaces it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    Call { process: u32, correlation: u64 },
    Marker { process: u32, marker: u64 },
    Packet { process: u32, queue: u64, index: u64 },
}

impl Record {
    /// The process that this is about, if any.
    #[inline]
    pub fn owner(&self) -> Option<Owner> {
        match self {
            Self::Process(r) => Some(r.owner),
            Self::Thread(r) => Some(r.owner),
            Self::ThreadSample(r) => Some(r.owner),
            Self::Exit(r) => Some(r.owner),
            Self::Queue(r) => Some(r.owner),
            Self::CodeObject(r) => Some(r.owner),
            Self::Kernel(r) => Some(r.owner),
            Self::Stack(r) => Some(r.owner),
            Self::Name(r) => Some(r.owner),
            Self::Call(r) => Some(r.owner),
            Self::Dispatch(Dispatch { packet, .. }) | Self::Barrier(Barrier { packet, .. }) => {
                Some(packet.owner)
            }
            Self::QueueSample(r) => Some(r.owner),
            Self::LaunchSample(r) => Some(r.owner),
            Self::IdleSample(r) => Some(r.owner),
            Self::Copy(r) => Some(r.owner),
            Self::Memory(r) => Some(r.owner),
            Self::Marker(r) => Some(r.owner),
            Self::GpuFault(r) => Some(r.owner),
            Self::Death(r) => Some(r.owner),
            Self::Incident(r) => r.owner,
            Self::GpuEvent(r) => r.owner,
            Self::Coverage(r) => r.owner,
            Self::Loss(r) => r.owner,
            Self::Begun(r) => r.owner(),
            Self::Session(_)
            | Self::End(_)
            | Self::Clock(_)
            | Self::Agent(_)
            | Self::GpuSample(_)
            | Self::VramSample(_)
            | Self::Verdict(_)
            | Self::ThreadGroup(_) => None,
        }
    }

    /// The operation that this records, for the kinds that can be [`Record::Begun`].
    #[doc(hidden)]
    pub fn operation(&self) -> Option<Operation> {
        match self {
            Self::Call(r) => {
                Some(Operation::Call { process: r.owner.process, correlation: r.correlation })
            }
            Self::Marker(r) => {
                Some(Operation::Marker { process: r.owner.process, marker: r.marker })
            }
            Self::Dispatch(Dispatch { packet, .. }) | Self::Barrier(Barrier { packet, .. }) => {
                let Packet { owner, queue, index, .. } = *packet;
                Some(Operation::Packet { process: owner.process, queue, index })
            }
            Self::Begun(r) => r.operation(),
            _ => None,
        }
    }
}
