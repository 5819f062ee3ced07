//! Perfetto's own format: a track for each thread and queue, flows, counters and marked gaps.

mod annotations;
mod proto;

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    io::{self, Write},
    ops::Range,
};

use hsatrace_trace::{MarkerType, MemoryOp, Record, Space};
use proto::{Message, Packets, event, track};
use rustc_hash::FxHashMap;

use super::{
    Request,
    lanes::Lanes,
    slice::{Slice, packet},
    subjects::{Subject, Trace},
    timeline::{self, Order},
};
use crate::error::Result;

/// Writes a trace for Perfetto's viewer and trace processor.
pub fn perfetto(request: Request<'_>, out: &mut dyn Write) -> Result<Vec<String>> {
    let (subjects, mut timeline) = timeline::load(request, Order::ProcessWithFlows)?;
    let mut packets = Packets::start(out, subjects.epoch_ns().map(|epoch_ns| (0, epoch_ns)))?;
    while let Some(subject) = timeline.next_subject(&subjects) {
        let mut process =
            ProcessWriter::start(&mut packets, subject, &subjects.traces[subject.trace])?;
        while let Some((slice, flows)) = timeline.next_with_flows(subject)? {
            process.add(&slice, flows)?;
        }
        process.end_slices(u64::MAX)?;
    }
    Ok(subjects.warnings().into_iter().chain(subjects.clock_warning()).collect())
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Track {
    Thread(u32),
    Ranges,
    Queue(Option<u32>, u64),
    Copies(Option<u32>),
    Gaps,
    Events,
    Pending(u64),
    Allocated(Option<u32>),
    Gauge(u32, &'static str),
}

struct ProcessWriter<'a, 'out> {
    packets: &'a mut Packets<'out>,
    subject: &'a Subject,
    trace: &'a Trace,
    lanes: FxHashMap<Track, Lanes>,
    /// By track and lane.
    uuids: FxHashMap<(Track, u32), u64>,
    /// When the open slices end, and on which tracks.
    ends: BinaryHeap<Reverse<(u64, u64)>>,
    allocated_bytes: FxHashMap<Track, f64>,
}

impl<'a, 'out> ProcessWriter<'a, 'out> {
    fn start(
        packets: &'a mut Packets<'out>,
        subject: &'a Subject,
        trace: &'a Trace,
    ) -> io::Result<Self> {
        let mut process = Message::default();
        process
            .number(track::PID, subject.unique_pid)
            .text(track::PROCESS_NAME, &subject.title(trace));
        for argument in &subject.process.command {
            process.text(track::CMDLINE, argument);
        }
        let mut descriptor = Message::default();
        descriptor.number(track::UUID, process_uuid(subject)).nest(track::PROCESS, &mut process);
        packets.send_track(&mut descriptor)?;
        let (lanes, uuids, ends, allocated_bytes) = Default::default();
        Ok(Self { packets, subject, trace, lanes, uuids, ends, allocated_bytes })
    }

    fn add(&mut self, slice: &Slice, flows: Range<u64>) -> io::Result<()> {
        let Slice { record, span } = slice;
        let track = match record {
            Record::Call(call) => Track::Thread(call.tid),
            Record::Marker(marker) if marker.marker_type == MarkerType::ProcessRange => {
                Track::Ranges
            }
            Record::Marker(marker) => Track::Thread(marker.tid),
            Record::Copy(copy) => Track::Copies(copy.dst_gpu_id.or(copy.src_gpu_id)),
            Record::Loss(_) | Record::Coverage(_) => Track::Gaps,
            Record::Exit(_) | Record::GpuEvent(_) => Track::Events,
            _ if let Some(packet) = packet(record) => Track::Queue(packet.gpu_id, packet.queue),
            _ => return self.count(record, span.closed_end_ns()),
        };
        self.end_slices(span.start_ns)?;
        let lane =
            self.lanes.entry(track).or_default().place(*span, matches!(track, Track::Thread(_)));
        let uuid = self.uuid(track, lane)?;
        annotations::describe(self.packets, slice, self.subject, self.trace);
        let is_call = matches!(record, Record::Call(_));
        for flow in flows {
            let field = if is_call { event::FLOW_IDS } else { event::TERMINATING_FLOW_IDS };
            self.packets.event.fixed(field, flow);
        }
        if span.end_ns == Some(span.start_ns) {
            return self.send(event::INSTANT, uuid, span.start_ns);
        }
        self.ends.extend(span.end_ns.map(|end_ns| Reverse((end_ns, uuid))));
        self.send(event::BEGIN, uuid, span.start_ns)
    }

    fn end_slices(&mut self, until_ns: u64) -> io::Result<()> {
        while let Some(&Reverse((end_ns, uuid))) = self.ends.peek()
            && end_ns <= until_ns
        {
            self.ends.pop();
            self.send(event::END, uuid, end_ns)?;
        }
        Ok(())
    }

    fn count(&mut self, record: &Record, time_ns: u64) -> io::Result<()> {
        match record {
            Record::QueueSample(sample) => {
                self.set(Track::Pending(sample.queue), time_ns, Some(sample.pending as f64))
            }
            Record::Memory(memory) => {
                let Some(bytes) = memory.bytes else { return Ok(()) };
                let on_host = memory.space == Some(Space::Host);
                let track = Track::Allocated(memory.gpu_id.filter(|_| !on_host));
                let total = self.allocated_bytes.entry(track).or_default();
                *total += if memory.op == MemoryOp::Free { -(bytes as f64) } else { bytes as f64 };
                let total = *total;
                self.set(track, time_ns, Some(total))
            }
            Record::GpuSample(sample) => [
                ("busy (percent)", sample.busy_percent),
                ("VRAM used (bytes)", sample.vram_used_bytes.map(|bytes| bytes as f64)),
                ("power (watts)", sample.power_watts),
                ("temperature (Celsius)", sample.temperature_celsius),
            ]
            .into_iter()
            .try_for_each(|(name, value)| {
                self.set(Track::Gauge(sample.gpu_id, name), time_ns, value)
            }),
            _ => Ok(()),
        }
    }

    fn set(&mut self, counter: Track, time_ns: u64, value: Option<f64>) -> io::Result<()> {
        let Some(value) = value else { return Ok(()) };
        let uuid = self.uuid(counter, 0)?;
        self.packets.event.fixed(event::COUNTER_VALUE, value.to_bits());
        self.send(event::COUNTER, uuid, time_ns)
    }

    fn send(&mut self, event_type: u64, uuid: u64, time_ns: u64) -> io::Result<()> {
        self.packets.send_event(event_type, uuid, time_ns + self.trace.shift_ns)
    }

    /// The id of a lane, which is described when it is first used.
    fn uuid(&mut self, track: Track, lane: u32) -> io::Result<u64> {
        if let Some(&uuid) = self.uuids.get(&(track, lane)) {
            return Ok(uuid);
        }
        let uuid = process_uuid(self.subject) + ((self.uuids.len() as u64 + 1) << 28);
        self.uuids.insert((track, lane), uuid);
        let (mut descriptor, mut detail) = (Message::default(), Message::default());
        descriptor.number(track::UUID, uuid).number(track::PARENT_UUID, process_uuid(self.subject));
        match track {
            Track::Thread(tid @ 1..0x8000_0000) if lane == 0 => {
                detail.number(track::PID, self.subject.unique_pid).number(track::TID, tid);
                if let Some(name) = self.subject.thread_names.get(&tid) {
                    detail.text(track::THREAD_NAME, name);
                }
                descriptor.nest(track::THREAD, &mut detail)
            }
            Track::Pending(_) | Track::Allocated(_) | Track::Gauge(..) => {
                descriptor.text(track::NAME, &self.name(track)).nest(track::COUNTER, &mut detail)
            }
            _ => descriptor.text(track::NAME, &self.name(track)),
        };
        self.packets.send_track(&mut descriptor)?;
        Ok(uuid)
    }

    /// The viewer shows the lanes of one name as one track.
    fn name(&self, track: Track) -> String {
        let agent = |gpu_id| self.trace.node(gpu_id).map_or("?".into(), |node| node.to_string());
        match track {
            Track::Thread(tid) => format!("THREAD {tid}, overlapping"),
            Track::Ranges => "RANGES".into(),
            Track::Queue(gpu, queue) => {
                format!("COMPUTE Agent [{}] QUEUE [{queue}] GPU", agent(gpu))
            }
            Track::Copies(gpu) => format!("COPY Agent [{}]", agent(gpu)),
            Track::Gaps => "GAPS".into(),
            Track::Events => "EVENTS".into(),
            Track::Pending(queue) => format!("PENDING PACKETS in QUEUE [{queue}]"),
            Track::Allocated(None) => "ALLOCATE BYTES on the host or an unknown agent, net".into(),
            Track::Allocated(gpu) => format!("ALLOCATE BYTES on Agent [{}] (GPU), net", agent(gpu)),
            Track::Gauge(gpu, name) => format!("Agent [{}] {name}", agent(Some(gpu))),
        }
    }
}

fn process_uuid(subject: &Subject) -> u64 {
    subject.number as u64 + 1
}
