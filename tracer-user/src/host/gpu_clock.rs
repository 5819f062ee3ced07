//! Reads a GPU's counter through its render node. KFD would read the host's clock with it, but only
//! for one of its own processes.

use std::{fs::File, io, path::Path};

use hsatrace_trace::Agent;

use super::{clock::now_ns, device, timeline::Timeline};

const DRM_IOCTL_AMDGPU_INFO: u32 = 0x4020_6445;
const QUERY_TIMESTAMP: u64 = 0x05;
const QUERY_DEVICE: u64 = 0x16;

/// Each read of the counter keeps the GPU awake for some seconds.
pub struct GpuClock {
    node: File,
    pub timeline: Timeline,
}

impl GpuClock {
    pub fn open(root: &Path, gpu: &Agent) -> io::Result<Self> {
        let node = device::open_render(root, gpu.render_minor.ok_or(io::ErrorKind::NotFound)?)?;
        let khz = query::<4>(&node, QUERY_DEVICE)?[3] >> 32;
        if khz == 0 {
            return Err(io::Error::other("the driver gives no rate for it"));
        }
        Ok(Self { node, timeline: Timeline::new(1e6 / khz as f64) })
    }

    /// Reads the counter again. Call this several times a second.
    pub fn refresh(&mut self) {
        self.timeline.refresh(|| {
            let (before, answer, after) = (now_ns(), query(&self.node, QUERY_TIMESTAMP), now_ns());
            let [ticks] = answer.ok()?;
            (ticks != 0).then_some((before, ticks, after))
        });
    }
}

/// The first `N` words of the answer to a query.
fn query<const N: usize>(node: &File, query: u64) -> io::Result<[u64; N]> {
    let mut answer = [0; N];
    let address = answer.as_mut_ptr().expose_provenance() as u64;
    let mut args = [address, query << 32 | size_of_val(&answer) as u64, 0, 0];
    // SAFETY: the driver writes at most the given size at the address.
    unsafe { device::ioctl::<DRM_IOCTL_AMDGPU_INFO, _>(node, &mut args) }.map(|()| answer)
}
