//! The flight recorder: the last moments of every process, as a ring of a trace's own chunks.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, Write},
};

use hsatrace_trace::{
    Chunk, Encoder, End, Incident, Memory, MemoryOp, Operation, Record, Session, Writer,
    gaps::{CoverageKind, GapTally, LossKind},
};
use rustc_hash::FxHashMap;

use super::settings;
use crate::host::clock;

/// The limit for each process. Further records go into the ring, and age with it.
const MAX_CONTEXT_RECORDS: usize = 8192;
const MAX_UNFINISHED: usize = 16_384;
/// For each process. A further one is known only while it is in the ring.
const MAX_ALLOCATIONS: usize = 1 << 14;

#[derive(Default)]
pub struct Recorder {
    encoder: Box<Encoder>,
    /// The ring: each chunk, with the time at which it was sealed.
    chunks: VecDeque<(u64, Chunk)>,
    bytes: usize,
    /// The ring has all that came after this.
    start_ns: u64,
    /// What later records refer to, by process, and under 0 for the machine.
    context: BTreeMap<u32, Vec<Record>>,
    /// Intermittent gaps age with the ring. This remembers those that are still open by then.
    gaps: GapTally,
    /// When each process ended. Its context goes when the ring has passed that.
    ended: VecDeque<(u64, u32)>,
    /// What has begun and not ended, however long ago. A hang is made of these.
    unfinished: FxHashMap<Operation, Record>,
    /// The allocations that are live, by process and address. They tell what a fault hit.
    allocations: BTreeMap<u32, BTreeMap<u64, Memory>>,
}

/// A whole trace, which shares its chunks with the ring.
pub struct Snapshot {
    head: Vec<Record>,
    chunks: Vec<Chunk>,
    tail: Vec<Record>,
}

#[inline]
fn misses_frees(record: &Record) -> bool {
    match record {
        Record::Loss(loss) => LossKind::of(loss) == LossKind::Memory,
        Record::Coverage(it) => !it.covered && CoverageKind::of(it) == CoverageKind::Memory,
        _ => false,
    }
}

impl Recorder {
    #[inline]
    pub fn add(&mut self, record: Record) {
        if misses_frees(&record) {
            self.forget_allocations(record.owner().map(|owner| owner.process));
        }
        match &record {
            Record::Begun(_) => {
                let operation =
                    record.operation().filter(|_| self.unfinished.len() < MAX_UNFINISHED);
                if let Some(operation) = operation {
                    self.unfinished.insert(operation, record);
                    return;
                }
            }
            Record::Coverage(coverage) if CoverageKind::of(coverage).is_intermittent() => {
                self.gaps.add(&record)
            }
            Record::Agent(_)
            | Record::Process(_)
            | Record::Thread(_)
            | Record::Queue(_)
            | Record::CodeObject(_)
            | Record::Kernel(_)
            | Record::Name(_)
            | Record::Coverage(_) => {
                let number = record.owner().map_or(0, |owner| owner.process);
                let context = self.context.entry(number).or_default();
                if context.len() < MAX_CONTEXT_RECORDS {
                    return context.push(record);
                }
            }
            &Record::Memory(memory @ Memory { owner, address: Some(address), op, .. }) => {
                let live = self.allocations.entry(owner.process).or_default();
                live.remove(&address.0);
                if op == MemoryOp::Allocate && live.len() < MAX_ALLOCATIONS {
                    live.insert(address.0, memory);
                }
            }
            Record::Exit(exit) => {
                self.ended.push_back((clock::now_ns(), exit.owner.process));
                self.unfinished.retain(|_, begun| begun.owner() != Some(exit.owner));
            }
            _ if self.unfinished.is_empty() => {}
            _ => _ = record.operation().map(|operation| self.unfinished.remove(&operation)),
        }
        self.encode(|encoder| encoder.push(&record));
    }

    fn forget_allocations(&mut self, process: Option<u32>) {
        self.allocations.retain(|&key, _| process.is_some_and(|process| key != process));
    }

    /// Keeps the chunk that `step` seals, if it seals one.
    fn encode(&mut self, step: impl FnOnce(&mut Encoder) -> io::Result<Option<Chunk>>) {
        match step(&mut self.encoder) {
            Ok(Some(chunk)) => {
                self.bytes += chunk.bytes();
                self.chunks.push_back((clock::now_ns(), chunk));
            }
            Ok(None) => {}
            Err(error) => log::warn!("the flight recorder has lost a chunk: {error}"),
        }
    }

    /// Seals the open chunk, and drops those that are past the limit on age or on memory.
    pub fn tick(&mut self, now_ns: u64, limits: &settings::Recorder) {
        self.encode(Encoder::seal);
        let old_ns = now_ns.saturating_sub(limits.window.as_nanos() as u64);
        while let Some((sealed_ns, chunk)) =
            self.chunks.pop_front_if(|first| first.0 < old_ns || self.bytes as u64 > limits.memory)
        {
            (self.start_ns, self.bytes) = (sealed_ns, self.bytes - chunk.bytes());
        }
        while let Some((_, number)) = self.ended.pop_front_if(|ended| ended.0 <= self.start_ns) {
            self.context.remove(&number);
            self.gaps.forget(number);
            self.forget_allocations(Some(number));
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn snapshot(&mut self, session: &Session, reason: &str) -> Snapshot {
        self.encode(Encoder::seal);
        let (now, start_ns) = (clock::pair(), self.start_ns.max(session.start_ns));
        let session = Session {
            // A new id, so that tools which gather snapshots take each as a trace of its own.
            id: format!("{}{:012x}", &session.id[..24], fastrand::u64(..1 << 48)),
            start_ns,
            start_time: Some(clock::rfc3339(start_ns)),
            ..session.clone()
        };
        let mut head = vec![Record::Session(Box::new(session))];
        head.extend(self.context.values().flatten().cloned());
        let old_gaps = self.gaps.open_gaps().into_iter().filter(|gap| gap.time_ns <= self.start_ns);
        head.extend(old_gaps.map(Record::Coverage));
        let older = self
            .allocations
            .values()
            .flat_map(BTreeMap::values)
            .filter(|memory| memory.time_ns < start_ns);
        head.extend(older.copied().map(Record::Memory));
        let mut unfinished: Vec<_> = self.unfinished.iter().collect();
        unfinished.sort_unstable_by_key(|(operation, _)| **operation);
        let end = End { time_ns: now.time_ns, reason: reason.into() };
        let tail = unfinished.into_iter().map(|(_, record)| record.clone());
        let tail = tail.chain([Record::Clock(now), Record::End(end)]).collect();
        Snapshot {
            head,
            chunks: self.chunks.iter().map(|(_, chunk)| chunk.clone()).collect(),
            tail,
        }
    }
}

impl Snapshot {
    /// They follow the `session` record, so that a list of incidents need not read further.
    pub fn lead_with(&mut self, incidents: Vec<Incident>) {
        self.head.splice(1..1, incidents.into_iter().map(|it| Record::Incident(Box::new(it))));
    }

    pub fn add(&mut self, records: impl Iterator<Item = Record>) {
        self.head.extend(records);
    }

    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut writer = Writer::new(out)?;
        self.head.iter().try_for_each(|record| writer.write(record))?;
        self.chunks.iter().try_for_each(|chunk| writer.write_chunk(chunk))?;
        self.tail.iter().try_for_each(|record| writer.write(record))?;
        writer.finish().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::{Dispatch, Exit, Owner, Packet, Process, Reader};

    use super::*;

    fn records(recorder: &mut Recorder) -> Vec<Record> {
        let (mut file, session) =
            (Vec::new(), Session { id: "0".repeat(36), ..Session::default() });
        recorder.snapshot(&session, "test").write(&mut file).unwrap();
        Reader::new(file.as_slice()).unwrap().map(Result::unwrap).collect()
    }

    #[test]
    fn gaps_that_have_ended_age_with_the_ring_and_an_open_one_stays() {
        let (mut recorder, owner) = (Recorder::default(), Some(Owner { pid: 7, process: 1 }));
        let open = CoverageKind::QueueSample.record(owner, 3, false, "unreadable");
        for (kind, owner) in [
            (CoverageKind::Process, None),
            (CoverageKind::Queue, None),
            (CoverageKind::QueueSample, owner),
        ] {
            recorder.add(Record::Coverage(kind.record(owner, 1, false, "held up")));
            recorder.add(Record::Coverage(kind.record(owner, 2, true, "resumed")));
        }
        recorder.add(Record::Coverage(open.clone()));
        let coverage = |recorder: &mut Recorder| {
            let mut records = records(recorder);
            records.retain(|record| matches!(record, Record::Coverage(_)));
            records
        };
        assert_eq!(coverage(&mut recorder).len(), 7);
        recorder.tick(u64::MAX, &settings::Recorder::default());
        assert_eq!(coverage(&mut recorder), [Record::Coverage(open)]);
    }

    #[test]
    fn the_ring_stays_small_and_keeps_what_its_records_need() {
        let owner = |process| Owner { pid: process, process };
        let dispatch = |index| {
            let packet = Packet {
                owner: owner(1),
                index,
                submit_ns: Some(fastrand::u64(..1 << 60)),
                ..Packet::default()
            };
            Record::Dispatch(Dispatch { packet, ..Dispatch::default() })
        };
        let limits = settings::Recorder { memory: 64 << 10, ..Default::default() };
        let mut recorder = Recorder::default();
        for number in [1, 2] {
            recorder.add(Record::Process(
                Process { owner: owner(number), ..Process::default() }.into(),
            ));
        }
        recorder.add(Record::Exit(Exit { owner: owner(2), ..Exit::default() }));
        [0, 1].into_iter().for_each(|index| recorder.add(Record::Begun(dispatch(index).into())));
        for index in 1..=50_000 {
            recorder.add(dispatch(index));
            if index % 1000 == 0 {
                recorder.tick(clock::now_ns(), &limits);
                assert!(recorder.bytes() <= 64 << 10);
            }
        }
        let (mut processes, mut indexes) = (Vec::new(), Vec::new());
        for record in records(&mut recorder) {
            match record {
                Record::Process(process) => processes.push(process.owner),
                Record::Dispatch(dispatch) => indexes.push(dispatch.packet.index),
                _ => {}
            }
        }
        assert_eq!((processes, indexes.pop()), (vec![owner(1)], Some(0)));
        assert!(indexes[0] > 30_000 && indexes.iter().copied().eq(indexes[0]..=50_000));
    }
}
