//! Which functions to probe, and which of their calls to record.

use std::collections::BTreeSet;

use hsatrace_trace::Domain;
use wildmatch::WildMatch;

use super::{Family, Role, Spec, Trace};

/// What `--trace`, `--calls`, `--hot` and `--stacks` ask for.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub trace: BTreeSet<Trace>,
    pub calls: Vec<WildMatch>,
    pub hot: bool,
    pub stacks: bool,
    /// Only doorbells are probed, now and then, and for their stacks.
    pub samples_launches: bool,
    /// roctx's pause and resume are needed, whether or not markers are recorded.
    pub regions: bool,
    /// Without uprobe_multi, each site takes about 80 ms to remove, so only essentials are probed.
    pub is_minimal: bool,
}

impl Selection {
    pub fn has(&self, trace: Trace) -> bool {
        self.trace.contains(&trace)
    }

    /// Whether its calls become `call` records.
    pub fn records(&self, spec: &Spec) -> bool {
        let trace = match spec.function.domain {
            Domain::Hsa => Trace::Hsa,
            Domain::Hip => Trace::Hip,
            Domain::Rccl => Trace::Rccl,
            _ => Trace::Kfd,
        };
        self.has(trace) && !matches!(spec.role, Role::Marker(_)) && self.allows(spec)
    }

    fn allows(&self, spec: &Spec) -> bool {
        if !self.calls.is_empty() {
            return self.calls.iter().any(|glob| glob.matches(&spec.function.name));
        }
        let is_essential = spec.essential || spec.function.domain == Domain::Kfd;
        (self.hot || !spec.hot) && (is_essential || !self.is_minimal)
    }

    /// Whether its calls are needed, for their own records or for others.
    pub fn probes(&self, spec: &Spec) -> bool {
        self.records(spec)
            || match spec.role {
                Role::Marker(_) => self.has(Trace::Marker) || self.regions,
                Role::Allocate { .. } | Role::Free { .. } | Role::Copy { .. } => {
                    self.has(Trace::Memory) && self.allows(spec)
                }
                Role::BeginCapture { .. } | Role::EndCapture { .. } => {
                    self.has(Trace::Memory) && !self.is_minimal
                }
                Role::CommInit { .. }
                | Role::CommRank { .. }
                | Role::CommCount { .. }
                | Role::CommDestroy { .. }
                | Role::GroupStart { .. }
                | Role::GroupEnd { .. } => self.has(Trace::Rccl) && !self.is_minimal,
                _ => false,
            }
    }

    pub fn wants_ioctls(&self) -> bool {
        (0..=u8::MAX).any(|number| self.probes(&super::ioctl(number)))
    }

    /// What the probes of libc's `ioctl` chiefly serve.
    pub fn served_by_ioctls(&self) -> Option<Trace> {
        [Trace::Kfd, Trace::Memory].into_iter().find(|&trace| self.has(trace))
    }

    /// What a library's probes serve.
    pub fn served_by(&self, family: Family) -> Vec<Trace> {
        let traces: &[Trace] = match family {
            Family::Hsa => &[Trace::Dispatch, Trace::Hsa, Trace::Memory],
            Family::Hip => &[Trace::Hip, Trace::Memory],
            Family::Roctx => &[Trace::Marker],
            Family::Rccl => &[Trace::Rccl],
        };
        traces.iter().copied().filter(|&trace| self.has(trace)).collect()
    }
}
