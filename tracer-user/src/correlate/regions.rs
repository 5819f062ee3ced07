//! `--selected-regions`: keeps only the work that began between a resume and a pause.
//!
//! Records come some time after their work began, so each is judged by what held then.

use std::collections::{BTreeSet, VecDeque};

use hsatrace_trace::{Barrier, Dispatch, Owner, Record, gaps::CoverageKind};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::catalog::Trace;

const MAX_SWITCHES: usize = 1 << 16;
const MAX_THREADS: usize = 1024;
const PAUSED: &str = "outside the selected regions, until roctxProfilerResume";
const RESUMED: &str = "roctxProfilerResume began a selected region";

/// What holds from one call on.
#[derive(Clone, Default)]
struct Switch {
    time_ns: u64,
    is_on: bool,
    /// The threads for which the opposite holds.
    except: Vec<u32>,
}

impl Switch {
    /// Without a thread, whether any is recorded.
    fn records(&self, tid: Option<u32>) -> bool {
        tid.map_or(self.is_on || !self.except.is_empty(), |tid| {
            self.is_on != self.except.contains(&tid)
        })
    }
}

pub struct Regions {
    traces: Vec<Trace>,
    start_ns: u64,
    /// By process, oldest first. Each starts paused.
    switches: FxHashMap<u32, VecDeque<Switch>>,
    /// The processes that have been said to be paused.
    announced: FxHashSet<u32>,
}

impl Regions {
    pub fn new(traces: &BTreeSet<Trace>, start_ns: u64) -> Self {
        let traces = traces.iter().copied().filter(|&trace| trace != Trace::Gpu).collect();
        Self { traces, start_ns, switches: Default::default(), announced: Default::default() }
    }

    /// Takes a pause or a resume, of one thread or of all.
    pub fn switch(
        &mut self,
        owner: Owner,
        tid: Option<u32>,
        is_on: bool,
        time_ns: u64,
        out: &mut Vec<Record>,
    ) {
        let switches = self.switches.entry(owner.process).or_default();
        if switches.is_empty() {
            switches.push_back(Switch::default());
        }
        let last = switches.back().cloned().unwrap_or_default();
        let time_ns = time_ns.max(last.time_ns);
        let mut next = Switch { time_ns, is_on, except: Vec::new() };
        if let Some(tid) = tid {
            next.is_on = last.is_on;
            next.except.extend(last.except.iter().filter(|&&other| other != tid).take(MAX_THREADS));
            next.except.extend((is_on != last.is_on).then_some(tid));
        }
        let covered = next.records(None);
        if switches.len() * (1 + next.except.len()) >= MAX_SWITCHES {
            switches.pop_front();
        }
        switches.push_back(next);
        if covered != last.records(None) {
            out.extend(self.coverage(owner, time_ns, covered));
        }
    }

    fn coverage(&self, owner: Owner, time_ns: u64, covered: bool) -> impl Iterator<Item = Record> {
        let (owner, cause) = (Some(owner), if covered { RESUMED } else { PAUSED });
        let record = move |&trace| CoverageKind::from(trace).record(owner, time_ns, covered, cause);
        self.traces.iter().map(record).map(Record::Coverage)
    }

    pub fn select(&mut self, out: &mut Vec<Record>) {
        for record in std::mem::take(out) {
            let mut paused = None;
            match &record {
                Record::Process(process) if self.announced.insert(process.owner.process) => {
                    paused =
                        Some((process.owner, process.start_ns.unwrap_or(0).max(self.start_ns)));
                }
                Record::Exit(exit) => {
                    self.switches.remove(&exit.owner.process);
                    self.announced.remove(&exit.owner.process);
                }
                _ if !self.keeps(&record) => continue,
                _ => {}
            }
            out.push(record);
            out.extend(paused.iter().flat_map(|&(owner, ns)| self.coverage(owner, ns, false)));
        }
    }

    fn keeps(&self, record: &Record) -> bool {
        let (tid, time_ns) = match record {
            Record::Begun(so_far) => return self.keeps(so_far),
            Record::Call(call) => (Some(call.tid), Some(call.start_ns)),
            Record::Dispatch(Dispatch { packet, .. }) | Record::Barrier(Barrier { packet, .. }) => {
                (packet.tid, packet.submit_ns.or(packet.start_ns))
            }
            Record::Copy(copy) => (copy.tid, copy.submit_ns),
            Record::Memory(memory) => (memory.tid, Some(memory.time_ns)),
            Record::Marker(marker) => (Some(marker.tid), marker.start_ns),
            Record::QueueSample(sample) => (None, Some(sample.start_ns)),
            Record::IdleSample(sample) => (Some(sample.tid), Some(sample.start_ns)),
            // Probes that arrive during a pause cover nothing yet.
            Record::Coverage(coverage) if coverage.covered => (None, Some(coverage.time_ns)),
            _ => return true,
        };
        let Some(owner) = record.owner() else { return true };
        let Some((switches, time_ns)) = self.switches.get(&owner.process).zip(time_ns) else {
            return false;
        };
        let until_ns = if let Record::QueueSample(run) = record { run.end_ns } else { time_ns };
        let [first, last] =
            [time_ns, until_ns].map(|ns| switches.partition_point(|switch| switch.time_ns <= ns));
        // What is older than every switch that is remembered is kept.
        first == 0 || switches.range(first - 1..last.max(first)).any(|switch| switch.records(tid))
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::Call;

    use super::*;

    #[test]
    fn a_call_is_judged_by_what_held_for_its_thread_when_it_began() {
        let mut regions = Regions::new(&Trace::ALL.into(), 0);
        for (thread, is_on, time_ns) in
            [(1, true, 10), (0, true, 20), (1, false, 30), (0, false, 40)]
        {
            regions.switch(
                Owner::default(),
                Some(thread).filter(|&tid| tid != 0),
                is_on,
                time_ns,
                &mut Vec::new(),
            );
        }
        let kept = |tid| {
            [5, 15, 25, 35, 45].map(|start_ns| {
                regions.keeps(&Record::Call(Call { tid, start_ns, ..Call::default() }))
            })
        };
        assert_eq!(kept(1), [false, true, true, false, false]);
        assert_eq!(kept(2), [false, false, true, true, false]);
    }
}
