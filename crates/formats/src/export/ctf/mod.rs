//! The Common Trace Format 1.8, for babeltrace2 and Trace Compass.

mod metadata;
mod stream;

use std::{cmp::Reverse, collections::BinaryHeap, fs, io, path::Path};

use hsatrace_trace::{Call, MarkerType, MemoryOp, Packet, Record, Value, gaps::LossKind};
use metadata::{CLASSES, Event, Functions, STREAM_NAMES, Stream};
use stream::StreamFile;

use super::{
    Request,
    line::Line,
    plain_name,
    slice::{Slice, Span, doubt},
    subjects::Trace,
    timeline::{self, Order},
};
use crate::error::Result;

/// Writes a trace with a stream for each domain, or a directory of one for each of several inputs.
pub fn ctf(request: Request<'_>, directory: &Path) -> Result<Vec<String>> {
    let (subjects, mut timeline) = timeline::load(request, Order::Trace)?;
    for (number, trace) in subjects.traces.iter().enumerate() {
        let mut directory = directory.to_owned();
        if subjects.traces.len() > 1 {
            directory.push(format!("{}-{}", number + 1, plain_name(trace.host(), "-")));
            fs::create_dir(&directory)?;
        }
        let file = |(name, id)| StreamFile::new(id, directory.join(name));
        let streams = STREAM_NAMES.iter().zip(0..).map(file).collect();
        let (functions, body, ends) = Default::default();
        let mut writer = Writer { trace, streams, functions, body, ends, begun: 0 };
        while let Some(slice) = timeline.next(&subjects.all[trace.machine])? {
            writer.end_slices(slice.span.start_ns)?;
            writer.add(&slice)?;
        }
        writer.end_slices(u64::MAX)?;
        writer.streams.iter_mut().try_for_each(StreamFile::finish)?;
        let notes = subjects.notes(subjects.all.iter().filter(|subject| subject.trace == number));
        fs::write(directory.join("metadata"), writer.functions.metadata(trace, &notes))?;
    }
    Ok(subjects.warnings())
}

/// The fields of an event. A number that is not known is 0.
#[derive(Default)]
struct Body(Line);

impl Body {
    fn u32(&mut self, number: Option<u32>) -> &mut Self {
        self.0.0.extend(number.unwrap_or(0).to_le_bytes());
        self
    }

    fn u64(&mut self, number: Option<u64>) -> &mut Self {
        self.0.0.extend(number.unwrap_or(0).to_le_bytes());
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        if text.contains('\0') {
            return self.text(&text.replace('\0', "\u{fffd}"));
        }
        self.0.raw(text).raw("\0");
        self
    }

    fn value(&mut self, value: &Value) -> &mut Self {
        if let Value::Text(text) = value {
            return self.text(text);
        }
        self.0.argument(value);
        self.text("")
    }

    /// Starts an event with the context that all have.
    fn start(&mut self, record: &Record, tid: Option<u32>, correlation: Option<u64>) -> &mut Self {
        self.0.0.clear();
        self.u32(record.owner().map(|owner| owner.pid)).u32(tid).u64(correlation)
    }
}

/// An end that is still to be written. Of those at one time, the last to have begun is the first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct End {
    time_ns: Reverse<u64>,
    begun: u64,
    class: (Stream, u32),
    body: Vec<u8>,
}

struct Writer<'a> {
    trace: &'a Trace,
    streams: Vec<StreamFile>,
    functions: Functions,
    body: Body,
    ends: BinaryHeap<End>,
    begun: u64,
}

fn class(event: Event) -> (Stream, u32) {
    (CLASSES[event as usize].stream, event as u32)
}

impl Writer<'_> {
    fn add(&mut self, slice: &Slice) -> io::Result<()> {
        let Slice { ref record, span } = *slice;
        let timing = doubt(record).unwrap_or("measured");
        let event = match record {
            Record::Call(call) => return self.call(record, call, span),
            Record::Marker(marker) => {
                let is_mark = marker.marker_type == MarkerType::Mark;
                self.body.start(record, Some(marker.tid), None).u64(Some(marker.marker));
                if !is_mark && marker.end_ns.is_some() {
                    self.end_later(class(Event::RangeEnd), span);
                }
                self.body.text(&slice.name()).text(doubt(record).unwrap_or("complete"));
                if is_mark { Event::Mark } else { Event::RangeBegin }
            }
            Record::Dispatch(dispatch) => {
                self.packet(record, &dispatch.packet, Event::KernelEnd, span);
                self.body.text(timing).text(&slice.name());
                for size in [dispatch.grid, dispatch.workgroup]
                    .map(Option::unwrap_or_default)
                    .as_flattened()
                {
                    self.body.u32(Some(*size));
                }
                Event::KernelBegin
            }
            Record::Barrier(barrier) => {
                self.packet(record, &barrier.packet, Event::BarrierEnd, span);
                self.body.text(timing);
                Event::BarrierBegin
            }
            Record::Copy(copy) => {
                self.body.start(record, copy.tid, copy.correlation);
                self.end_later(class(Event::CopyEnd), span);
                self.body.text(timing).text(&slice.name()).u64(copy.bytes);
                Event::CopyBegin
            }
            Record::Memory(memory) => {
                self.body.start(record, memory.tid, memory.correlation);
                self.body.u32(self.trace.node(memory.gpu_id));
                self.body.u64(memory.address.map(|address| address.0)).u64(memory.bytes);
                if memory.op == MemoryOp::Free { Event::Free } else { Event::Allocate }
            }
            Record::Loss(loss) => {
                let stream = match LossKind::of(loss) {
                    LossKind::Dispatch
                    | LossKind::QueueTail
                    | LossKind::Barrier
                    | LossKind::Copy => Stream::Work,
                    LossKind::Marker => Stream::Markers,
                    LossKind::Memory => Stream::Memory,
                    _ => Stream::Session,
                };
                if let Some(count) = loss.count {
                    self.streams[stream as usize].discard(span.start_ns, count)?;
                }
                self.note(slice);
                Event::Loss
            }
            Record::Coverage(_) | Record::Exit(_) | Record::GpuEvent(_) => {
                self.note(slice);
                Event::Note
            }
            _ => return Ok(()),
        };
        self.send(class(event), span.start_ns)
    }

    fn call(&mut self, record: &Record, call: &Call, span: Span) -> io::Result<()> {
        let (stream, id) =
            (Stream::of(call.function.domain), self.functions.begin_id(&call.function));
        if call.end_ns.is_some() {
            self.body.start(record, Some(call.tid), Some(call.correlation));
            self.body.value(&call.result.map_or(Value::Unknown, Value::Signed));
            self.end_later((stream, id + 1), span);
        }
        self.body.start(record, Some(call.tid), Some(call.correlation));
        self.body.text(doubt(record).unwrap_or("complete"));
        for place in 0..call.function.params.len() {
            self.body.value(call.args.get(place).unwrap_or(&Value::Unknown));
        }
        self.send((stream, id), span.start_ns)
    }

    /// Starts a packet's first event, with the fields that its last one repeats.
    fn packet(&mut self, record: &Record, packet: &Packet, end: Event, span: Span) {
        self.body.start(record, packet.tid, packet.correlation).u32(self.trace.node(packet.gpu_id));
        self.body.u64(Some(packet.queue)).u64(Some(packet.index));
        self.end_later(class(end), span);
    }

    fn note(&mut self, slice: &Slice) {
        self.body.start(&slice.record, None, None).text(&slice.name());
        self.body.0.json("", &slice.record).raw("\0");
    }

    /// Keeps the body as it stands for the event that ends `span`.
    fn end_later(&mut self, class: (Stream, u32), span: Span) {
        self.begun += 1;
        let (begun, body) = (self.begun, self.body.0.0.clone());
        self.ends.extend(span.end_ns.map(|end| End { time_ns: Reverse(end), begun, class, body }));
    }

    fn end_slices(&mut self, until_ns: u64) -> io::Result<()> {
        while self.ends.peek().is_some_and(|end| end.time_ns.0 <= until_ns)
            && let Some(End { time_ns, class: (stream, id), body, .. }) = self.ends.pop()
        {
            self.streams[stream as usize].event(id, time_ns.0, &body)?;
        }
        Ok(())
    }

    fn send(&mut self, (stream, id): (Stream, u32), time_ns: u64) -> io::Result<()> {
        self.streams[stream as usize].event(id, time_ns, &self.body.0.0)
    }
}
