//! Stacks: gathers the copy that precedes a call's entry or a sampled launch, has it unwound, and
//! puts the result in the record.
//!
//! Unwinding reads the process's files, so it has a thread for each process. A call whose stack is
//! not ready is held back; nothing else is.

mod idle;
mod namer;
mod pairs;
mod worker;

use hsatrace_trace::{LaunchSample, Owner, Record};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::wire::{Entry, Header, Launch, PythonFrame, PythonStart, StackStart};

use self::{
    pairs::Pairs,
    worker::{Job, Subject},
};
use crate::{
    catalog::{Probed, host_function_slot},
    correlate::Span,
    discover::Tracee,
    stack::{Capture, Registers},
};

/// Only stacks whose entries were lost stay long enough to come near this.
const MAX_ARRIVING: usize = 4096;
/// Far more than the ring's order differs from the order in time.
const DISORDER_NS: u64 = 100_000_000;

#[derive(Default)]
pub struct Stacks {
    samples_idle: bool,
    /// By thread: the stack that is arriving, and its time.
    arriving: FxHashMap<u32, (u64, Capture)>,
    /// The times between which the ring has lately had no room for some stacks.
    overflow: Option<Span>,
    /// By the `process` of the records.
    processes: FxHashMap<u32, Pairs>,
    /// Those whose own record has been emitted, so that others may follow.
    announced: FxHashSet<u32>,
}

impl Stacks {
    pub fn new(samples_idle: bool) -> Self {
        Self { samples_idle, ..Self::default() }
    }

    fn of(&mut self, tracee: &Tracee) -> &mut Pairs {
        let start = || Pairs::new(tracee.owner(), tracee.program.clone(), self.samples_idle);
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
        let (native, python, lead) = Default::default();
        let capture = Capture { registers, native, python, lead };
        self.arriving.insert(header.tid, (header.time_ns, capture));
    }

    pub fn chunk(&mut self, tid: u32, bytes: &[u8]) {
        if let Some((_, capture)) = self.arriving.get_mut(&tid) {
            capture.native.extend_from_slice(bytes);
        }
    }

    pub fn python(&mut self, tid: u32, start: &PythonStart, frames: &[PythonFrame]) {
        if let Some((_, Capture { python, lead, .. })) = self.arriving.get_mut(&tid) {
            let copy = if start.is_lead == 0 { python } else { lead };
            copy.start = *start;
            copy.frames.extend_from_slice(frames);
        }
    }

    /// The ring had no room for some stacks. This is known before any later record is taken.
    pub fn overflowed(&mut self, span: Span) {
        self.overflow = Some(span.join(self.overflow));
    }

    /// Any call has been entered.
    pub fn entered(&mut self, tracee: &Tracee, function: &Probed, entry: &Entry, slots: &[u64]) {
        let Entry { header: Header { tid, time_ns, .. }, correlation, .. } = *entry;
        let Some((copied_ns, capture)) = self.arriving.remove(&tid) else { return };
        if !function.is_recorded || !function.spec.has_stack() {
            return;
        }
        // If this call's stack was lost, and the entry of the one before, the stack is that one's.
        self.overflow.take_if(|span| span.end_ns + DISORDER_NS < copied_ns);
        if self.overflow.is_some_and(|it| it.start_ns <= time_ns && copied_ns <= it.end_ns) {
            return self.of(tracee).lose(time_ns);
        }
        let slot = host_function_slot(&function.spec.function.name);
        let host_function = slot.and_then(|slot| slots.get(slot).copied());
        let launcher = function.spec.role.launches().then_some(tid);
        let subject = Subject::Call { correlation, host_function, launcher };
        self.of(tracee).ask(Job { capture, subject }, time_ns);
    }

    /// A doorbell has been sampled. That is sent only after its stack has been.
    pub fn launched(&mut self, tracee: &Tracee, header: &Header, launch: &Launch) {
        let (&Header { tid, time_ns, .. }, &Launch { queue, index, packets, weight }) =
            (header, launch);
        let Some((_, mut capture)) = self.arriving.remove(&tid) else { return };
        capture.registers.is_return_address = false;
        let (owner, weight) = (tracee.owner(), weight as f64 / 1000.0);
        let sample = LaunchSample { owner, tid, time_ns, queue, index, packets, stack: 0, weight };
        self.of(tracee).ask(Job { capture, subject: Subject::Launch(sample) }, time_ns);
    }

    /// Whether a process that is about to end has stacks that are still being unwound.
    pub fn is_busy(&mut self, owner: Owner) -> bool {
        self.processes.get_mut(&owner.process).is_some_and(|pairs| {
            pairs.awaited_ns.get_or_insert_with(crate::host::clock::now_ns);
            pairs.is_busy()
        })
    }

    /// Gives the calls in `records` their stacks, and adds the `stack` records and the samples. A
    /// process's last records must not come while it [`is_busy`](Self::is_busy).
    pub fn complete(&mut self, records: &mut Vec<Record>) {
        let taken = std::mem::replace(records, Vec::with_capacity(records.len()));
        let is_last = matches!(taken.last(), Some(Record::End(_)));
        let announced = self.processes.iter_mut().filter(|it| self.announced.contains(it.0));
        announced.filter(|_| !is_last).for_each(|(_, pairs)| pairs.release(records));
        for record in taken {
            let process = record.owner().map(|owner| owner.process);
            match (record, process.and_then(|process| self.processes.get_mut(&process))) {
                (Record::Call(call), Some(pairs)) => pairs.call(call, records),
                (Record::Process(process), _) => {
                    self.announced.insert(process.owner.process);
                    records.push(Record::Process(process));
                }
                (Record::Exit(exit), pairs) => {
                    pairs.into_iter().for_each(|pairs| pairs.end(exit.time_ns, records));
                    self.processes.remove(&exit.owner.process);
                    self.announced.remove(&exit.owner.process);
                    records.push(Record::Exit(exit));
                }
                (Record::End(end), _) => {
                    self.processes.drain().for_each(|(_, mut it)| it.end(end.time_ns, records));
                    records.push(Record::End(end));
                }
                (record, _) => records.push(record),
            }
        }
    }
}
