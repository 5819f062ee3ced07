//! Records about the machine and its GPUs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Owner;

/// A node of the KFD topology.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Agent {
    /// Its number in sysfs.
    pub node: u32,
    /// Whether it is a CPU or a GPU.
    #[serde(rename = "type")]
    pub agent_type: AgentType,
    /// KFD's id, by which other records name a GPU.
    pub gpu_id: Option<u32>,
    /// Its number in amd-smi. It is unknown where a device cgroup hides some of the GPUs.
    pub gpu_index: Option<u32>,
    /// The instruction set, such as `gfx942`.
    pub name: Option<String>,
    /// The name that it is sold under.
    pub product: Option<String>,
    /// ROCr's `GPU-…` id. The partitions of a card share it.
    pub uuid: Option<String>,
    /// The PCI address, such as `0000:0a:00.0`.
    pub pci: Option<String>,
    /// Compute units, or a CPU node's cores.
    pub compute_units: Option<u32>,
    /// The size of its own memory.
    pub vram_bytes: Option<u64>,
    /// The N of `/dev/dri/renderDN`.
    pub render_minor: Option<u32>,
    /// The kinds of GPU time that it offers from outside a process.
    #[serde(default)]
    pub timing: Vec<String>,
    /// All that sysfs gives.
    pub properties: BTreeMap<String, u64>,
}

/// What an [`Agent`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AgentType {
    /// A NUMA node of the host.
    Cpu,
    /// A GPU, or a partition of one.
    #[default]
    Gpu,
}

/// Something that the driver reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuEvent {
    /// The traced process that it concerns, if any.
    #[serde(flatten)]
    pub owner: Option<Owner>,
    /// The GPU.
    pub gpu_id: u32,
    /// When it happened, or was read if the driver gives no time.
    pub time_ns: u64,
    /// `fault`, `page-fault`, `migration`, `eviction`, `restore`, `unmap`, `throttle` or `reset`.
    pub event: String,
    /// The driver's fields, by name.
    pub details: serde_json::Map<String, serde_json::Value>,
}

/// A GPU's own gauges, which cover every process on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuSample {
    /// The GPU.
    pub gpu_id: u32,
    /// When they were read.
    pub time_ns: u64,
    /// The driver's figure for activity.
    pub busy_percent: Option<f64>,
    /// Memory in use.
    pub vram_used_bytes: Option<u64>,
    /// Power drawn.
    pub power_watts: Option<f64>,
    /// Temperature.
    pub temperature_celsius: Option<f64>,
}

/// Who holds a GPU's memory, by the driver's accounts. It covers every process on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VramSample {
    /// The GPU.
    pub gpu_id: u32,
    /// When it was read.
    pub time_ns: u64,
    /// What all processes hold together.
    pub bytes: u64,
    /// Those that hold most, largest first.
    pub holders: Vec<Holder>,
}

/// A process in a [`VramSample`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    /// On the host.
    pub pid: u32,
    /// The kernel's name for it.
    pub name: Option<String>,
    /// What it holds.
    pub bytes: u64,
}
