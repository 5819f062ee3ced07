//! The event classes of a CTF trace, and the text that declares them.

use std::fmt::Write;

use hsatrace_trace::{Domain, Function};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::export::{plain_name, subjects::Trace};

/// A stream, which is one file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stream {
    Hsa,
    Hip,
    Rccl,
    Kfd,
    Markers,
    Work,
    Memory,
    Session,
}

/// In the order of [`Stream`].
pub(super) const STREAM_NAMES: [&str; 8] =
    ["hsa_api", "hip_api", "rccl_api", "kfd_api", "roctx", "api_ops", "memory", "session"];

impl Stream {
    pub fn of(domain: Domain) -> Self {
        match domain {
            Domain::Hip | Domain::Cuda => Self::Hip,
            Domain::Rccl => Self::Rccl,
            Domain::Kfd => Self::Kfd,
            _ => Self::Hsa,
        }
    }
}

/// A class of event. Every field's name starts with `_`, which a reader strips, since a bare name
/// could be a keyword.
pub(super) struct Class {
    pub stream: Stream,
    name: &'static str,
    fields: &'static str,
}

macro_rules! classes {
    ($($constant:ident: $stream:ident $name:literal $fields:literal,)*) => {
        /// The classes that every trace has, by their ids. Those of functions follow.
        #[derive(Clone, Copy)]
        pub(super) enum Event { $($constant),* }
        pub(super) const CLASSES: &[Class] =
            &[$(Class { stream: Stream::$stream, name: $name, fields: $fields }),*];
    };
}

classes! {
    RangeBegin: Markers "roctx_begin" "u64 _id; string _msg; string _state;",
    RangeEnd: Markers "roctx_end" "u64 _id;",
    Mark: Markers "roctx_mark" "u64 _id; string _msg; string _state;",
    KernelBegin: Work "hip_op_begin" "u32 _agent_id; u64 _queue_id; u64 _index; string _timing; \
        string _kernel_name; u32 _grid[3]; u32 _workgroup[3];",
    KernelEnd: Work "hip_op_end" "u32 _agent_id; u64 _queue_id; u64 _index;",
    BarrierBegin: Work "barrier_begin" "u32 _agent_id; u64 _queue_id; u64 _index; string _timing;",
    BarrierEnd: Work "barrier_end" "u32 _agent_id; u64 _queue_id; u64 _index;",
    CopyBegin: Work "hsa_op_begin" "string _timing; string _direction; u64 _bytes;",
    CopyEnd: Work "hsa_op_end" "",
    Allocate: Memory "allocate" "u32 _agent_id; x64 _address; u64 _bytes;",
    Free: Memory "free" "u32 _agent_id; x64 _address; u64 _bytes;",
    Loss: Session "loss" "string _summary; string _record;",
    Note: Session "note" "string _summary; string _record;",
}

const PREAMBLE: &str = "/* CTF 1.8 */
typealias integer { size = 32; align = 8; signed = false; } := u32;
typealias integer { size = 64; align = 8; signed = false; } := u64;
typealias integer { size = 64; align = 8; signed = false; base = 16; } := x64;
trace { major = 1; minor = 8; byte_order = le; packet.header := struct { u32 magic; u32 stream_id; }; };
";

const STREAM: &str = "
    packet.context := struct {
        u64 packet_size; u64 content_size; time timestamp_begin; time timestamp_end;
        u64 events_discarded;
    };
    event.header := struct { u32 id; time timestamp; };
    event.context := struct { u32 _process_id; u32 _thread_id; u64 _correlation_id; };
";

/// The classes of the functions that were called: one for the entry, and the next for the return.
#[derive(Default)]
pub(super) struct Functions(FxHashMap<Function, u32>);

impl Functions {
    pub fn begin_id(&mut self, function: &Function) -> u32 {
        if let Some(&id) = self.0.get(function) {
            return id;
        }
        let id = (CLASSES.len() + 2 * self.0.len()) as u32;
        self.0.insert(function.clone(), id);
        id
    }

    pub fn metadata(&self, trace: &Trace, notes: &[String]) -> String {
        let epoch_ns = trace.epoch_ns().unwrap_or(0);
        let (seconds, rest) = (epoch_ns / 1_000_000_000, epoch_ns % 1_000_000_000);
        let notes = notes.join("; ").replace(['"', '\\'], "'").replace(char::is_control, " ");
        let mut text = format!(
            "{PREAMBLE}env {{ tracer_name = \"hsatrace\"; hostname = \"{}\"; notes = \"{notes}\"; }};
clock {{ name = default; freq = 1000000000; offset_s = {seconds}; offset = {rest}; absolute = true; }};
typealias integer {{ size = 64; align = 8; signed = false; map = clock.default.value; }} := time;\n",
            plain_name(trace.host(), "-."),
        );
        for (id, name) in STREAM_NAMES.iter().enumerate() {
            let _ = writeln!(text, "/* {name} */ stream {{\n    id = {id};{STREAM}}};");
        }
        let mut declare = |id: u32, stream: Stream, name: &str, fields: &str| {
            let head = format!("id = {id}; stream_id = {}; name = \"{name}\";", stream as u32);
            let _ = writeln!(text, "event {{ {head} fields := struct {{ {fields} }}; }};");
        };
        for (class, id) in CLASSES.iter().zip(0..) {
            declare(id, class.stream, class.name, class.fields);
        }
        let mut functions: Vec<_> = self.0.iter().collect();
        functions.sort_by_key(|(_, id)| **id);
        for (function, &id) in functions {
            let (stream, name) = (Stream::of(function.domain), plain_name(&function.name, ""));
            // As rocprofv2 names them.
            let [begin, end] =
                if stream == Stream::Hip { ["Begin", "End"] } else { ["_begin", "_end"] };
            declare(id, stream, &format!("{name}{begin}"), &parameters(function));
            declare(id + 1, stream, &format!("{name}{end}"), "string _result;");
        }
        text
    }
}

/// Arguments are strings, since any of them may be unknown, which is then an empty one.
fn parameters(function: &Function) -> String {
    let mut taken = FxHashSet::from_iter(["call_state".to_owned()]);
    let mut fields = "string _call_state;".to_owned();
    for parameter in &function.params {
        let mut name = plain_name(parameter, "").trim_start_matches('_').to_owned();
        while name.is_empty() || !taken.insert(name.clone()) {
            name.push('x');
        }
        let _ = write!(fields, " string _{name};");
    }
    fields
}
