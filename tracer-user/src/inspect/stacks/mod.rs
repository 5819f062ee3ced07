//! `--stacks`: gathers the copy of a stack that precedes a call's entry, has it unwound, and puts
//! the result in the call's record.
//!
//! Unwinding reads the process's files, so it has a thread for each process. A call whose stack is
//! not ready is held back; nothing else is.

mod pairs;
mod worker;

use hsatrace_trace::{Owner, Record};
use rustc_hash::FxHashMap;
use tracer_common::wire::{Entry, Header, StackStart};

use self::{pairs::Pairs, worker::Job};
use crate::{
    catalog::{Probed, host_function_slot},
    correlate::Span,
    discover::Tracee,
    stack::Registers,
};

/// Only stacks whose entries were lost stay long enough to come near this.
const MAX_ARRIVING: usize = 4096;
/// Far more than the ring's order differs from the order in time.
const DISORDER_NS: u64 = 100_000_000;

#[derive(Default)]
pub struct Stacks {
    /// By thread: the stack that is arriving, and its time.
    arriving: FxHashMap<u32, (u64, Registers, Vec<u8>)>,
    /// The times between which the ring has lately had no room for some stacks.
    overflow: Option<Span>,
    /// By the `process` of the records.
    processes: FxHashMap<u32, Pairs>,
}

impl Stacks {
    fn of(&mut self, tracee: &Tracee) -> &mut Pairs {
        let start = || Pairs::new(tracee.owner(), tracee.program.clone());
        self.processes.entry(tracee.owner().process).or_insert_with(start)
    }

    /// The process has mapped or unmapped code.
    pub fn prepare(&mut self, tracee: &Tracee) {
        self.of(tracee).prepare();
    }

    pub fn begin(&mut self, header: &Header, &StackStart { ip, sp, bp }: &StackStart) {
        let registers = Registers { ip, sp, bp: Some(bp), is_return_address: true };
        if self.arriving.len() > MAX_ARRIVING {
            self.arriving.clear();
        }
        self.arriving.insert(header.tid, (header.time_ns, registers, Vec::new()));
    }

    pub fn chunk(&mut self, tid: u32, bytes: &[u8]) {
        if let Some((_, _, stack)) = self.arriving.get_mut(&tid) {
            stack.extend_from_slice(bytes);
        }
    }

    /// The ring had no room for some stacks. This is known before any later record is taken.
    pub fn overflowed(&mut self, span: Span) {
        self.overflow = Some(span.join(self.overflow));
    }

    /// Any call has been entered.
    pub fn entered(&mut self, tracee: &Tracee, function: &Probed, entry: &Entry, slots: &[u64]) {
        let Some((copied_ns, registers, stack)) = self.arriving.remove(&entry.header.tid) else {
            return;
        };
        if !function.is_recorded || !function.spec.role.has_stack() {
            return;
        }
        // If this call's stack was lost, and the entry of the one before, the stack is that one's.
        self.overflow.take_if(|span| span.end_ns + DISORDER_NS < copied_ns);
        if self
            .overflow
            .is_some_and(|it| it.start_ns <= entry.header.time_ns && copied_ns <= it.end_ns)
        {
            return self.of(tracee).lose(entry.header.time_ns);
        }
        let slot = host_function_slot(&function.spec.function.name);
        let host_function = slot.and_then(|slot| slots.get(slot).copied());
        let job = Job { correlation: entry.correlation, registers, stack, host_function };
        self.of(tracee).ask(job, entry.header.time_ns);
    }

    /// Whether a process has stacks that are still being unwound.
    pub fn is_busy(&mut self, owner: Owner) -> bool {
        self.processes.get_mut(&owner.process).is_some_and(Pairs::is_busy)
    }

    /// Gives the calls in `records` their stacks, and adds the `stack` records. A process's last
    /// records must not come while it [`is_busy`](Self::is_busy).
    pub fn complete(&mut self, records: &mut Vec<Record>) {
        let taken = std::mem::replace(records, Vec::with_capacity(records.len()));
        self.processes.values_mut().for_each(|pairs| pairs.release(records));
        for record in taken {
            let process = record.owner().map(|owner| owner.process);
            match (record, process.and_then(|process| self.processes.get_mut(&process))) {
                (Record::Call(call), Some(pairs)) => pairs.call(call, records),
                (Record::Exit(exit), Some(pairs)) => {
                    pairs.end(records);
                    self.processes.remove(&exit.owner.process);
                    records.push(Record::Exit(exit));
                }
                (record @ Record::End(_), _) => {
                    self.processes.drain().for_each(|(_, mut pairs)| pairs.end(records));
                    records.push(record);
                }
                (record, _) => records.push(record),
            }
        }
    }
}
