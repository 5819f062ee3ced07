//! A process's mappings.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    ops::Range,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
};

use super::Target;
use crate::host::Root;

/// A line of `/proc/PID/maps`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    /// Such as `rw-p`.
    pub permissions: [u8; 4],
    pub offset: u64,
    /// The number of its file system.
    pub device: u64,
    pub inode: u64,
    /// Empty for anonymous memory.
    pub path: String,
}

impl Mapping {
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let hex = |text: &str| u64::from_str_radix(text, 16).ok();
        let device =
            |text: &str| text.split(':').try_fold(0, |high, low| Some(high << 32 | hex(low)?));
        let (start, end) = fields.next()?.split_once('-')?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            permissions: fields.next()?.as_bytes().try_into().ok()?,
            offset: hex(fields.next()?)?,
            device: device(fields.next()?)?,
            inode: fields.next()?.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_start().to_owned(),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn is_code_of_a_file(&self) -> bool {
        self.permissions[2] == b'x' && self.inode != 0
    }

    /// Whether it is one of the driver's buffers, in VRAM or GTT.
    pub fn is_gpu_memory(&self) -> bool {
        ["/dev/dri/", "/dev/kfd", "/dmabuf:"].iter().any(|start| self.path.starts_with(start))
    }

    /// The very file that is mapped, even if it has been deleted. Only root can open it.
    pub fn open(&self, target: &Target) -> io::Result<File> {
        let name = format!("map_files/{:x}-{:x}", self.range.start, self.range.end);
        Root::open("/".as_ref())?.file(target.path(&name))
    }

    /// The same, or without root the file at its path, if that is still the one.
    pub fn open_or_find(&self, target: &Target) -> Option<File> {
        self.open(target).ok().or_else(|| {
            let file = Root::open(&target.path("root")).ok()?.file(&self.path).ok()?;
            (file.metadata().ok()?.ino() == self.inode).then_some(file)
        })
    }

    /// The GPU whose doorbells this maps.
    pub fn doorbell_gpu(&self) -> Option<u32> {
        tracer_common::aql::doorbell_gpu(self.offset)
    }
}

/// In order of address. The kernel limits their number.
pub fn read(target: &Target) -> io::Result<Vec<Mapping>> {
    let lines = BufReader::with_capacity(64 << 10, File::open(target.path("maps"))?).split(b'\n');
    let parse = |line: Vec<u8>| Mapping::parse(&String::from_utf8_lossy(&line));
    lines.filter_map(|line| line.map(parse).transpose()).collect()
}

/// The range and path of the mapping that holds `address`, at a cost that does not grow with the
/// number of mappings. It needs `PROCMAP_QUERY`, from Linux 6.11.
pub fn query(target: &Target, address: u64) -> Option<Mapping> {
    const PROCMAP_QUERY: libc::c_ulong = 0xc068_6611;
    let (file, mut name) = (File::open(target.path("maps")).ok()?, [0u8; 256]);
    // `struct procmap_query`, of which the size, the address and the name's buffer are set.
    let mut query = [0u64; 13];
    (query[0], query[2]) = (size_of_val(&query) as u64, address);
    (query[10], query[11]) = (name.len() as u64, name.as_mut_ptr() as u64);
    // SAFETY: the command names the size of `query`, which gives that of `name`.
    (unsafe { libc::ioctl(file.as_raw_fd(), PROCMAP_QUERY, query.as_mut_ptr()) } == 0)
        .then_some(())?;
    Some(Mapping { range: query[3]..query[4], path: super::c_text(&name), ..Mapping::default() })
}

/// The mapping that holds `address`.
pub fn find(maps: &[Mapping], address: u64) -> Option<&Mapping> {
    let after = maps.partition_point(|mapping| mapping.range.end <= address);
    maps.get(after).filter(|mapping| mapping.range.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doorbell_mapping_names_its_gpu() {
        let line = "7f00-9f00 rw-s e9eb000000000000 00:05 431          /dev/kfd";
        let mapping = Mapping::parse(line).unwrap();
        assert_eq!((mapping.doorbell_gpu(), mapping.bytes()), (Some(42924), 0x2000));
    }

    #[test]
    fn a_path_keeps_its_spaces_and_anonymous_memory_has_none() {
        let file =
            Mapping::parse("1000-2000 r-xp 00001000 fe:00 77   /a b/c.so (deleted)").unwrap();
        assert_eq!((file.path.as_str(), file.is_code_of_a_file()), ("/a b/c.so (deleted)", true));
        assert_eq!(Mapping::parse("1000-2000 rw-p 00000000 00:00 0 ").unwrap().path, "");
    }
}
