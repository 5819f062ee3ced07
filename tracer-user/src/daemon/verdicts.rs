//! Looks into each hang as `stuck` does, while its processes are still there, and adds the verdict
//! and the stacks to its incident.

use std::{mem, thread::JoinHandle, time::Duration};

use hsatrace_trace::Record;

use super::recorder::Snapshot;
use crate::{
    host::{self, clock},
    stuck::{self, Job, Unseen, Verdict, Watched, stacks},
};

/// The hang has lasted `hang_after` already. This ends before the snapshot is due, by default.
const WATCH: Duration = Duration::from_secs(1);

/// A watch, and the processes that it is of.
type Watch = (Vec<u32>, JoinHandle<Vec<Record>>);

#[derive(Default)]
pub struct Verdicts {
    /// Those for the next incident.
    next: Vec<Watch>,
    /// Incidents that wait for theirs, each with the name of its file.
    waiting: Vec<(String, Snapshot, Vec<Watch>)>,
}

impl Verdicts {
    /// `pids` are the processes that may be of the job of `hung`.
    pub fn ask(&mut self, hung: u32, pids: Vec<u32>) {
        if self.next.iter().any(|(watched, _)| watched.contains(&hung)) {
            return;
        }
        let watched = pids.clone();
        match host::spawn("verdict", move || records(&watched)) {
            Ok(thread) => self.next.push((pids, thread)),
            Err(error) => log::warn!("the hang of pid {hung} gets no verdict: {error}"),
        }
    }

    pub fn add_incident(&mut self, name: String, snapshot: Snapshot) {
        self.waiting.push((name, snapshot, mem::take(&mut self.next)));
    }

    /// The incidents whose verdicts have come. A watch gives up by itself, so they all do.
    pub fn take_ready(&mut self, waits: bool) -> Vec<(String, Snapshot)> {
        let is_ready =
            |it: &mut (_, _, Vec<Watch>)| waits || it.2.iter().all(|it| it.1.is_finished());
        let complete = |(name, mut snapshot, watches): (_, Snapshot, Vec<Watch>)| {
            snapshot
                .add(watches.into_iter().flat_map(|(_, thread)| thread.join().unwrap_or_default()));
            (name, snapshot)
        };
        self.waiting.extract_if(.., is_ready).map(complete).collect()
    }
}

fn records(pids: &[u32]) -> Vec<Record> {
    let watched = stuck::watch(pids, WATCH);
    let time_ns = clock::now_ns();
    let record =
        |suspects, text| Record::Verdict(hsatrace_trace::Verdict { time_ns, suspects, text });
    let verdict = match watched {
        Ok(Watched { observations, exited }) => {
            Verdict::new(observations, Unseen { exited, gaps: Vec::new() })
        }
        Err(error) => return vec![record(Vec::new(), vec![format!("No verdict: {error}.")])],
    };
    let jobs = verdict.jobs();
    let of_job = |job: &Job| {
        let suspects = job.members().filter(|seen| seen.suspect).map(|seen| seen.process.owner.pid);
        let verdict =
            record(suspects.collect(), [job.sentences(), stacks::short_lines(job)].concat());
        Vec::from_iter(
            [verdict]
                .into_iter()
                .chain(stacks::all(job, time_ns).into_iter().map(Record::ThreadGroup)),
        )
    };
    let records = Vec::from_iter(jobs.iter().filter(|job| job.hangs()).flat_map(of_job));
    if records.is_empty() { vec![record(Vec::new(), verdict.sentences())] } else { records }
}
