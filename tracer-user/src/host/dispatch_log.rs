//! The dispatch log of AMD's own driver, in which the firmware stamps each kernel's start and end.

use std::{
    fs::File,
    io,
    path::Path,
    sync::atomic::{Ordering, fence},
};

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::{Pod, Zeroable};
use hsatrace_trace::Agent;
use rustix::mm::ProtFlags;

use super::{device, shared_memory::SharedMemory};

const AMDKFD_IOC_PROFILER: u32 = 0xC028_4B28;
const OP_VERSION: u32 = 2;
const OP_LOG: u32 = 4;
const FLAG_RAW_MMAP: u32 = 1;
const OLDEST_PROFILER_VERSION: u32 = 6;

const STREAM_IOC: u32 = 0xC048_4B88;
const STREAM_ABI: u32 = 4;
/// The driver wants 80 times a power of two. This is 10 MiB.
const BUFFER_BYTES: u32 = 80 << 17;
const RECORD_BYTES: usize = 20;
const MAX_REGIONS: u32 = 64;

/// The start or end of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// Its queue's doorbell, in 4-byte words. The low 10 bits give the place in the doorbell page.
    pub doorbell: u32,
    /// The low 32 bits of its packet's index.
    pub index_low: u32,
    /// When, on the GPU's clock.
    pub ticks: u64,
    /// An end may come before its start.
    pub is_end: bool,
}

/// The log of one process on one GPU. The driver keeps it until this is dropped.
///
/// Opening it makes us one of KFD's processes. Whether a log outlasts its opener is not known.
pub struct DispatchLog {
    _stream: File,
    info: Info,
    memory: SharedMemory,
    /// How far each region has been read.
    cursors: Vec<u32>,
}

/// The stream's answer to its one query.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    op: [u32; 2],
    abi: u32,
    record_bytes: u32,
    regions: u32,
    region_records: u32,
    buffer_bytes: u64,
    mmap_bytes: u64,
    records_offset: u64,
    wptr_offset: u64,
    unused: [u32; 4],
}

impl DispatchLog {
    /// Has the driver log the kernels that `pid` runs on a GPU from now on.
    pub fn open(root: &Path, agent: &Agent, pid: u32) -> Result<Self> {
        let gpu_id = agent.gpu_id.context("only a GPU has a dispatch log")?;
        ensure!(
            agent.timing.iter().any(|timing| timing == "dispatch-log"),
            "GPU {gpu_id} has no dispatch log: that needs gfx950 or gfx12, and AMD's own driver"
        );
        let open = || {
            let stream = open_stream(&device::open_kfd(root)?, gpu_id, pid)?;
            let mut info = Info::zeroed();
            // SAFETY: the struct holds no address.
            match unsafe { device::ioctl::<STREAM_IOC, _>(&stream, &mut info) } {
                Ok(()) => Self::map(stream, info),
                // Other versions have structs of other sizes, and so other ioctl numbers.
                Err(error) => Err(anyhow!("its stream is not of version {STREAM_ABI}: {error}")),
            }
        };
        open().with_context(|| format!("cannot use the dispatch log of GPU {gpu_id}"))
    }

    /// Visits the stamps since the last call. Call this often: the firmware overwrites unread
    /// ones, and leaves no sign of that.
    pub fn drain(&mut self, mut each: impl FnMut(Stamp)) {
        let records = self.info.region_records;
        for region in 0..self.cursors.len() {
            let end = self.write_position(region);
            while self.cursors[region] != end {
                let slot = region * records as usize + self.cursors[region] as usize;
                let at = self.info.records_offset as usize + slot * RECORD_BYTES;
                let [low, high, kind, index_low, doorbell] = self.memory.read::<[u32; 5]>(at);
                // The rest is padding.
                if matches!(kind, 1 | 2) && doorbell != 0 {
                    let ticks = u64::from(high) << 32 | u64::from(low);
                    each(Stamp { doorbell, index_low, ticks, is_end: kind == 2 });
                }
                self.cursors[region] = (self.cursors[region] + 1) % records;
            }
        }
    }

    fn map(stream: File, info: Info) -> Result<Self> {
        ensure!(
            info.abi == STREAM_ABI,
            "its stream is of version {}, and this hsatrace reads only version {STREAM_ABI}",
            info.abi
        );
        ensure!(info.is_sound(), "its layout is not that of version {STREAM_ABI}");
        let memory = SharedMemory::map(&stream, info.mmap_bytes as usize, ProtFlags::READ)?;
        let mut log = Self { _stream: stream, info, memory, cursors: Vec::new() };
        log.cursors = (0..info.regions as usize).map(|region| log.write_position(region)).collect();
        Ok(log)
    }

    /// The next record that the firmware will write. Some firmware wraps the count, and some not.
    fn write_position(&self, region: usize) -> u32 {
        let position: u32 = self.memory.read(self.info.wptr_offset as usize + 8 * region);
        fence(Ordering::Acquire);
        position % self.info.region_records
    }
}

impl Info {
    fn is_sound(&self) -> bool {
        let fits = |offset: u64, bytes: u64| {
            offset.is_multiple_of(4) && offset.saturating_add(bytes) <= self.mmap_bytes
        };
        let records = u64::from(self.regions) * u64::from(self.region_records);
        self.record_bytes as usize == RECORD_BYTES
            && (1..=MAX_REGIONS).contains(&self.regions)
            && self.region_records.is_power_of_two()
            && self.mmap_bytes <= 2 * u64::from(BUFFER_BYTES)
            && fits(self.records_offset, records * RECORD_BYTES as u64)
            && fits(self.wptr_offset, u64::from(self.regions) * 8)
    }
}

fn open_stream(kfd: &File, gpu_id: u32, pid: u32) -> Result<File> {
    let profiler = |mut args: [u32; 10]| {
        // SAFETY: the struct holds no address.
        unsafe { device::ioctl::<AMDKFD_IOC_PROFILER, _>(kfd, &mut args) }.map(|()| args)
    };
    let answer = profiler([OP_VERSION, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    let version = answer.context("the driver has no profiler interface")?[2];
    ensure!(
        version >= OLDEST_PROFILER_VERSION,
        "the driver's profiler interface is of version {version}, and the log needs \
         {OLDEST_PROFILER_VERSION} or later: update the driver"
    );
    let request = [OP_LOG, 0, 0, gpu_id, pid, FLAG_RAW_MMAP, BUFFER_BYTES, u32::MAX, 0, 0];
    device::new_descriptor(|| Ok(profiler(request)?[7])).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => anyhow!("another profiler has it open for process {pid}"),
        io::ErrorKind::PermissionDenied => anyhow!("process {pid} is another user's: use sudo"),
        _ => anyhow!("the driver refused it for process {pid}: {error}"),
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use hsatrace_trace::testing::cases;

    use super::*;

    const INFO: Info = Info {
        op: [0; 2],
        abi: 4,
        record_bytes: 20,
        regions: 2,
        region_records: 8,
        buffer_bytes: 320,
        mmap_bytes: 4096,
        records_offset: 0,
        wptr_offset: 320,
        unused: [0; 4],
    };

    fn buffer() -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4096).unwrap();
        file
    }

    #[test]
    fn other_versions_and_layouts_are_refused() {
        let error = |info| DispatchLog::map(buffer(), info).err().unwrap().to_string();
        assert!(error(Info { abi: 3, ..INFO }).contains("version 3"));
        for info in [
            Info { record_bytes: 24, ..INFO },
            Info { region_records: 0, ..INFO },
            Info { region_records: 128, ..INFO },
            Info { wptr_offset: u64::MAX - 3, ..INFO },
        ] {
            assert!(error(info).contains("layout"));
        }
    }

    #[test]
    fn property_each_stamp_comes_once_across_laps() {
        for seed in cases(50) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let file = buffer();
            let write = |at: u64, words: &[u32]| {
                file.write_all_at(bytemuck::cast_slice(words), at).unwrap();
            };
            let wrap = if rng.bool() { 7 } else { u32::MAX };
            let mut positions = [u32::MAX - 20, 3].map(|position| position & wrap);
            write(320, &[positions[0], 0, positions[1], 0]);
            let mut log = DispatchLog::map(file.try_clone().unwrap(), INFO).unwrap();
            for _ in 0..20 {
                let mut expected = Vec::new();
                for (position, region) in positions.iter_mut().zip(0..) {
                    for _ in 0..rng.u8(..8) {
                        let (ticks, kind) = (rng.u64(..), rng.u32(..3));
                        let (index_low, doorbell) = (rng.u32(..), rng.u32(..4));
                        let record =
                            [ticks as u32, (ticks >> 32) as u32, kind, index_low, doorbell];
                        write((region * 8 + u64::from(*position % 8)) * 20, &record);
                        *position = position.wrapping_add(1) & wrap;
                        let stamp = Stamp { doorbell, index_low, ticks, is_end: kind == 2 };
                        expected.extend((kind != 0 && doorbell != 0).then_some(stamp));
                    }
                    write(320 + region * 8, &[*position]);
                }
                let mut drained = Vec::new();
                log.drain(|stamp| drained.push(stamp));
                assert_eq!(drained, expected, "seed {seed}");
            }
        }
    }
}
