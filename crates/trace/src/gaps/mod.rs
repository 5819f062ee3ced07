//! The kinds of `loss` and `coverage` records, as enums. Each is spelt here and nowhere else, so
//! the compiler finds every reader and writer of one. Not a stable interface.

mod tally;

pub use tally::{GapTally, Lost};

use crate::{Coverage, Loss, Owner};

/// Declares an enum whose variants have the given `what`s, and an `Other` for the rest.
macro_rules! kinds {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $what:expr,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($(#[$doc])* $variant,)*
            /// A kind of a later release, or of another tool.
            Other,
        }

        impl $name {
            /// The `what` of its records.
            pub fn what(self) -> &'static str {
                match self {
                    $(Self::$variant => $what,)*
                    Self::Other => "other",
                }
            }

            fn parse(what: &str) -> Self {
                let mut all = [$(Self::$variant),*].into_iter();
                all.find(|kind| kind.what() == what).unwrap_or(Self::Other)
            }
        }
    };
}

kinds! {
    /// What a [`Loss`] is of.
    LossKind {
        Dispatch = "dispatch",
        /// Any dispatches that a polled queue took between the last poll and its end. Every such
        /// queue ends with one, whether or not anything was lost.
        QueueTail = "dispatch",
        Barrier = "barrier",
        /// Packets of an unknown type.
        Packet = "packet",
        Call = "call",
        CallEnd = "call_end",
        Marker = "marker",
        MarkerEnd = "marker_end",
        Name = "name",
        Memory = "memory",
        MemorySize = "memory_size",
        Copy = "copy",
        Stack = "stack",
        Process = "process",
        GpuEvent = "gpu_event",
        /// A pause or a resume of `--selected-regions`.
        Coverage = "coverage",
        /// A damaged part of a file.
        Any = Loss::ANY_KIND,
    }
}

kinds! {
    /// What a [`Coverage`] is of.
    CoverageKind {
        Dispatch = "dispatch",
        Hsa = "hsa",
        Hip = "hip",
        Kfd = "kfd",
        Marker = "marker",
        Rccl = "rccl",
        Memory = "memory",
        Gpu = "gpu",
        /// The search for processes.
        Process = "process",
        /// The search for a process's libraries.
        Library = "library",
        /// The search for a process's queues.
        Queue = "queue",
        QueueSample = "queue_sample",
        /// Whether samples show the packet that runs.
        ReadIndex = Coverage::READ_INDEX,
        GpuEvent = "gpu_event",
        GpuSample = "gpu_sample",
        /// Whether every open of a GPU is seen.
        GpuUse = "gpu_use",
        Doorbells = "doorbells",
        LaunchCalls = "launch calls",
        OtherCalls = "other calls",
        HotCalls = "hot calls",
        Ioctls = "ioctls",
        /// Those that are left out where each probe is expensive.
        OtherFunctions = "other functions",
    }
}

/// Format 1 has no field for it, so this `cause` is what marks a [`LossKind::QueueTail`] in a file.
const QUEUE_TAIL: &str =
    "the queue ended between two polls, so any packets after the last one went unseen";

impl LossKind {
    /// The kind of a record.
    pub fn of(loss: &Loss) -> Self {
        match Self::parse(&loss.what) {
            Self::Dispatch if loss.cause == QUEUE_TAIL => Self::QueueTail,
            kind => kind,
        }
    }

    /// A loss of this kind, with no owner, time or count yet.
    pub fn because(self, cause: impl Into<String>) -> Loss {
        Loss { what: self.what().into(), cause: cause.into(), ..Loss::default() }
    }

    /// Whether kernels may have run that the trace does not show.
    pub fn hides_dispatches(self) -> bool {
        matches!(self, Self::Dispatch | Self::QueueTail | Self::Any)
    }

    /// A [`Self::QueueTail`], with no owner or time yet.
    pub fn queue_tail() -> Loss {
        Self::QueueTail.because(QUEUE_TAIL)
    }
}

impl CoverageKind {
    /// The kind of a record.
    pub fn of(coverage: &Coverage) -> Self {
        Self::parse(&coverage.what)
    }

    /// Whether it stops and resumes each time the tracer is held up, or cannot read a process.
    pub fn is_intermittent(self) -> bool {
        matches!(self, Self::Process | Self::Queue | Self::QueueSample)
    }

    /// A record which says that this is watched from `time_ns` on, or is not.
    pub fn record(
        self,
        owner: Option<Owner>,
        time_ns: u64,
        covered: bool,
        cause: &str,
    ) -> Coverage {
        Coverage { owner, time_ns, what: self.what().into(), covered, cause: cause.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_read_back_from_its_record() {
        let foreign = Loss { what: "counter".into(), ..Loss::default() };
        let losses = [LossKind::Dispatch.because("full"), LossKind::queue_tail(), foreign];
        let kinds = [LossKind::Dispatch, LossKind::QueueTail, LossKind::Other];
        assert_eq!(losses.each_ref().map(LossKind::of), kinds);
        assert_eq!(losses[1].what, "dispatch");
        let coverage = CoverageKind::LaunchCalls.record(None, 0, false, "");
        assert_eq!(CoverageKind::of(&coverage), CoverageKind::LaunchCalls);
    }
}
