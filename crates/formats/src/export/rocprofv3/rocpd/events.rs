//! The rows of calls, markers, dispatches, copies and allocations.

use std::collections::BTreeSet;

use hsatrace_trace::{Call, Dispatch, MarkerType, MemoryOp, Record, Space, Value};
use rustc_hash::FxHashMap;

use super::{Batch, Run, UNKNOWN_AGENT};
use crate::{
    error::Result,
    export::{
        line::Line,
        rocprofv3::{
            ALLOCATION, COPY, DISPATCH, Kind, MARKER, Numbers, call_kind, copy_nodes,
            marker_function, memory_node,
        },
        slice::{Slice, doubt},
    },
};

/// What the rows refer to.
pub(super) struct Referred {
    pub numbers: Numbers,
    /// With their ids. The first is the empty string.
    pub strings: FxHashMap<String, u64>,
    pub threads: BTreeSet<u32>,
    /// The threads that made marks. Each has a track, whose id is its tid.
    pub tracks: BTreeSet<u32>,
    pub queues: BTreeSet<u64>,
    pub streams: BTreeSet<u64>,
    pub unknown_agent: bool,
}

impl Referred {
    fn string(&mut self, text: &str) -> u64 {
        let next = self.strings.len() as u64 + 1;
        self.strings
            .get(text)
            .copied()
            .unwrap_or_else(|| *self.strings.entry(text.into()).or_insert(next))
    }

    fn thread(&mut self, tid: Option<u32>) -> u32 {
        self.threads.insert(tid.unwrap_or(0));
        tid.unwrap_or(0)
    }

    fn stream(&mut self, stream: Option<u64>) -> u64 {
        self.streams.extend(stream);
        stream.unwrap_or(0)
    }

    fn agent(&mut self, node: Option<u32>) -> u64 {
        self.unknown_agent |= node.is_none();
        node.map_or(UNKNOWN_AGENT, u64::from)
    }
}

pub(super) struct Events<'a> {
    run: Run<'a>,
    referred: Referred,
    last_event: u64,
    line: Line,
    events: Batch<'a>,
    arguments: Batch<'a>,
    regions: Batch<'a>,
    samples: Batch<'a>,
    dispatches: Batch<'a>,
    copies: Batch<'a>,
    allocations: Batch<'a>,
}

impl<'a> Events<'a> {
    pub fn new(run: Run<'a>) -> Self {
        let dispatches = "event_id start end tid agent_id kernel_id dispatch_id queue_id stream_id \
            private_segment_size group_segment_size workgroup_size_x workgroup_size_y \
            workgroup_size_z grid_size_x grid_size_y grid_size_z region_name_id=1";
        let copies = "event_id start end tid name_id src_agent_id dst_agent_id size stream_id \
            queue_id=0 region_name_id=1";
        let allocations =
            "event_id start end tid agent_id type level address size queue_id=0 stream_id=0";
        Self {
            run,
            referred: Referred {
                numbers: Numbers::new(run.subject),
                strings: FxHashMap::from_iter([(String::new(), 1)]),
                threads: BTreeSet::new(),
                tracks: BTreeSet::new(),
                queues: BTreeSet::from([0]),
                streams: BTreeSet::from([0]),
                unknown_agent: false,
            },
            last_event: 0,
            line: Line::default(),
            events: run
                .batch("event", "category_id stack_id parent_stack_id extdata correlation_id=0"),
            arguments: run.batch("arg", "event_id position type name value"),
            regions: run.owned_batch("region", "event_id start end tid name_id"),
            samples: run.batch("sample", "event_id timestamp track_id"),
            dispatches: run.owned_batch("kernel_dispatch", dispatches),
            copies: run.owned_batch("memory_copy", copies),
            allocations: run.owned_batch("memory_allocate", allocations),
        }
    }

    pub fn finish(mut self) -> Result<Referred> {
        let Self { events, arguments, regions, samples, dispatches, copies, allocations, .. } =
            &mut self;
        let batches = [events, arguments, regions, samples, dispatches, copies, allocations];
        batches.into_iter().try_for_each(Batch::flush)?;
        Ok(self.referred)
    }

    /// Adds the `event` row that every other row has. rocprofv3's correlation id is its `stack_id`.
    fn event(&mut self, slice: &Slice, kind: Kind, ids: [Option<u64>; 2]) -> Result<u64> {
        self.line.0.clear();
        let message =
            if let Record::Marker(marker) = &slice.record { marker.text.as_ref() } else { None };
        self.line.raw("{").known("\"message\":", message);
        let before = if message.is_some() { ",\"timing\":" } else { "\"timing\":" };
        self.line.known(before, doubt(&slice.record)).raw("}");
        let [id, parent] = ids.map(|id| id.unwrap_or(0));
        let row = self.events.number(self.referred.string(kind.1)).number(id).number(parent);
        row.text(&self.line.0).end_row()?;
        self.last_event += 1;
        Ok(self.last_event)
    }

    pub fn add(&mut self, slice: &Slice) -> Result<()> {
        let (Run { subject, trace, .. }, span) = (self.run, slice.span);
        let (kind, ids, tid) = match &slice.record {
            Record::Call(call) => {
                (call_kind(call), [Some(call.correlation), call.parent], Some(call.tid))
            }
            Record::Marker(marker) => {
                (MARKER, [Some(self.referred.numbers.marker()), None], Some(marker.tid))
            }
            Record::Dispatch(Dispatch { packet, .. }) => {
                (DISPATCH, [packet.correlation; 2], packet.tid)
            }
            Record::Copy(copy) => (COPY, [copy.correlation; 2], copy.tid),
            Record::Memory(memory) => (ALLOCATION, [memory.correlation; 2], memory.tid),
            _ => return Ok(()),
        };
        let event = self.event(slice, kind, ids)?;
        let referred = &mut self.referred;
        let tid = referred.thread(tid);
        let begin = |row: &mut Batch<'_>| {
            row.number(event).number(span.start_ns).number(span.closed_end_ns()).number(tid);
        };
        match &slice.record {
            Record::Call(call) => {
                begin(&mut self.regions);
                self.regions.number(referred.string(&call.function.name)).end_row()?;
                self.arguments(event, call)
            }
            Record::Marker(marker) if marker.marker_type == MarkerType::Mark => {
                referred.tracks.insert(tid);
                self.samples.number(event).number(span.start_ns).number(tid).end_row()
            }
            Record::Marker(marker) => {
                begin(&mut self.regions);
                self.regions.number(referred.string(marker_function(marker))).end_row()
            }
            Record::Dispatch(dispatch @ Dispatch { packet, .. }) => {
                let row = &mut self.dispatches;
                begin(row);
                referred.queues.insert(packet.queue);
                row.number(referred.agent(trace.node(packet.gpu_id)));
                row.number(referred.numbers.kernel(dispatch.kernel.as_ref()) as u64);
                row.number(referred.numbers.dispatch()).number(packet.queue);
                row.number(referred.stream(subject.stream_id(packet.stream)));
                row.known(dispatch.scratch_bytes).known(dispatch.lds_bytes);
                for size in [dispatch.workgroup, dispatch.grid]
                    .map(Option::unwrap_or_default)
                    .as_flattened()
                {
                    row.number(*size);
                }
                row.end_row()
            }
            Record::Copy(copy) => {
                begin(&mut self.copies);
                let [from, to] = copy_nodes(copy, trace).map(|node| referred.agent(node));
                let row =
                    self.copies.number(referred.string(&slice.name())).number(from).number(to);
                row.number(copy.bytes.unwrap_or(0));
                row.number(referred.stream(subject.stream_id(copy.stream))).end_row()
            }
            Record::Memory(memory) => {
                begin(&mut self.allocations);
                let row = self.allocations.known(memory_node(memory, trace));
                row.text(if memory.op == MemoryOp::Free { "FREE" } else { "ALLOC" });
                row.text(if memory.space == Some(Space::Scratch) { "SCRATCH" } else { "REAL" });
                row.known(memory.address.map(|address| address.0));
                row.number(memory.bytes.unwrap_or(0)).end_row()
            }
            _ => Ok(()),
        }
    }

    fn arguments(&mut self, event: u64, call: &Call) -> Result<()> {
        for ((name, value), position) in call.function.params.iter().zip(&call.args).zip(0u64..) {
            let type_name = match value {
                Value::Unsigned(_) => "uint64_t",
                Value::Signed(_) => "int64_t",
                Value::Address(_) => "void*",
                Value::Dim3(_) => "dim3",
                Value::Text(_) => "const char*",
                _ => continue,
            };
            self.line.0.clear();
            let row = self.arguments.number(event).number(position).text(type_name).text(name);
            row.text(&self.line.argument(value).0).end_row()?;
        }
        Ok(())
    }
}
