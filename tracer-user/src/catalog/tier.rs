//! The groups in which probes are attached and shed, and a function as it is probed.

use std::sync::Arc;

use hsatrace_trace::{Domain, gaps::CoverageKind};

use super::{Role, Spec, Trace};

/// Sites that are attached and removed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// With the loader, and the ends of queues and signals.
    Doorbells,
    Launches,
    OtherCalls,
    HotCalls,
    /// In libc, where the driver cannot be hooked.
    Ioctls,
}

impl Tier {
    pub const ALL: [Self; 5] =
        [Self::Doorbells, Self::Launches, Self::OtherCalls, Self::HotCalls, Self::Ioctls];

    pub fn name(self) -> &'static str {
        self.coverage().what()
    }

    pub fn coverage(self) -> CoverageKind {
        use CoverageKind::*;
        [Doorbells, LaunchCalls, OtherCalls, HotCalls, Ioctls][self as usize]
    }

    /// What is incomplete without it.
    pub fn serves(self) -> &'static [Trace] {
        match self {
            Self::Doorbells => &[],
            Self::Launches => &[Trace::Hip],
            Self::OtherCalls => {
                &[Trace::Hsa, Trace::Hip, Trace::Rccl, Trace::Marker, Trace::Memory]
            }
            Self::HotCalls => &[Trace::Hsa, Trace::Hip, Trace::Rccl],
            Self::Ioctls => &[Trace::Kfd, Trace::Memory],
        }
    }

    pub fn of(spec: &Spec) -> Self {
        match spec.role {
            Role::Launch | Role::GraphLaunch => Self::Launches,
            _ if spec.function.domain == Domain::Kfd => Self::Ioctls,
            _ if spec.hot => Self::HotCalls,
            _ => Self::OtherCalls,
        }
    }
}

/// A function of one build of a library, or an ioctl.
#[derive(Debug)]
pub struct Probed {
    pub spec: Arc<Spec>,
    /// Whether its calls become `call` records.
    pub is_recorded: bool,
    /// A process can have both roctx libraries, and each has its own ranges.
    pub is_sdk_roctx: bool,
    /// Those of one call.
    pub traps: Traps<u64>,
}

/// A count or a cost, for the traps that the kernel emulates and for those that it single-steps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traps<T> {
    pub emulated: T,
    pub stepped: T,
}
