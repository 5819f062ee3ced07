//! What `/proc` says of a process's descriptors: sockets, file locks, a GPU's memory, the limit.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    fs,
    net::{IpAddr, SocketAddr},
};

use rustc_hash::FxHashMap;

use super::proc_files::head;

/// About 200,000 sockets.
const MAX_TABLE_BYTES: usize = 32 << 20;
const MAX_DESCRIPTORS: usize = 1 << 20;
/// A process opens each render node a few times.
const MAX_RENDER_NODES: usize = 256;

fn text(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&head(pid, file, MAX_TABLE_BYTES).unwrap_or_default()).into_owned()
}

fn value<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()
}

/// A socket's own address, and its peer's.
type Ends = (Option<String>, Option<String>);

/// The sockets of a process's network namespace, which are read when first needed.
pub struct Sockets {
    pid: u32,
    by_inode: OnceCell<FxHashMap<u64, Ends>>,
}

impl Sockets {
    pub fn of(pid: u32) -> Self {
        Self { pid, by_inode: OnceCell::new() }
    }

    pub fn ends(&self, inode: u64) -> Ends {
        let read = || {
            let table = |name| text(self.pid, &format!("net/{name}"));
            let (internet, unix) = (["tcp", "tcp6", "udp", "udp6"].map(table), table("unix"));
            let internet = internet.iter().flat_map(|it| it.lines()).filter_map(internet_socket);
            internet.chain(unix.lines().filter_map(unix_socket)).collect()
        };
        self.by_inode.get_or_init(read).get(&inode).cloned().unwrap_or_default()
    }
}

fn internet_socket(line: &str) -> Option<(u64, Ends)> {
    let [_, local, peer, _, _, _, _, _, _, inode, ..] = Vec::from_iter(line.split_whitespace())[..]
    else {
        return None;
    };
    Some((inode.parse().ok()?, (address(local), address(peer))))
}

/// Linux prints an address as 32-bit words of this machine, in hex.
fn address(text: &str) -> Option<String> {
    let (host, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(host.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let short = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let host = short.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    let port = u16::from_str_radix(port, 16).ok().filter(|&port| port != 0)?;
    Some(SocketAddr::new(host.to_canonical(), port).to_string())
}

fn unix_socket(line: &str) -> Option<(u64, Ends)> {
    let mut fields = line.split_whitespace().skip(6);
    Some((fields.next()?.parse().ok()?, (Some(fields.next()?.to_owned()), None)))
}

/// The process that holds the lock on a file for which `pid` waits.
pub fn file_lock_holder(pid: u32, descriptor: i32) -> Option<u32> {
    let inode = format!(":{}", value(&text(pid, &format!("fdinfo/{descriptor}")), "ino:")?);
    let locks = fs::read_to_string("/proc/locks").ok()?;
    // A lock's line is followed by those of its waiters, which have an arrow.
    let mut holder = None;
    for line in locks.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            [_, "->", _, _, _, waiter, file, ..]
                if waiter.parse() == Ok(pid) && file.ends_with(&inode) =>
            {
                return holder;
            }
            [_, "->", ..] => {}
            [_, _, _, _, owner, ..] => holder = owner.parse().ok().filter(|&pid| pid > 0),
            _ => {}
        }
    }
    None
}

/// What a process's descriptors add up to.
#[derive(Default)]
pub struct Totals {
    pub open: Option<u64>,
    pub limit: Option<u64>,
    pub gpu_memory: Option<GpuMemory>,
}

/// In bytes, over all GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuMemory {
    pub vram: u64,
    pub gtt: u64,
    /// What was asked for in VRAM, and is not there.
    pub evicted: u64,
}

pub fn totals(pid: u32) -> Totals {
    let Ok(entries) = fs::read_dir(format!("/proc/{pid}/fd")) else { return Totals::default() };
    let (mut open, mut nodes) = (0, Vec::new());
    for entry in entries.flatten().take(MAX_DESCRIPTORS) {
        open += 1;
        if nodes.len() < MAX_RENDER_NODES
            && fs::read_link(entry.path()).is_ok_and(|it| it.starts_with("/dev/dri"))
        {
            nodes.push(text(pid, &format!("fdinfo/{}", entry.file_name().display())));
        }
    }
    let limit = value(&text(pid, "limits"), "Max open files").and_then(|soft| soft.parse().ok());
    Totals { open: Some(open), limit, gpu_memory: gpu_memory(&nodes) }
}

/// `nodes` are the `fdinfo` of render nodes. Duplicates of one descriptor have one client id.
fn gpu_memory(nodes: &[String]) -> Option<GpuMemory> {
    let client = |info| Some(((value(info, "drm-pdev:"), value(info, "drm-client-id:")?), info));
    let clients: BTreeMap<_, _> = nodes.iter().filter_map(|info| client(info.as_str())).collect();
    let total = |label: &str| {
        let size = |info: &&str| {
            info.lines().find_map(|line| line.strip_prefix(label))?.trim().parse().ok()
        };
        clients
            .values()
            .filter_map(size)
            .fold(0, |sum: u64, size: bytesize::ByteSize| sum.saturating_add(size.0))
    };
    let [vram, gtt, evicted] =
        ["drm-memory-vram:", "drm-memory-gtt:", "amd-evicted-vram:"].map(total);
    (!clients.is_empty()).then_some(GpuMemory { vram, gtt, evicted })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_in_both_families_and_an_unset_one_is_none() {
        let read = [
            "0100007F:1F90",
            "00000000000000000000000001000000:0016",
            "0000000000000000FFFF00000500000A:7346",
            "00000000:0000",
            "é:1",
        ];
        let expected =
            [Some("127.0.0.1:8080"), Some("[::1]:22"), Some("10.0.0.5:29510"), None, None];
        assert_eq!(read.map(address), expected.map(|it| it.map(String::from)));
    }

    #[test]
    fn a_client_that_is_open_twice_counts_once() {
        let info = |client: u32| {
            format!(
                "drm-driver:\tamdgpu\ndrm-client-id:\t{client}\ndrm-pdev:\t0000:0a:00.0\n\
                 drm-memory-vram:\t1024 KiB\ndrm-memory-gtt: \t8192 KiB\namd-evicted-vram:\t4096 KiB\n"
            )
        };
        let expected = GpuMemory { vram: 2 << 20, gtt: 16 << 20, evicted: 8 << 20 };
        assert_eq!(gpu_memory(&[7, 7, 9].map(info)), Some(expected));
        assert_eq!(gpu_memory(&["pos:\t0\n".into()]), None);
    }
}
