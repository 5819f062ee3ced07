//! The driver's stream of GPU events: faults, evictions, migrations, throttling and resets.

use std::{
    fs::File,
    io::{self, Read, Write},
    mem,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    time::{Duration, Instant},
};

use hsatrace_trace::{Agent, GpuEvent};

use super::{clock::now_ns, device, kfd_child::KfdChild, proc_files::Status, processes, smi_line};

const AMDKFD_IOC_SMI_EVENTS: u32 = 0xC008_4B1F;
/// Without `CAP_SYS_ADMIN` the driver ignores this, and sends only what concerns no process.
const ALL_PROCESSES: u64 = 1 << 63;

/// The ids that share a stream. A fault names a thread, whose name could forge a line of another
/// id; and a storm of page faults must not crowd out a reset.
const GROUPS: [&[u8]; 3] = [&[1], &[2, 3, 4, 9, 10], &[5, 6, 7, 8, 11]];

/// The size of the driver's buffer for a stream, in Linux 6.12 and in later ones.
const FIFO_BYTES: [usize; 2] = [1024, 8192];
const MAX_LINE_BYTES: usize = 96;
/// How long the child that opened the streams is left unreaped.
const CHILD_KEPT: Duration = Duration::from_secs(5);

/// The event streams of some GPUs.
#[derive(Default)]
pub struct Events {
    streams: Vec<Stream>,
    overflowed: Vec<u32>,
    /// The child, and when to reap it. This field comes last, so that it outlasts the streams.
    child: Option<(KfdChild, Option<Instant>)>,
}

/// The process that an event concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    OnHost(u32),
    /// By its pid on the host or in its own namespace, which depends on the kernel.
    Numbered(u32),
}

struct Stream {
    gpu_id: u32,
    ids: &'static [u8],
    file: File,
    /// A line whose end has not come yet.
    partial: Vec<u8>,
}

impl Events {
    /// Subscribes to the events of every GPU among `agents`.
    ///
    /// Partitioning a GPU frees what its streams refer to in the driver. With `bars_partitioning`,
    /// the driver refuses that until this is dropped.
    pub fn open(root: &Path, agents: &[Agent], bars_partitioning: bool) -> io::Result<Self> {
        let gpu_ids = agents.iter().filter_map(|agent| agent.gpu_id);
        let wanted: Vec<_> = gpu_ids.flat_map(|gpu_id| GROUPS.map(|ids| (gpu_id, ids))).collect();
        // A program that traces itself is KFD's already, and a fork would stall its queues.
        if processes::uses_gpu(std::process::id())? {
            let kfd = device::open_kfd(root)?;
            let open = |request: &Request| device::new_descriptor(|| subscribe(&kfd, request));
            return Self::of(&wanted, open);
        }
        let child = KfdChild::start(root, &wanted, bars_partitioning, subscribe)?;
        let events = Self::of(&wanted, |_| child.descriptor())?;
        let reaped_at = (!bars_partitioning).then(|| Instant::now() + CHILD_KEPT);
        Ok(Self { child: Some((child, reaped_at)), ..events })
    }

    fn of(wanted: &[Request], open: impl Fn(&Request) -> io::Result<File>) -> io::Result<Self> {
        let stream = |request @ &(gpu_id, ids): &Request| {
            let mask = ids.iter().fold(ALL_PROCESSES, |mask, id| mask | 1 << (id - 1));
            let file =
                open(request).and_then(|mut it| it.write_all(&mask.to_ne_bytes()).map(|()| it));
            let file = file.map_err(|error| {
                let text = format!("the driver gives no events for GPU {gpu_id}: {error}");
                io::Error::new(error.kind(), text)
            })?;
            Ok(Stream { gpu_id, ids, file, partial: Vec::new() })
        };
        let streams = wanted.iter().map(stream).collect::<io::Result<_>>()?;
        Ok(Self { streams, ..Self::default() })
    }

    /// The events so far, in time order, each with the process that it concerns. Never waits.
    pub fn read(&mut self) -> Vec<(Option<Task>, GpuEvent)> {
        self.child.take_if(|(_, reaped_at)| reaped_at.is_some_and(|time| Instant::now() > time));
        let mut events = Vec::new();
        let mut buffer = [0; FIFO_BYTES[1]];
        for stream in &mut self.streams {
            let length = stream.file.read(&mut buffer).unwrap_or(0);
            let full =
                FIFO_BYTES.iter().any(|&size| (size - MAX_LINE_BYTES..=size).contains(&length));
            if full && !self.overflowed.contains(&stream.gpu_id) {
                self.overflowed.push(stream.gpu_id);
            }
            stream.feed(&buffer[..length], &mut events);
        }
        events.sort_by_key(|(_, event)| event.time_ns);
        events
    }

    pub fn fault_streams(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.streams.iter().filter(|it| it.ids == GROUPS[0]).map(|it| it.file.as_fd())
    }

    /// The GPUs whose buffer looked full since this was last asked, so that events may be missing:
    /// the driver drops them without a count.
    pub fn take_overflowed(&mut self) -> Vec<u32> {
        mem::take(&mut self.overflowed)
    }
}

/// A GPU, and the ids of a stream.
type Request = (u32, &'static [u8]);

/// Returns the number of a new stream's descriptor.
fn subscribe(kfd: &File, &(gpu_id, _): &Request) -> io::Result<u32> {
    let mut args = [gpu_id, u32::MAX];
    // SAFETY: the struct holds no address.
    unsafe { device::ioctl::<AMDKFD_IOC_SMI_EVENTS, _>(kfd, &mut args) }.map(|()| args[1])
}

impl Stream {
    fn feed(&mut self, bytes: &[u8], events: &mut Vec<(Option<Task>, GpuEvent)>) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend_from_slice(piece);
            self.partial.truncate(4 * MAX_LINE_BYTES);
            if piece.ends_with(b"\n") {
                let line = String::from_utf8_lossy(&self.partial);
                let (task, event) = smi_line::parse(&line, self.ids, self.gpu_id, now_ns());
                // A fault names a thread of the host, and the rest a process.
                let task = task.map(|task| match event.details.contains_key("tid") {
                    true => Task::OnHost(process_of(task).unwrap_or(task)),
                    false => Task::Numbered(task),
                });
                events.push((task, event));
                self.partial.clear();
            }
        }
    }
}

fn process_of(tid: u32) -> Option<u32> {
    Status::of(tid).ok()?.numbers("Tgid:").next()
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use hsatrace_trace::testing::cases;
    use rustix::pipe::{PipeFlags, pipe_with};

    use super::*;

    fn piped(ids: &'static [u8]) -> (Events, File) {
        let (read, write): (OwnedFd, _) =
            pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC).unwrap();
        let stream = Stream { gpu_id: 9, ids, file: read.into(), partial: Vec::new() };
        (Events { streams: vec![stream], ..Events::default() }, write.into())
    }

    #[test]
    fn a_fault_goes_to_its_thread_s_process_and_a_name_forges_no_reset() {
        let (mut events, mut driver) = piped(GROUPS[0]);
        writeln!(driver, "1 {:x}:a\n3 1", rustix::thread::gettid().as_raw_nonzero()).unwrap();
        let read: Vec<_> = events.read().into_iter().map(|(pid, e)| (pid, e.event)).collect();
        assert_eq!(
            read,
            [(Some(Task::OnHost(std::process::id())), "fault".into()), (None, "unknown".into())]
        );
        assert_eq!(events.read(), []);
    }

    #[test]
    fn a_full_buffer_is_reported_once() {
        let (mut events, mut driver) = piped(GROUPS[1]);
        for (lines, overflowed) in [(170, &[9][..]), (3, &[])] {
            driver.write_all("2 1:1\n".repeat(lines).as_bytes()).unwrap();
            assert_eq!(events.read().len(), lines);
            assert_eq!(events.take_overflowed(), overflowed);
        }
    }

    #[test]
    fn property_lines_survive_junk_between_them_and_any_split() {
        for seed in cases(100) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut text = Vec::new();
            for time in 1..=10 {
                text.extend(format!("{:x} ", rng.choice([5, 6, 7, 8, 11, 63]).unwrap()).bytes());
                text.extend(
                    (0..rng.usize(..600)).map(|_| rng.choice(*b"0f9 -@():>\0\xff").unwrap()),
                );
                text.extend(format!("\n9 {time} -1 9 2\n").bytes());
            }
            let (mut events, mut driver) = piped(&[5, 6, 7, 8, 9, 11]);
            let mut read = Vec::new();
            for piece in text.chunks(rng.usize(1..300)) {
                driver.write_all(piece).unwrap();
                read.extend(events.read().into_iter().map(|(_, event)| event));
            }
            assert_eq!(read.len(), 20, "seed {seed}");
            let evictions = read.iter().filter(|event| event.event == "eviction");
            assert!(evictions.map(|event| event.time_ns).eq(1..=10), "seed {seed}");
        }
    }
}
