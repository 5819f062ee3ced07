//! rocprofv3's CSV, JSON and rocpd: a set of files for each process.
//!
//! None can say "unknown", so an id or a size that is not known is 0, as rocprofv3 has it.

mod agents;
mod csv;
mod json;
mod rocpd;

use std::sync::Arc;

use hsatrace_analysis::UNNAMED;
use hsatrace_trace::{Call, Domain, Kernel, Marker, MarkerType, Memory, MemoryOp, Record, Space};
use rustc_hash::FxHashMap;

pub use self::{csv::csv, json::json, rocpd::rocpd};
use super::subjects::{Subject, Trace};
use crate::names::truncate;

/// A CSV file of a set, and a list of the JSON.
#[derive(Clone, Copy, PartialEq)]
enum Table {
    KernelDispatch,
    HipApi,
    HsaApi,
    RcclApi,
    KfdApi,
    MarkerApi,
    MemoryCopy,
    MemoryAllocation,
}

impl Table {
    const ALL: [Self; 8] = [
        Self::KernelDispatch,
        Self::HipApi,
        Self::HsaApi,
        Self::RcclApi,
        Self::KfdApi,
        Self::MarkerApi,
        Self::MemoryCopy,
        Self::MemoryAllocation,
    ];

    fn of(record: &Record) -> Option<Self> {
        Some(match record {
            Record::Dispatch(_) => Self::KernelDispatch,
            Record::Call(call) => match call.function.domain {
                Domain::Hip | Domain::Cuda => Self::HipApi,
                Domain::Rccl => Self::RcclApi,
                Domain::Kfd => Self::KfdApi,
                _ => Self::HsaApi,
            },
            Record::Marker(_) => Self::MarkerApi,
            Record::Copy(_) => Self::MemoryCopy,
            Record::Memory(_) => Self::MemoryAllocation,
            _ => return None,
        })
    }

    fn section(record: &Record) -> Option<u8> {
        Self::of(record).map(|table| table as u8)
    }

    fn name(self) -> &'static str {
        match self {
            Self::KernelDispatch => "kernel_dispatch",
            Self::HipApi => "hip_api",
            Self::HsaApi => "hsa_api",
            Self::RcclApi => "rccl_api",
            Self::KfdApi => "kfd_api",
            Self::MarkerApi => "marker_api",
            Self::MemoryCopy => "memory_copy",
            Self::MemoryAllocation => "memory_allocation",
        }
    }
}

/// One of rocprofv3's kinds of record: its number, and its name.
type Kind = (usize, &'static str);

const COPY: Kind = (10, "MEMORY_COPY");
const DISPATCH: Kind = (11, "KERNEL_DISPATCH");
const ALLOCATION: Kind = (16, "MEMORY_ALLOCATION");
const MARKER: Kind = (32, "MARKER_CORE_RANGE_API");

fn call_kind(call: &Call) -> Kind {
    let name = &call.function.name;
    match call.function.domain {
        Domain::Hip if name.starts_with("__hip") => (22, "HIP_COMPILER_API_EXT"),
        Domain::Hip | Domain::Cuda => (21, "HIP_RUNTIME_API_EXT"),
        Domain::Rccl => (14, "RCCL_API"),
        // rocprofv3 does not trace ioctls, so this kind is ours.
        Domain::Kfd => (33, "KFD_IOCTL_API"),
        _ if name.starts_with("hsa_amd_") => (2, "HSA_AMD_EXT_API"),
        _ if name.starts_with("hsa_ext_program_") => (4, "HSA_FINALIZE_EXT_API"),
        _ if name.starts_with("hsa_ext_") => (3, "HSA_IMAGE_EXT_API"),
        _ => (1, "HSA_CORE_API"),
    }
}

fn marker_function(marker: &Marker) -> &'static str {
    match marker.marker_type {
        MarkerType::Mark => "roctxMarkA",
        MarkerType::ProcessRange => "roctxProcessRangeA",
        _ => "roctxThreadRangeA",
    }
}

fn memory_operation(memory: &Memory) -> &'static str {
    if memory.op == MemoryOp::Free {
        "MEMORY_ALLOCATION_FREE"
    } else {
        "MEMORY_ALLOCATION_ALLOCATE"
    }
}

/// The nodes that a copy goes from and to. An end that is known to be the host has the first CPU.
fn copy_nodes(copy: &hsatrace_trace::MemoryCopy, trace: &Trace) -> [Option<u32>; 2] {
    use hsatrace_trace::Direction::{DeviceToHost, HostToDevice, HostToHost};
    let node = |gpu_id, on_host: bool| if on_host { trace.cpu_node() } else { trace.node(gpu_id) };
    [
        node(copy.src_gpu_id, matches!(copy.direction, Some(HostToHost | HostToDevice))),
        node(copy.dst_gpu_id, matches!(copy.direction, Some(HostToHost | DeviceToHost))),
    ]
}

fn memory_node(memory: &Memory, trace: &Trace) -> Option<u32> {
    let on_host = || trace.cpu_node().filter(|_| memory.space == Some(Space::Host));
    on_host().or(trace.node(memory.gpu_id))
}

/// The ids that rocprofv3 counts from 1 in each process.
struct Numbers {
    last_dispatch: u64,
    last_correlation: u64,
    /// The kernels that were used, the one of id 1 first.
    kernels: Vec<Arc<Kernel>>,
    kernel_ids: FxHashMap<Option<u32>, usize>,
}

impl Numbers {
    fn new(subject: &Subject) -> Self {
        let (kernels, kernel_ids) = Default::default();
        Self { last_dispatch: 0, last_correlation: subject.last_correlation, kernels, kernel_ids }
    }

    fn dispatch(&mut self) -> u64 {
        self.last_dispatch += 1;
        self.last_dispatch
    }

    /// A correlation id for a marker, which has none in our trace.
    fn marker(&mut self) -> u64 {
        self.last_correlation = self.last_correlation.wrapping_add(1);
        self.last_correlation
    }

    fn kernel(&mut self, kernel: Option<&Arc<Kernel>>) -> usize {
        *self.kernel_ids.entry(kernel.map(|kernel| kernel.kernel_id)).or_insert_with(|| {
            let name = || UNNAMED.to_owned();
            let unknown =
                || Arc::new(Kernel { symbol: name(), kernel: name(), ..Kernel::default() });
            self.kernels.push(kernel.cloned().unwrap_or_else(unknown));
            self.kernels.len()
        })
    }
}

/// The three spellings of a kernel's name that stand beside its symbol.
fn kernel_names(kernel: &Kernel) -> serde_json::Value {
    serde_json::json!({
        "formatted_kernel_name": kernel.kernel,
        "demangled_kernel_name": kernel.kernel,
        "truncated_kernel_name": truncate(&kernel.kernel),
    })
}
