//! What Kineto says of a collective in the arguments of its kernel, for the tools that read them.

use std::collections::BTreeMap;

use hsatrace_analysis::{Operation, is_communication};
use hsatrace_trace::{Call, Dispatch, Domain, Value};
use rustc_hash::FxHashMap;

use crate::{export::line::Line, kineto::DATATYPES};

/// How many calls wait for their kernels. Queues hold fewer.
const MAX_AWAITED: usize = 1 << 17;

/// Follows the calls of one process, in the order of their starts.
#[derive(Default)]
pub(super) struct Collectives {
    /// By correlation: of the RCCL call, and of each call that it made.
    arguments: BTreeMap<u64, String>,
    /// By thread: how deep it is in groups, and the arguments of the first two operations there.
    groups: FxHashMap<u32, (u32, Vec<String>)>,
}

impl Collectives {
    #[inline]
    pub fn called(&mut self, call: &Call) {
        let arguments = match call.function.domain {
            Domain::Rccl => self.launched_by(call),
            Domain::Hip | Domain::Cuda => {
                call.parent.and_then(|it| self.arguments.get(&it).cloned())
            }
            _ => None,
        };
        if let Some(arguments) = arguments {
            self.arguments.insert(call.correlation, arguments);
            if self.arguments.len() > MAX_AWAITED {
                self.arguments.pop_first();
            }
        }
    }

    /// A group's kernel is launched at its end, and has arguments only if it is of one operation.
    fn launched_by(&mut self, call: &Call) -> Option<String> {
        let (depth, operations) = self.groups.entry(call.tid).or_default();
        match call.function.name.as_str() {
            "ncclGroupStart" => *depth = depth.saturating_add(1),
            "ncclGroupEnd" => *depth = depth.saturating_sub(1),
            _ if operations.len() < 2 && !call.failed() => operations.extend(arguments(call)),
            _ => {}
        }
        let [only] = (*depth == 0).then(|| std::mem::take(operations))?.try_into().ok()?;
        Some(only)
    }

    /// Fields to add to the kernel's arguments, each after a comma.
    #[inline]
    pub fn of(&self, dispatch: &Dispatch) -> Option<&str> {
        let arguments = self.arguments.get(&dispatch.packet.correlation?)?;
        is_communication(&dispatch.kernel.as_ref()?.kernel).then_some(arguments)
    }
}

fn arguments(call: &Call) -> Option<String> {
    let number = |name| match *call.arg(name)? {
        Value::Unsigned(number) => Some(number),
        Value::Signed(number) => number.try_into().ok(),
        _ => None,
    };
    let (name, count, size) = (&call.function.name, number("count"), number("world_size"));
    call.arg("count")?;
    let operation = Operation::of(name).filter(|_| name.starts_with("nccl"));
    // RCCL counts one rank's part, and PyTorch the whole buffer.
    let whole = count.zip(size).and_then(|(count, size)| count.checked_mul(size));
    let (count_in, count_out) = match operation {
        None => (count, number("out_count")),
        Some(Operation::AllGather) => (count, whole),
        Some(Operation::ReduceScatter) => (whole, count),
        Some(Operation::AllToAll) => (whole, whole),
        Some(Operation::Gather) => (count, None),
        Some(Operation::Scatter) => (None, count),
        Some(_) => (count, count),
    };
    let text = |name| match call.arg(name)? {
        Value::Text(text) => Some(text.to_string()),
        Value::Address(address) => Some(address.to_string()),
        _ => None,
    };
    let datatype = text("datatype").map(|ours| {
        DATATYPES.iter().find(|row| row.1 == ours).map_or(ours, |row| row.0.to_owned())
    });
    let mut line = Line::default();
    line.json(",\"Collective name\":", operation.map_or(name.as_str(), |it| it.torch_name()));
    line.known(",\"In msg nelems\":", count_in).known(",\"Out msg nelems\":", count_out);
    line.known(",\"dtype\":", datatype).known(",\"Group size\":", size);
    line.known(",\"Process Group Name\":", text("comm_id")).known(",\"Seq\":", number("sequence"));
    String::from_utf8(line.0).ok()
}
