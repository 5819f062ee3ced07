//! rocprofv3's `results.json`. A record whose times are not measurements also has a `timing`.

use std::{io::Write, path::Path};

use hsatrace_trace::{AgentType, Dispatch, Record};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::{
    ALLOCATION, COPY, DISPATCH, Kind, MARKER, Numbers, Table, agents, call_kind, copy_nodes,
    kernel_names, marker_function, memory_node, memory_operation,
};
use crate::{
    error::Result,
    export::{
        Request, create,
        line::Line,
        slice::{Slice, doubt},
        subjects::{Subject, Trace},
        timeline::{self, Order, Timeline},
    },
    rocprofv3::COPY_OPERATIONS,
    spill::{Key, Pack, Sorter},
};

/// Writes `PID_results.json` for each process.
pub fn json(request: Request<'_>, directory: &Path) -> Result<Vec<String>> {
    let (subjects, mut timeline) =
        timeline::load(request, Order::ProcessAndSection(Table::section))?;
    while let Some(subject) = timeline.next_subject(&subjects) {
        let mut out = create(&directory.join(format!("{}_results.json", subject.prefix)))?;
        let writer = Writer {
            subject,
            trace: &subjects.traces[subject.trace],
            numbers: Numbers::new(subject),
            kinds: Kinds::new(),
            messages: Sorter::new(8 << 20),
            line: Line::default(),
        };
        writer.write(&mut timeline, &subjects.notes([subject]), &mut out)?;
        out.flush()?;
    }
    Ok(subjects.warnings())
}

/// `strings.buffer_records`: a record's `kind` and `operation` are places in it.
struct Kinds(Vec<(&'static str, FxHashMap<String, usize>)>);

impl Kinds {
    /// Has the operations that scripts know by number.
    fn new() -> Self {
        let mut kinds = Self(Vec::new());
        let mut list = |kind, names: &[&str]| {
            for name in names {
                kinds.operation(kind, name);
            }
        };
        list(COPY, &COPY_OPERATIONS.map(|(name, _)| name));
        list(DISPATCH, &["KERNEL_DISPATCH_NONE", "KERNEL_DISPATCH_ENQUEUE", DISPATCH_OPERATION]);
        let memory = ["NONE", "ALLOCATE", "VMEM_ALLOCATE", "FREE", "VMEM_FREE"];
        let memory = memory.map(|name| format!("MEMORY_ALLOCATION_{name}"));
        list(ALLOCATION, &memory.each_ref().map(String::as_str));
        list(MARKER, &["roctxMarkA", "roctxThreadRangeA", "roctxProcessRangeA"]);
        kinds
    }

    fn operation(&mut self, (number, kind): Kind, name: &str) -> usize {
        self.0.resize_with(self.0.len().max(number + 1), || ("NONE", FxHashMap::default()));
        self.0[number].0 = kind;
        let operations = &mut self.0[number].1;
        let next = operations.len();
        operations
            .get(name)
            .copied()
            .unwrap_or_else(|| *operations.entry(name.into()).or_insert(next))
    }

    fn to_json(&self) -> Value {
        let kind = |(kind, operations): &(&str, FxHashMap<String, usize>)| {
            let mut names: Vec<_> = operations.keys().collect();
            names.sort_by_key(|name| operations[*name]);
            json!({"kind": kind, "operations": names})
        };
        self.0.iter().map(kind).collect()
    }
}

const DISPATCH_OPERATION: &str = "KERNEL_DISPATCH_COMPLETE";

/// An agent's handle, which is 0 for none.
fn handle(node: Option<u32>) -> u64 {
    node.map_or(0, |node| u64::from(node) + 1)
}

struct Writer<'a> {
    subject: &'a Subject,
    trace: &'a Trace,
    numbers: Numbers,
    kinds: Kinds,
    /// The markers' texts, which stand in a list of their own.
    messages: Sorter,
    line: Line,
}

impl Writer<'_> {
    fn write(
        mut self,
        timeline: &mut Timeline<'_>,
        notes: &[String],
        out: &mut impl Write,
    ) -> Result<()> {
        let (metadata, agents) = (self.metadata(notes), self.agents());
        self.line.json("{\"rocprofiler-sdk-tool\":[{\"metadata\":", &metadata);
        self.line.json(",\n\"agents\":", &agents).raw(
            ",\n\"counters\":[],\"host_functions\":[],\"summary\":[],\
             \"callback_records\":{\"counter_collection\":[]},\n\
             \"buffer_records\":{\"scratch_memory\":[]",
        );
        let mut next = timeline.next(self.subject)?;
        for table in Table::ALL {
            self.line.json(",\n", table.name()).raw(":[");
            let mut separator = "\n";
            while let Some(slice) = next.take_if(|slice| Table::of(&slice.record) == Some(table)) {
                self.line.raw(std::mem::replace(&mut separator, ",\n"));
                self.record(&slice)?;
                self.line.send(out)?;
                next = timeline.next(self.subject)?;
            }
            self.line.raw("]");
        }
        let (code_objects, kernel_symbols) = self.symbols();
        self.line.json("},\n\"code_objects\":", &code_objects);
        self.line.json(",\n\"kernel_symbols\":", &kernel_symbols);
        self.line.json(",\n\"strings\":{\"buffer_records\":", &self.kinds.to_json());
        self.line
            .raw(",\"callback_records\":[],\"correlation_id\":{\"external\":[]},\"marker_api\":[");
        let (mut messages, mut before) = (self.messages.finish()?, "\n{\"key\":");
        while let Some(([correlation, ..], text)) = messages.next::<String>()? {
            self.line.number(std::mem::replace(&mut before, ",\n{\"key\":"), correlation);
            self.line.json(",\"value\":", &text).raw("}").send(out)?;
        }
        Ok(self.line.raw("]}}]}\n").send(out)?)
    }

    fn metadata(&self, notes: &[String]) -> Value {
        let (process, session) = (&self.subject.process, &self.trace.session);
        json!({
            "node": {"id": 0, "hash": 0, "hostname": session.host.as_deref().unwrap_or_default()},
            "pid": process.owner.pid,
            "init_time": session.start_ns,
            "fini_time": self.trace.end_ns,
            "command": process.command,
            "config": {},
            "rank": process.rank,
            "world_size": process.world_size,
            "hsatrace_notes": notes,
        })
    }

    fn agents(&self) -> Vec<Value> {
        let describe = |agent: &hsatrace_trace::Agent| {
            let (is_gpu, place) =
                (agent.agent_type == AgentType::Gpu, agents::type_index(agent, self.trace));
            let mut fields = Value::Object(agents::fields(agent));
            fields["id"] = json!({"handle": handle(Some(agent.node))});
            fields["type"] = json!(if is_gpu { 2 } else { 1 });
            fields["logical_node_type_id"] = json!(place);
            fields["gpu_index"] = if is_gpu { json!(place) } else { json!(-1) };
            fields["mem_banks"] =
                agent.vram_bytes.iter().map(|n| json!({"size_in_bytes": n})).collect();
            fields
        };
        self.trace.agents.values().map(describe).collect()
    }

    /// `code_objects` and `kernel_symbols`. Each entry is at the place of its id, after an empty one.
    fn symbols(&self) -> (Vec<Value>, Vec<Value>) {
        let (mut code_objects, mut places) = (Vec::new(), FxHashMap::default());
        let mut symbols = Vec::new();
        let empty = Default::default();
        for (id, kernel) in std::iter::once(&empty).chain(&self.numbers.kernels).enumerate() {
            let code = kernel.code_object.and_then(|code| self.subject.code_objects.get(&code));
            let code_id = *places.entry(code.map(|code| code.code_object)).or_insert_with(|| {
                let code = code.cloned().unwrap_or_default();
                let (uri, base) = (code.uri.unwrap_or_default(), code.address.unwrap_or_default().0);
                code_objects.push(json!({
                    "code_object_id": code_objects.len(),
                    "agent_id": {"handle": handle(self.trace.node(code.gpu_id))},
                    "storage_type": if uri.starts_with("memory:") { 2 } else { u8::from(!uri.is_empty()) },
                    "uri": uri,
                    "load_base": base,
                    "load_size": code.bytes.unwrap_or(0),
                    "load_delta": base,
                }));
                code_objects.len() - 1
            });
            let mut symbol = kernel_names(kernel);
            symbol["kernel_name"] =
                json!(if id == 0 { String::new() } else { format!("{}.kd", kernel.symbol) });
            (symbol["kernel_id"], symbol["code_object_id"]) = (json!(id), json!(code_id));
            for (name, number) in [
                ("group_segment_size", kernel.lds_bytes),
                ("private_segment_size", kernel.scratch_bytes),
                ("sgpr_count", kernel.sgprs),
                ("arch_vgpr_count", kernel.vgprs),
                ("accum_vgpr_count", kernel.accum_vgprs),
                ("kernel_object", None),
                ("kernarg_segment_size", None),
                ("kernarg_segment_alignment", None),
            ] {
                symbol[name] = json!(number.unwrap_or(0));
            }
            symbols.push(symbol);
        }
        (code_objects, symbols)
    }

    fn record(&mut self, slice: &Slice) -> Result<()> {
        let (name, trace) = (slice.name(), self.trace);
        self.line.number("{\"size\":0,\"start_timestamp\":", slice.span.start_ns);
        self.line.number(",\"end_timestamp\":", slice.span.closed_end_ns());
        let mut parent = None;
        let (kind, operation, tid, correlation, stream) = match &slice.record {
            Record::Dispatch(dispatch @ Dispatch { packet, .. }) => {
                self.dispatch_info(dispatch);
                (DISPATCH, DISPATCH_OPERATION, packet.tid, packet.correlation, Some(packet.stream))
            }
            Record::Call(call) => {
                parent = call.parent;
                (call_kind(call), &*name, Some(call.tid), Some(call.correlation), None)
            }
            Record::Marker(marker) => {
                let correlation = self.numbers.marker();
                if let Some(text) = &marker.text {
                    let key: Key = [correlation, 0, 0, 0];
                    self.messages.push(key, |out| text.pack(out))?;
                }
                (MARKER, marker_function(marker), Some(marker.tid), Some(correlation), None)
            }
            Record::Copy(copy) => {
                let [from, to] = copy_nodes(copy, trace).map(handle);
                self.line.number(",\"src_agent_id\":{\"handle\":", from);
                self.line.number("},\"dst_agent_id\":{\"handle\":", to);
                self.line.number("},\"bytes\":", copy.bytes.unwrap_or(0));
                (COPY, &*name, copy.tid, copy.correlation, Some(copy.stream))
            }
            Record::Memory(memory) => {
                self.line.number(",\"agent_id\":{\"handle\":", handle(memory_node(memory, trace)));
                self.line.json("},\"address\":", &memory.address.unwrap_or_default());
                self.line.number(",\"allocation_size\":", memory.bytes.unwrap_or(0));
                (ALLOCATION, memory_operation(memory), memory.tid, memory.correlation, None)
            }
            _ => unreachable!("only the records of a table are on this timeline"),
        };
        let line = self.line.number(",\"kind\":", kind.0);
        line.number(",\"operation\":", self.kinds.operation(kind, operation));
        line.number(",\"thread_id\":", tid.unwrap_or(0));
        if let Some(stream) = stream {
            let stream = self.subject.stream_id(stream).unwrap_or(0);
            line.number(",\"stream_id\":{\"handle\":", stream).raw("}");
        }
        line.number(",\"correlation_id\":{\"internal\":", correlation.unwrap_or(0));
        line.known(",\"ancestor\":", parent).raw(",\"external\":0}");
        line.known(",\"timing\":", doubt(&slice.record)).raw("}");
        Ok(())
    }

    fn dispatch_info(&mut self, dispatch: &Dispatch) {
        let agent = handle(self.trace.node(dispatch.packet.gpu_id));
        let line =
            self.line.number(",\"dispatch_info\":{\"size\":0,\"agent_id\":{\"handle\":", agent);
        line.number("},\"queue_id\":{\"handle\":", dispatch.packet.queue);
        line.number("},\"kernel_id\":", self.numbers.kernel(dispatch.kernel.as_ref()));
        line.number(",\"dispatch_id\":", self.numbers.dispatch());
        line.number(",\"private_segment_size\":", dispatch.scratch_bytes.unwrap_or(0));
        line.number(",\"group_segment_size\":", dispatch.lds_bytes.unwrap_or(0));
        for (name, sizes) in [("workgroup_size", dispatch.workgroup), ("grid_size", dispatch.grid)]
        {
            let [x, y, z] = sizes.unwrap_or_default();
            line.raw(",\"").raw(name).number("\":{\"x\":", x).number(",\"y\":", y);
            line.number(",\"z\":", z).raw("}");
        }
        line.raw("}");
    }
}
