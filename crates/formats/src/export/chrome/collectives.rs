//! What Kineto says of a collective in the arguments of its kernel, for the tools that read them.

use std::collections::VecDeque;

use hsatrace_analysis::{Group, Operation, is_communication};
use hsatrace_trace::{Call, Dispatch, Domain, Value};
use rustc_hash::FxHashMap;

use crate::{export::line::Line, kineto::DATATYPES};

/// How many calls wait for their kernels. Queues hold fewer.
const MAX_AWAITED: usize = 1 << 17;

/// Follows the calls of one process, in the order of their starts.
#[derive(Default)]
pub(super) struct Collectives {
    /// By correlation: of the RCCL call, and of each call that it made.
    arguments: FxHashMap<u64, String>,
    /// Those correlations, oldest first.
    order: VecDeque<u64>,
    /// By thread: the arguments of the first two operations of its group.
    groups: FxHashMap<u32, Group<Vec<String>>>,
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
            self.order.push_back(call.correlation);
            if self.order.len() > MAX_AWAITED {
                self.order.pop_front().and_then(|oldest| self.arguments.remove(&oldest));
            }
        }
    }

    /// A group's kernel is launched at its end, and has arguments only if it is of one operation.
    fn launched_by(&mut self, call: &Call) -> Option<String> {
        let launched = self.groups.entry(call.tid).or_default().launched_by(call, |operations| {
            if operations.len() < 2 {
                operations.extend(arguments(call));
            }
        });
        let [only] = launched.try_into().ok()?;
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
    let number = |name| call.unsigned_arg(name);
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

#[cfg(test)]
mod tests {
    use hsatrace_trace::{Function, Kernel, Packet};

    use super::*;

    fn call(domain: Domain, name: &str, correlation: u64, parent: Option<u64>) -> Call {
        let params = Vec::from_iter((name == "ncclAllReduce").then(|| "count".into()));
        let args = params.iter().map(|_| Value::Unsigned(8)).collect();
        let function = Function { domain, name: name.into(), params, returns_status: true }.into();
        Call { function, correlation, parent, args, ..Call::default() }
    }

    fn has_arguments(collectives: &Collectives, correlation: u64) -> bool {
        let kernel = Kernel { kernel: "ncclDevKernel_Generic".into(), ..Kernel::default() };
        let packet = Packet { correlation: Some(correlation), ..Packet::default() };
        let dispatch = Dispatch { packet, kernel: Some(kernel.into()), ..Dispatch::default() };
        collectives.of(&dispatch).is_some()
    }

    #[test]
    fn a_simulated_group_launches_nothing_and_is_over() {
        let mut collectives = Collectives::default();
        let names = ["ncclGroupStart", "ncclAllReduce", "ncclGroupSimulateEnd", "ncclAllReduce"];
        for (name, correlation) in names.into_iter().zip(1..) {
            collectives.called(&call(Domain::Rccl, name, correlation, None));
        }
        assert_eq!([2, 3, 4].map(|it| has_arguments(&collectives, it)), [false, false, true]);
    }

    #[test]
    fn the_oldest_call_is_forgotten_first_whatever_its_correlation() {
        let (mut collectives, imported) = (Collectives::default(), 1 << 48);
        for launch in 0..2 * MAX_AWAITED as u64 {
            collectives.called(&call(Domain::Rccl, "ncclAllReduce", imported + launch, None));
            collectives.called(&call(
                Domain::Hip,
                "hipLaunchKernel",
                launch,
                Some(imported + launch),
            ));
            assert!(has_arguments(&collectives, launch), "{launch}");
        }
        assert_eq!(collectives.arguments.len(), MAX_AWAITED);
    }
}
