//! The processes of this machine, and which of them use a GPU.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use super::proc_files::stat_field;

/// Linux's own default limit on a process's descriptors, and far above that on its mappings.
const MAX_ENTRIES: usize = 1 << 20;

/// The CPU time that a process has used.
pub fn cpu_ns(pid: u32) -> Option<u64> {
    Some(
        (stat_field(pid, 14)? + stat_field(pid, 15)?) * 1_000_000_000
            / rustix::param::clock_ticks_per_second(),
    )
}

/// When a process was forked, which tells it from others that have had its pid.
pub fn start_ns(pid: u32) -> Option<u64> {
    Some(stat_field(pid, 22)? * (1_000_000_000 / rustix::param::clock_ticks_per_second()))
}

/// Whether every thread of a process has begun to exit. It may still have its memory and files.
pub fn is_ending(pid: u32) -> bool {
    let runs = |tid| stat_field(tid, 9).is_some_and(|flags| flags & libc::PF_EXITING as u64 == 0);
    !runs(pid) && !numbered(&format!("/proc/{pid}/task")).into_iter().any(runs)
}

/// Every process, in order.
pub fn all() -> Vec<u32> {
    numbered("/proc")
}

/// The processes that any thread of `pid` has forked, in order.
pub fn children(pid: u32) -> Vec<u32> {
    // These lists are an option of the kernel's build.
    if !Path::new("/proc/thread-self/children").exists() {
        return children_by_search(pid);
    }
    let mut children = Vec::new();
    for tid in numbered(&format!("/proc/{pid}/task")) {
        let list = fs::read_to_string(format!("/proc/{pid}/task/{tid}/children"));
        children.extend(list.unwrap_or_default().split_whitespace().flat_map(str::parse::<u32>));
    }
    children.sort_unstable();
    children.dedup();
    children
}

/// Whether a process holds or maps `/dev/kfd`. The error is `PermissionDenied` if we may not look,
/// and `NotFound` if it has gone.
pub fn uses_gpu(pid: u32) -> io::Result<bool> {
    match holds_kfd(pid) {
        // Reading the maps is slow and takes the process's lock, so ask the driver first.
        Ok(false)
            if Path::new(&format!("/proc/{pid}/root/sys/class/kfd/kfd/proc/{pid}")).exists() =>
        {
            maps_kfd(BufReader::new(File::open(format!("/proc/{pid}/maps"))?))
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied && is_kernel_thread(pid) => {
            Ok(false)
        }
        held => held,
    }
}

/// Whether a process uses a GPU that it opened itself. A forked worker only inherits the
/// descriptor, which is told apart where the driver's own list can be read.
pub fn has_opened_gpu(pid: u32) -> bool {
    super::usage::pids().is_none_or(|listed| listed.contains(&pid))
        && uses_gpu(pid).unwrap_or(false)
}

/// Whether it is hsatrace, this one or another, which opens `/dev/kfd` and never maps it.
pub fn is_tracer(pid: u32) -> bool {
    let program = |pid| fs::read_link(format!("/proc/{pid}/exe")).ok();
    let maps = || maps_kfd(BufReader::new(File::open(format!("/proc/{pid}/maps"))?));
    pid == std::process::id()
        || program(pid) == program(std::process::id()) && maps().is_ok_and(|is_mapped| !is_mapped)
}

pub(super) fn numbered(dir: &str) -> Vec<u32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut numbers: Vec<_> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

fn children_by_search(pid: u32) -> Vec<u32> {
    all().into_iter().filter(|&other| stat_field(other, 4) == Some(pid.into())).collect()
}

fn is_kernel_thread(pid: u32) -> bool {
    stat_field(pid, 9).is_some_and(|flags| flags & libc::PF_KTHREAD as u64 != 0)
}

/// Goes by name, since a `stat` of any file that the process holds could hang on its filesystem.
fn holds_kfd(pid: u32) -> io::Result<bool> {
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))?.take(MAX_ENTRIES) {
        match fs::read_link(entry?.path()) {
            Ok(path) if ends_in_kfd(path.as_os_str().as_bytes()) => return Ok(true),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(false)
}

fn maps_kfd(maps: impl BufRead) -> io::Result<bool> {
    for line in maps.split(b'\n').take(MAX_ENTRIES) {
        if ends_in_kfd(&line?) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn ends_in_kfd(path: &[u8]) -> bool {
    path.strip_suffix(b" (deleted)").unwrap_or(path).ends_with(b"/dev/kfd")
}

#[cfg(test)]
mod tests {
    use std::{process::Command, thread};

    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

    use super::*;
    use crate::host::scratch::{Waiting, tree};

    #[test]
    fn the_children_of_every_thread_are_found() {
        let me = std::process::id();
        let first = Waiting::with(&[]);
        let check = || {
            let second = Waiting::with(&[]);
            for found in [children(me), children_by_search(me), all()] {
                assert!(found.contains(&first.pid()) && found.contains(&second.pid()));
            }
        };
        thread::scope(|scope| scope.spawn(check).join()).unwrap();
        assert!(children(first.pid()).is_empty() && children_by_search(first.pid()).is_empty());
    }

    #[test]
    fn a_process_is_ending_before_it_is_reaped_and_after() {
        assert!(!is_ending(Waiting::with(&[]).pid()));
        let mut child = Command::new("true").spawn().unwrap();
        let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&child)), exited).unwrap();
        assert!(is_ending(child.id()) && start_ns(child.id()).is_some());
        child.wait().unwrap();
        assert!(is_ending(child.id()));
    }

    #[test]
    fn a_process_uses_a_gpu_while_it_holds_or_maps_kfd() {
        let root = tree(&[("dev/kfd", "")]);
        let kfd = File::open(root.path().join("dev/kfd")).unwrap();
        assert!(uses_gpu(std::process::id()).unwrap());
        drop(kfd);
        assert!(!uses_gpu(Waiting::with(&[]).pid()).unwrap());
        assert_eq!(uses_gpu(u32::MAX).unwrap_err().kind(), ErrorKind::NotFound);

        assert!(maps_kfd(&b"0-1 r--p 0 0:0 0 /a\n1-2 rw-s 0 0:5 9  /dev/kfd\n"[..]).unwrap());
        assert!(!maps_kfd(&b"1-2 rw-s 0 0:5 9  /dev/kfd.txt\n"[..]).unwrap());
    }
}
