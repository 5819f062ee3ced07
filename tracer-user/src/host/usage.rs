//! What the driver has charged to a process.

use std::path::Path;

use super::root::Root;

const PROCESSES: &str = "/sys/class/kfd/kfd/proc";

/// ROCr takes a little memory on every GPU that it can see, so less than this is not a use.
pub const USED_VRAM_BYTES: u64 = 16 << 20;
/// Nor are ROCr's own queues, which load code and copy. They have the smallest ring that it allows.
pub const RUNTIME_RING_PACKETS: u32 = 64;

/// Whether the driver lists its processes under our own root.
pub fn is_listed_here() -> bool {
    Path::new(PROCESSES).exists()
}

/// The processes that the driver knows, which any user may ask, if they are numbered as ours are.
pub fn pids() -> Option<Vec<u32>> {
    (is_listed_here() && super::has_host_pids()).then(|| super::processes::numbered(PROCESSES))
}

/// The VRAM that a process holds, by `gpu_id`, in order. The driver lists every GPU that the
/// process may use, so some are 0. It knows processes by their pid on the host.
pub fn vram_bytes(root: &Path, pid: u32) -> Vec<(u32, u64)> {
    let Ok(files) = Root::open(root) else { return Vec::new() };
    let dir = format!("{}/{pid}", &PROCESSES[1..]);
    let read = |name: &String| {
        Some((name.strip_prefix("vram_")?.parse().ok()?, files.value(&format!("{dir}/{name}"))?))
    };
    let mut held: Vec<_> = files.list(&dir).unwrap_or_default().iter().filter_map(read).collect();
    held.sort_unstable();
    held
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::scratch::tree;

    #[test]
    fn only_readable_vram_files_count() {
        let root = tree(&[
            ("sys/class/kfd/kfd/proc/7/vram_24248", "4096\n"),
            ("sys/class/kfd/kfd/proc/7/vram_9", "0\n"),
            ("sys/class/kfd/kfd/proc/7/vram_10", ""),
            ("sys/class/kfd/kfd/proc/7/sdma_9", "5\n"),
        ]);
        assert_eq!(vram_bytes(root.path(), 7), [(9, 0), (24248, 4096)]);
        assert_eq!(vram_bytes(root.path(), 8), []);
    }
}
