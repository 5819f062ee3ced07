//! From a GPU's ticks to the host's clock.
//!
//! The counter is read through the render node, which leaves no mark. Where that is too slow to
//! give a time within a few microseconds, KFD reads both clocks for us, as it does for ROCr.
//! `/dev/kfd` is then open during each refresh, and the driver lists us among its processes.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use hsatrace_trace::Agent;

use super::{clock::now_ns, device, timeline::Timeline};

const AMDKFD_IOC_GET_CLOCK_COUNTERS: u32 = 0xC028_4B05;
const DRM_IOCTL_AMDGPU_INFO: u32 = 0x4020_6445;
const QUERY_TIMESTAMP: u64 = 0x05;
const QUERY_DEVICE: u64 = 0x16;

/// The clocks of some GPUs.
pub struct GpuClocks {
    root: PathBuf,
    gpus: Vec<Gpu>,
}

struct Gpu {
    gpu_id: u32,
    node: File,
    node_is_slow: bool,
    timeline: Timeline,
}

impl GpuClocks {
    /// Opens each GPU's render node, and takes first readings. One that fails gives no times.
    pub fn open(root: &Path, agents: &[Agent]) -> Self {
        let open = |agent: &Agent| {
            let gpu_id = agent.gpu_id?;
            let gpu = Gpu::open(root, gpu_id, agent.render_minor?);
            gpu.inspect_err(|error| log::debug!("no clock for GPU {gpu_id}: {error}")).ok()
        };
        let mut clocks = Self { root: root.into(), gpus: agents.iter().filter_map(open).collect() };
        clocks.refresh();
        clocks
    }

    /// Reads the clocks again. Call it several times a second.
    pub fn refresh(&mut self) {
        let needs_kfd = self.gpus.iter().any(|gpu| gpu.node_is_slow);
        let kfd = needs_kfd.then(|| device::open_kfd(&self.root).ok()).flatten();
        for Gpu { gpu_id, node, node_is_slow, timeline } in &mut self.gpus {
            let kfd = kfd.as_ref().filter(|_| *node_is_slow);
            timeline
                .refresh(|| kfd.and_then(|kfd| read_kfd(kfd, *gpu_id)).or_else(|| read_node(node)));
        }
    }

    /// Whether a GPU's clock can be read.
    pub fn has(&self, gpu_id: u32) -> bool {
        self.gpus.iter().any(|gpu| gpu.gpu_id == gpu_id)
    }

    pub fn timelines(&self) -> Timelines {
        Timelines(self.gpus.iter().map(|gpu| (gpu.gpu_id, gpu.timeline.clone())).collect())
    }
}

/// What the readings so far say, by `gpu_id`.
#[derive(Default)]
pub struct Timelines(Vec<(u32, Timeline)>);

impl Timelines {
    /// When a GPU's counter stood at `ticks`. `None` if its clock is unknown, or no time fits.
    pub fn to_host_ns(&self, gpu_id: u32, ticks: u64) -> Option<u64> {
        self.0.iter().find(|gpu| gpu.0 == gpu_id)?.1.to_host_ns(ticks)
    }
}

impl Gpu {
    fn open(root: &Path, gpu_id: u32, render_minor: u32) -> io::Result<Self> {
        let node = device::open_render(root, render_minor)?;
        let khz = query::<4>(&node, QUERY_DEVICE)?[3] >> 32;
        if khz == 0 {
            return Err(io::Error::other("the driver gives no rate for it"));
        }
        let tick_ns = 1e6 / khz as f64;
        let mut trial = Timeline::new(tick_ns);
        trial.refresh(|| read_node(&node));
        Ok(Self {
            gpu_id,
            node,
            node_is_slow: !trial.is_narrow(),
            timeline: Timeline::new(tick_ns),
        })
    }
}

fn read_node(node: &File) -> Option<(u64, u64, u64)> {
    let (before, answer, after) = (now_ns(), query(node, QUERY_TIMESTAMP), now_ns());
    let [ticks] = answer.ok()?;
    (ticks != 0).then_some((before, ticks, after))
}

fn read_kfd(kfd: &File, gpu_id: u32) -> Option<(u64, u64, u64)> {
    let mut args = [0, 0, 0, 0, u64::from(gpu_id)];
    let before = now_ns();
    // SAFETY: the struct holds no address.
    unsafe { device::ioctl::<AMDKFD_IOC_GET_CLOCK_COUNTERS, _>(kfd, &mut args) }.ok()?;
    let [ticks, _, ns, ..] = args;
    // The driver's time is not ours if we are in a time namespace.
    (ticks != 0 && (before..=now_ns()).contains(&ns)).then_some((ns, ticks, ns))
}

/// The first `N` words of the answer to a query.
fn query<const N: usize>(node: &File, query: u64) -> io::Result<[u64; N]> {
    let mut answer = [0; N];
    let address = answer.as_mut_ptr().expose_provenance() as u64;
    let mut args = [address, query << 32 | size_of_val(&answer) as u64, 0, 0];
    // SAFETY: the driver writes at most the given size at the address.
    unsafe { device::ioctl::<DRM_IOCTL_AMDGPU_INFO, _>(node, &mut args) }.map(|()| answer)
}
