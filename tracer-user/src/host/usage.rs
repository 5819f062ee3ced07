//! What the driver has charged to a process.

use std::path::Path;

use super::root::Root;

/// The VRAM that a process holds, by `gpu_id`, in order. The driver lists every GPU that the
/// process may use, so some are 0. It knows processes by their pid on the host.
pub fn vram_bytes(root: &Path, pid: u32) -> Vec<(u32, u64)> {
    let Ok(files) = Root::open(root) else { return Vec::new() };
    let dir = format!("sys/class/kfd/kfd/proc/{pid}");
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
