//! What `--trace` can name.

use std::fmt;

use hsatrace_trace::gaps::CoverageKind;

/// Something to record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Trace {
    /// Dispatches and barriers, with their queues, kernels and GPU time.
    Dispatch,
    /// Calls of the ROCr runtime.
    Hsa,
    /// Calls of the HIP runtime.
    Hip,
    /// Ioctls on `/dev/kfd`.
    Kfd,
    /// roctx marks and ranges.
    Marker,
    /// Calls of RCCL.
    Rccl,
    /// Allocations, frees and copies.
    Memory,
    /// The GPUs' own gauges and events.
    Gpu,
}

impl Trace {
    pub(crate) const ALL: [Self; 8] = {
        use Trace::*;
        [Dispatch, Hsa, Hip, Kfd, Marker, Rccl, Memory, Gpu]
    };
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

impl From<Trace> for CoverageKind {
    fn from(trace: Trace) -> Self {
        match trace {
            Trace::Dispatch => Self::Dispatch,
            Trace::Hsa => Self::Hsa,
            Trace::Hip => Self::Hip,
            Trace::Kfd => Self::Kfd,
            Trace::Marker => Self::Marker,
            Trace::Rccl => Self::Rccl,
            Trace::Memory => Self::Memory,
            Trace::Gpu => Self::Gpu,
        }
    }
}
