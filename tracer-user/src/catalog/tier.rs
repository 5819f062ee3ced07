//! The groups in which probes are attached and shed, and a function as it is probed.

use std::sync::Arc;

use hsatrace_trace::Domain;

use super::{Role, Spec};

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
        ["doorbells", "launch calls", "other calls", "hot calls", "ioctls"][self as usize]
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
    /// How many of a call's traps the kernel emulates, and how many it single-steps.
    pub traps: [u8; 2],
}
