//! Reads the inputs, and gives back their events as slices, grouped and in time order.

use std::{io, ops::Range};

use hsatrace_trace::{Barrier, Dispatch, Record, gaps::LossKind};

use super::{
    Request, Selection,
    estimates::Deferred,
    flows::{Flows, Links},
    in_window,
    slice::{Placer, Slice, Span, Work},
    subjects::{Subject, Subjects, Trace},
};
use crate::{
    Records,
    error::Result,
    spill::{Key, RecordSorter, SortedRecords},
};

/// In what order a format needs the slices.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// By process, those of a rank together, and with the flows from calls to their work.
    ProcessWithFlows,
    /// By process, then by the section that this gives. A record with none is left out.
    ProcessAndSection(fn(&Record) -> Option<u8>),
    /// By input. The subject of every slice is the input's machine.
    Trace,
}

pub(super) struct Timeline<'a> {
    sorted: SortedRecords,
    flows: Flows,
    progress: &'a dyn Fn(u64, u64),
    given: u64,
    total: u64,
}

struct Loader {
    order: Order,
    window: Selection,
    subjects: Subjects,
    sorter: RecordSorter,
    links: Links,
    total: u64,
}

/// Reads all the inputs.
pub(super) fn load(
    Request { inputs, window, progress }: Request<'_>,
    order: Order,
) -> Result<(Subjects, Timeline<'_>)> {
    let (subjects, sorter, links) = Default::default();
    let mut loader = Loader { order, window, subjects, sorter, links, total: 0 };
    for records in inputs {
        loader.read(records?)?;
    }
    let Loader { mut subjects, sorter, links, total, .. } = loader;
    subjects.settle();
    progress(0, total);
    let (sorted, flows) = (sorter.finish()?, links.join()?);
    Ok((subjects, Timeline { sorted, flows, progress, given: 0, total }))
}

impl Loader {
    fn read(&mut self, records: Records) -> Result<()> {
        self.subjects.begin_trace();
        let (mut placer, mut deferred, mut ended) =
            (Placer::default(), Deferred::new(self.window), false);
        for record in records {
            let record = record?;
            ended |= matches!(record, Record::End(_));
            let is_deferred = deferred.takes(&record)?;
            self.add(record, is_deferred, &mut placer)?;
        }
        if !ended {
            let cause = "it was cut short, so what came after its last record is unknown";
            self.add(Record::Loss(LossKind::Any.because(cause)), false, &mut placer)?;
        }
        let (machine, trace) = self.subjects.machine();
        let at = |offset: u64| trace.session.start_ns.saturating_add(offset);
        let Selection { from_ns, to_ns } = self.window;
        let drawn = deferred.finish((from_ns.map_or(0, at), to_ns.map_or(u64::MAX, at)))?;
        machine.caveats.is_thin = drawn.is_thin;
        Ok(drawn.each(&mut |record, span| self.push(record, span))?)
    }

    #[inline(always)]
    fn add(&mut self, record: Record, is_deferred: bool, placer: &mut Placer) -> io::Result<()> {
        let (subject, trace) = self.subjects.of(&record);
        match &record {
            Record::Dispatch(_) => subject.has_dispatched = true,
            Record::Exit(exit) => subject.exit_ns = Some(exit.time_ns),
            _ => {}
        }
        let Some(span) = placer.place(&record) else {
            match record {
                Record::Session(session) => {
                    (placer.now_ns, trace.session) = (session.start_ns, *session);
                }
                Record::End(end) => trace.end_ns = trace.end_ns.max(end.time_ns),
                Record::Agent(agent) => trace.add_agent(*agent),
                _ => subject.describe(record),
            }
            return Ok(());
        };
        trace.end_ns = placer.now_ns;
        if is_deferred { Ok(()) } else { self.push(record, span) }
    }

    #[inline(always)]
    fn push(&mut self, mut record: Record, span: Span) -> io::Result<()> {
        let (subject, trace) = self.subjects.of(&record);
        if !in_window(self.window, trace.session.start_ns, &record, span) {
            return Ok(());
        }
        subject.caveats.note(&record);
        let subject_group = (subject.rank_leader as u64) << 36 | (subject.number as u64) << 8;
        let group = match self.order {
            Order::ProcessWithFlows => subject_group,
            Order::ProcessAndSection(section) => match section(&record) {
                Some(section) => subject_group | u64::from(section),
                None => return Ok(()),
            },
            Order::Trace => (trace.machine as u64) << 8,
        };
        note_ids(&mut record, subject, trace);
        subject.events += 1;
        self.total += 1;
        let key = key(group, span, &record);
        if matches!(self.order, Order::ProcessWithFlows) {
            self.links.add(key, &record)?;
        }
        self.sorter.push(key, &record)
    }
}

/// Makes sure that what the record refers to can be looked up.
fn note_ids(record: &mut Record, subject: &mut Subject, trace: &mut Trace) {
    let (correlation, stream, gpus) = match record {
        Record::Dispatch(Dispatch { packet, .. }) | Record::Barrier(Barrier { packet, .. }) => {
            packet.gpu_id =
                packet.gpu_id.or_else(|| subject.queue_gpus.get(&packet.queue).copied());
            (packet.correlation, packet.stream, [packet.gpu_id, None])
        }
        Record::Copy(copy) => (copy.correlation, copy.stream, [copy.src_gpu_id, copy.dst_gpu_id]),
        Record::Memory(memory) => (memory.correlation, None, [memory.gpu_id, None]),
        Record::Call(call) => (Some(call.correlation), None, [None; 2]),
        Record::GpuSample(sample) => (None, None, [Some(sample.gpu_id), None]),
        _ => return,
    };
    subject.last_correlation = subject.last_correlation.max(correlation.unwrap_or(0));
    subject.add_stream(stream);
    gpus.into_iter().for_each(|gpu_id| trace.ensure_gpu(gpu_id));
}

// Of slices that start together, work of no length is first, since its queue had it first. Then
// each slice comes before those that it contains, and a call before the calls that it made.
const NO_LENGTH: u64 = 0;
const NEVER_ENDED: u64 = 1;

fn key(group: u64, span: Span, record: &Record) -> Key {
    let end = match span.end_ns {
        None => NEVER_ENDED,
        Some(end) if end == span.start_ns && Work::of(record).is_some() => NO_LENGTH,
        Some(end) => !end,
    };
    let depth = if let Record::Call(call) = record { call.correlation } else { 0 };
    [group, span.start_ns, end, depth]
}

fn span([_, start_ns, end, _]: Key) -> Span {
    let end_ns = match end {
        NEVER_ENDED => None,
        NO_LENGTH => Some(start_ns),
        _ => Some(!end),
    };
    Span { start_ns, end_ns }
}

impl Timeline<'_> {
    fn next_number(&self) -> Option<usize> {
        self.sorted.peek().map(|[group, ..]| (group >> 8) as usize & ((1 << 28) - 1))
    }

    /// The subject of the next slice.
    pub fn next_subject<'s>(&self, subjects: &'s Subjects) -> Option<&'s Subject> {
        self.next_number().map(|number| &subjects.all[number])
    }

    /// The next slice, unless `subject` has no more.
    pub fn next(&mut self, subject: &Subject) -> io::Result<Option<Slice>> {
        Ok(self.next_keyed(subject)?.map(|(_, slice)| slice))
    }

    /// The next slice, with the ids of the flows that start at a call or end at work.
    #[inline(always)]
    pub fn next_with_flows(
        &mut self,
        subject: &Subject,
    ) -> io::Result<Option<(Slice, Range<u64>)>> {
        let Some((key, slice)) = self.next_keyed(subject)? else { return Ok(None) };
        let flows = self.flows.of(key, &slice.record)?;
        Ok(Some((slice, flows)))
    }

    #[inline(always)]
    fn next_keyed(&mut self, subject: &Subject) -> io::Result<Option<(Key, Slice)>> {
        if self.next_number() != Some(subject.number) {
            return Ok(None);
        }
        self.given += 1;
        if self.given.is_multiple_of(1 << 14) {
            (self.progress)(self.given, self.total);
        }
        Ok(self.sorted.next()?.map(|(key, record)| (key, Slice { span: span(key), record })))
    }
}
