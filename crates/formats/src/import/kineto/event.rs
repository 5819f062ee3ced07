//! One of Kineto's events.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    import::{
        assembly::{Times, known},
        json::Loose,
    },
    spill::{pack_fields, pack_variants},
};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Category {
    #[serde(alias = "cuda_driver", alias = "Runtime")]
    CudaRuntime,
    UserAnnotation,
    #[serde(alias = "Kernel", alias = "gpu_memset", alias = "Memset")]
    Kernel,
    #[serde(alias = "Memcpy")]
    GpuMemcpy,
    #[serde(alias = "Operator")]
    CpuOp,
    PythonFunction,
    // Only an export of ours has these three.
    HsaApi,
    RcclApi,
    KfdApi,
    #[default]
    #[serde(other)]
    Other,
}

/// An event as it is written. Which type a field has depends on the category.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Written {
    ph: String,
    cat: Category,
    name: String,
    pid: Loose,
    tid: Loose,
    ts: Loose,
    dur: Loose,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    correlation: Loose,
    device: Loose,
    stream: Loose,
    grid: Loose,
    block: Loose,
    bytes: Loose,
    #[serde(rename = "shared memory")]
    shared_memory: Loose,
    /// In an export of ours: the process of GPU work, and what its times are.
    host_pid: Loose,
    timing: Loose,
    #[serde(rename = "Collective name")]
    collective: Loose,
    #[serde(rename = "In msg nelems")]
    count: Loose,
    #[serde(rename = "Out msg nelems")]
    out_count: Loose,
    dtype: Loose,
    #[serde(rename = "Group size")]
    group_size: Loose,
    #[serde(rename = "Process Group Name")]
    group: Loose,
    #[serde(rename = "Seq")]
    sequence: Loose,
    /// Only rocprof v1 writes this.
    #[serde(rename = "BeginNs")]
    begin_ns: Loose,
}

#[derive(Default, Deserialize)]
#[serde(from = "Written")]
pub(crate) struct Event {
    pub(super) category: Category,
    pub name: String,
    /// The process, which Kineto does not give for GPU work.
    pub pid: Option<u32>,
    pub tid: u32,
    pub times: Option<Times>,
    pub measured: bool,
    pub correlation: Option<u64>,
    pub device: Option<u32>,
    pub stream: Option<u64>,
    pub grid: Option<[u32; 3]>,
    /// The grid as it is written.
    pub plain_grid: Option<[u32; 3]>,
    pub workgroup: Option<[u32; 3]>,
    pub bytes: Option<u64>,
    pub lds_bytes: Option<u32>,
    pub(super) collective: Option<Collective>,
    pub is_rocprof_v1: bool,
}

/// What a kernel of RCCL or NCCL was launched for.
#[derive(Default)]
pub(super) struct Collective {
    pub name: String,
    pub count: Option<u64>,
    pub out_count: Option<u64>,
    pub dtype: Option<String>,
    pub group_size: Option<u64>,
    pub group: Option<String>,
    pub sequence: Option<u64>,
}

pack_variants!(Category);
pack_fields!(Collective: name count out_count dtype group_size group sequence);
pack_fields!(Event: category name pid tid times measured correlation device stream grid plain_grid
    workgroup bytes lds_bytes collective);

impl Category {
    pub fn is_frame(self) -> bool {
        matches!(self, Self::CpuOp | Self::PythonFunction)
    }

    pub fn is_gpu_work(self) -> bool {
        matches!(self, Self::Kernel | Self::GpuMemcpy)
    }
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok()
}

/// Microseconds as nanoseconds. The fraction is scaled apart, since the product would be rounded.
fn nanoseconds(value: &Value) -> Option<u64> {
    let micros = value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|&us| us >= 0.0)?;
    (micros as u64).checked_mul(1000)?.checked_add((micros.fract() * 1000.0).round() as u64)
}

impl From<Written> for Event {
    fn from(event: Written) -> Self {
        let args = event.args.unwrap_or_default();
        let on_gpu = event.cat.is_gpu_work();
        let start = nanoseconds(&event.ts);
        let length = nanoseconds(&event.dur).filter(|_| event.ph == "X");
        let block = <[u32; 3]>::deserialize(&*args.block).ok();
        // In workgroups, of which the last may be a fraction.
        let grid =
            <[f64; 3]>::deserialize(&*args.grid).ok().zip(block).and_then(|(grid, block)| {
                let [x, y, z] =
                    [0, 1, 2].map(|axis| (grid[axis] * f64::from(block[axis])).round() as i64);
                Some([x.try_into().ok()?, y.try_into().ok()?, z.try_into().ok()?])
            });
        let text = |value: &Value| {
            value.as_str().map(String::from).or(value.as_u64().map(|it| it.to_string()))
        };
        let collective = text(&args.collective).filter(|_| on_gpu).map(|name| Collective {
            name,
            count: number(&args.count),
            out_count: number(&args.out_count),
            dtype: text(&args.dtype),
            group_size: number(&args.group_size),
            group: text(&args.group).and_then(known),
            sequence: number(&args.sequence),
        });
        Self {
            category: if ["X", "B"].contains(&&*event.ph) { event.cat } else { Category::Other },
            name: event.name,
            pid: number(if on_gpu { &args.host_pid } else { &event.pid }),
            tid: event.tid.as_i64().map_or(number(&event.tid).unwrap_or(0), |tid| tid as u32),
            times: start.map(|start| [start, start.saturating_add(length.unwrap_or(0))]),
            measured: length.is_some() && args.timing.as_str().is_none_or(|t| t == "measured"),
            correlation: number(&args.correlation).and_then(known),
            device: number(&args.device),
            stream: number(&args.stream).or(number(&event.tid)),
            grid,
            plain_grid: Deserialize::deserialize(&*args.grid).ok(),
            workgroup: block,
            bytes: number(&args.bytes),
            lds_bytes: number(&args.shared_memory),
            collective,
            is_rocprof_v1: !args.begin_ns.is_null(),
        }
    }
}
