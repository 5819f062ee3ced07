//! The events of a Chrome trace, and the rows that they are drawn on.

use hsatrace_trace::{Direction, Domain, MarkerType, Record, Timing};
use rustc_hash::{FxHashMap, FxHashSet};

use super::collectives::Collectives;
use crate::export::{
    lanes::Lanes,
    line::Line,
    slice::{Slice, Work, doubt},
    subjects::{Subject, Subjects},
};

/// Above the ids of all processes and threads, and so free for rows that are neither.
const FIRST_SPARE_ID: u64 = 1 << 29;
/// Work of no known stream, which polling gives, is put on a stream of its queue, from here up.
const FIRST_QUEUE_STREAM: u64 = 1 << 20;

/// The `pid` and `tid` of a row of the viewer.
type Row = (u64, u64);

pub(super) struct File<'a> {
    pub line: Line,
    subjects: &'a Subjects,
    pids: FxHashSet<u64>,
    separator: &'static str,
    spare_id: u64,
}

impl<'a> File<'a> {
    /// `line` has opened the list of events, and `pids` are those of the file's processes.
    pub fn new(line: Line, subjects: &'a Subjects, pids: FxHashSet<u64>) -> Self {
        Self { line, subjects, pids, separator: "\n", spare_id: FIRST_SPARE_ID }
    }

    fn spare_id(&mut self) -> u64 {
        self.spare_id += 1;
        self.spare_id
    }

    #[inline(always)]
    fn event(&mut self, phase: &str, (pid, tid): Row) -> &mut Line {
        self.line.raw(std::mem::replace(&mut self.separator, ",\n"));
        self.line.raw("{\"ph\":\"").raw(phase).number("\",\"pid\":", pid).number(",\"tid\":", tid)
    }

    fn name(&mut self, what: &str, row: Row, name: &str) {
        let line = self.event("M", row).json(",\"ts\":0,\"name\":", what);
        line.json(",\"args\":{\"name\":", name).raw("}}");
    }
}

#[inline(always)]
fn microseconds<'a>(line: &'a mut Line, before: &str, ns: u64) -> &'a mut Line {
    let digit = |unit| b'0' + (ns / unit % 10) as u8;
    line.number(before, ns / 1000).0.extend([b'.', digit(100), digit(10), digit(1)]);
    line
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Track {
    Thread(u32),
    /// The GPU's node, and the stream.
    Stream(Option<u32>, u64),
    Named(&'static str),
}

pub(super) struct ProcessWriter<'a> {
    subject: &'a Subject,
    correlation_base: u64,
    lanes: FxHashMap<Track, Lanes>,
    /// By track and lane.
    rows: FxHashMap<(Track, u32), Row>,
    gpu_pids: FxHashMap<Option<u32>, u64>,
    collectives: Collectives,
}

impl<'a> ProcessWriter<'a> {
    pub fn start(file: &mut File<'_>, subject: &'a Subject, correlation_base: u64) -> Self {
        let title = subject.title(&file.subjects.traces[subject.trace]);
        file.name("process_name", (subject.unique_pid.into(), 0), &title);
        let (lanes, rows, gpu_pids, collectives) = Default::default();
        Self { subject, correlation_base, lanes, rows, gpu_pids, collectives }
    }

    pub fn add(&mut self, file: &mut File<'_>, slice: &Slice, has_flow: bool) {
        let (Slice { record, span }, trace) = (slice, &file.subjects.traces[self.subject.trace]);
        let stream = |gpu_id, stream, unknown: u64| {
            let stream = self.subject.stream_id(stream);
            Track::Stream(trace.node(gpu_id), stream.unwrap_or(unknown))
        };
        let (category, track) = match record {
            Record::Call(call) => (call_category(call.function.domain), Track::Thread(call.tid)),
            Record::Marker(marker) if marker.marker_type == MarkerType::ProcessRange => {
                ("user_annotation", Track::Named("ranges"))
            }
            Record::Marker(marker) => ("user_annotation", Track::Thread(marker.tid)),
            Record::Dispatch(dispatch) => {
                let packet = &dispatch.packet;
                let of_queue = FIRST_QUEUE_STREAM + 1 + packet.queue % (1 << 24);
                ("kernel", stream(packet.gpu_id, packet.stream, of_queue))
            }
            Record::Copy(copy) => {
                let gpu_id = copy.src_gpu_id.or(copy.dst_gpu_id);
                ("gpu_memcpy", stream(gpu_id, copy.stream, FIRST_QUEUE_STREAM))
            }
            Record::Loss(_) | Record::Coverage(_) => ("gap", Track::Named("gaps")),
            Record::Exit(_) | Record::GpuEvent(_) => ("event", Track::Named("events")),
            _ => return,
        };
        if let Record::Call(call) = record {
            self.collectives.called(call);
        }
        let lane =
            self.lanes.entry(track).or_default().place(*span, matches!(track, Track::Thread(_)));
        let row = self.row(file, track, lane);
        let start_ns = span.start_ns + trace.shift_ns;
        let line = file.event(if span.end_ns.is_some() { "X" } else { "B" }, row);
        line.raw(",\"cat\":\"").raw(category);
        match record {
            Record::Copy(copy) => line.json("\",\"name\":", copy_name(copy.direction)),
            _ => line.json("\",\"name\":", &slice.name()),
        };
        microseconds(line, ",\"ts\":", start_ns);
        if span.end_ns.is_some() {
            microseconds(line, ",\"dur\":", span.length_ns());
        }
        let correlation = match record {
            Record::Call(call) => Some(call.correlation),
            _ => Work::of(record).and_then(|work| work.correlation),
        };
        let correlation = correlation.map(|id| id.wrapping_add(self.correlation_base));
        self.arguments(line, slice, track);
        line.known(",\"correlation\":", correlation).raw("}}");
        if has_flow {
            let is_call = matches!(record, Record::Call(_));
            let line =
                file.event(if is_call { "s" } else { "f" }, row).known(",\"id\":", correlation);
            microseconds(line, ",\"ts\":", start_ns).raw(",\"cat\":\"ac2g\",\"name\":\"ac2g\"");
            line.raw(if is_call { "}" } else { ",\"bp\":\"e\"}" });
        }
    }

    /// Opens `args`, and leaves it open.
    fn arguments(&self, line: &mut Line, slice: &Slice, track: Track) {
        let record = &slice.record;
        line.raw(",\"args\":{\"timing\":\"").raw(doubt(record).unwrap_or("measured")).raw("\"");
        if let (Track::Stream(node, stream), Some(work)) = (track, Work::of(record)) {
            line.known(",\"device\":", node).number(",\"stream\":", stream);
            line.number(",\"host_pid\":", self.subject.unique_pid);
            if work.timing == Timing::Bounded {
                line.raw(",\"drawn_as\":\"estimate\"");
            }
        }
        match record {
            Record::Dispatch(dispatch) => {
                let groups = dispatch.grid.zip(dispatch.workgroup).map(|(grid, block)| {
                    [0, 1, 2].map(|axis| grid[axis].div_ceil(block[axis].max(1)))
                });
                line.known(",\"grid\":", groups).known(",\"block\":", dispatch.workgroup);
                line.known(",\"shared memory\":", dispatch.lds_bytes);
                line.number(",\"queue\":", dispatch.packet.queue);
                line.raw(self.collectives.of(dispatch).unwrap_or_default());
            }
            Record::Copy(copy) => {
                line.known(",\"bytes\":", copy.bytes);
            }
            // In an object of their own, since an argument called `stream` marks GPU work.
            Record::Call(call) => {
                if !call.args.is_empty() {
                    line.raw(",\"arguments\":").arguments(call);
                }
                line.known(",\"result\":", call.result);
            }
            Record::Marker(_) => {}
            _ => {
                line.json(",\"record\":", record);
            }
        }
    }

    /// The row of a lane, which is named when it is first used.
    fn row(&mut self, file: &mut File<'_>, track: Track, lane: u32) -> Row {
        if let Some(&row) = self.rows.get(&(track, lane)) {
            return row;
        }
        let pid = self.subject.unique_pid.into();
        let (pid, tid, name) = match track {
            Track::Thread(tid) => {
                let name = self.subject.thread_names.get(&tid).map(|name| format!(" ({name})"));
                (pid, Some(tid.into()), format!("thread {tid}{}", name.unwrap_or_default()))
            }
            Track::Stream(node, stream) => {
                let name = match stream.checked_sub(FIRST_QUEUE_STREAM) {
                    None => format!("stream {stream}"),
                    Some(0) => "copies".to_owned(),
                    Some(queue) => format!("queue {}", queue - 1),
                };
                (self.gpu_pid(file, node), Some(stream), name)
            }
            Track::Named(name) => (pid, None, name.to_owned()),
        };
        let row = (pid, tid.filter(|_| lane == 0).unwrap_or_else(|| file.spare_id()));
        file.name("thread_name", row, &if lane == 0 { name } else { name + ", overlapping" });
        self.rows.insert((track, lane), row);
        row
    }

    /// Kineto draws a GPU as a process, whose pid is the GPU's number.
    fn gpu_pid(&mut self, file: &mut File<'_>, node: Option<u32>) -> u64 {
        *self.gpu_pids.entry(node).or_insert_with(|| {
            let free = node.map(u64::from).filter(|&node| file.pids.insert(node));
            let pid = free.unwrap_or_else(|| file.spare_id());
            let gpu = node.map_or("unknown GPU".to_owned(), |node| format!("GPU {node}"));
            let title = self.subject.title(&file.subjects.traces[self.subject.trace]);
            file.name("process_name", (pid, 0), &format!("{gpu} of {title}"));
            pid
        })
    }
}

fn call_category(domain: Domain) -> &'static str {
    match domain {
        Domain::Hip | Domain::Cuda => "cuda_runtime",
        Domain::Rccl => "rccl_api",
        Domain::Kfd => "kfd_api",
        _ => "hsa_api",
    }
}

fn copy_name(direction: Option<Direction>) -> &'static str {
    match direction {
        Some(Direction::HostToHost) => "Memcpy HtoH (Host -> Host)",
        Some(Direction::HostToDevice) => "Memcpy HtoD (Host -> Device)",
        Some(Direction::DeviceToHost) => "Memcpy DtoH (Device -> Host)",
        Some(Direction::DeviceToDevice) => "Memcpy DtoD (Device -> Device)",
        None => "Memcpy (Unknown)",
    }
}
