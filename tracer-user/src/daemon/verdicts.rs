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

/// What was found of some processes, such as those of one job.
struct Found {
    pids: Vec<u32>,
    records: Vec<Record>,
}

struct Watch {
    pids: Vec<u32>,
    /// Those among them whose hang was reported. Other jobs are no part of the incident.
    hung: Vec<u32>,
    thread: JoinHandle<Vec<Found>>,
}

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
        if let Some(watch) = self.next.iter_mut().find(|watch| watch.pids.contains(&hung)) {
            return watch.hung.push(hung);
        }
        let watched = pids.clone();
        match host::spawn("verdict", move || look(watched)) {
            Ok(thread) => self.next.push(Watch { pids, hung: vec![hung], thread }),
            Err(error) => log::warn!("the hang of pid {hung} gets no verdict: {error}"),
        }
    }

    pub fn add_incident(&mut self, name: String, snapshot: Snapshot) {
        self.waiting.push((name, snapshot, mem::take(&mut self.next)));
    }

    /// The incidents whose verdicts have come. A watch gives up by itself, so they all do.
    pub fn take_ready(&mut self, waits: bool) -> Vec<(String, Snapshot)> {
        let is_ready =
            |it: &mut (_, _, Vec<Watch>)| waits || it.2.iter().all(|it| it.thread.is_finished());
        let records = |Watch { hung, thread, .. }| {
            let found = thread.join().unwrap_or_default().into_iter();
            found
                .filter(move |it| it.pids.iter().any(|pid| hung.contains(pid)))
                .flat_map(|it| it.records)
        };
        let complete = |(name, mut snapshot, watches): (_, Snapshot, Vec<Watch>)| {
            snapshot.add(watches.into_iter().flat_map(records));
            (name, snapshot)
        };
        self.waiting.extract_if(.., is_ready).map(complete).collect()
    }
}

fn look(pids: Vec<u32>) -> Vec<Found> {
    let (watched, time_ns) = (stuck::watch(&pids, WATCH), clock::now_ns());
    let record =
        |suspects, text| Record::Verdict(hsatrace_trace::Verdict { time_ns, suspects, text });
    let none = |pids, why: String| Found {
        pids,
        records: vec![record(Vec::new(), vec![format!("No verdict: {why}.")])],
    };
    let Watched { observations, exited } = match watched {
        Ok(watched) => watched,
        Err(error) => return vec![none(pids, error.to_string())],
    };
    let of_job = |job: &Job| {
        let pid = |seen: &stuck::Observation| seen.process.owner.pid;
        let pids = job.members().map(pid).collect();
        let alone = Verdict::new(job.members().cloned().collect(), Unseen::default());
        let text = match (job.hangs(), alone.gaps().join("; ")) {
            (false, _) => alone.sentences(),
            (true, gaps) => {
                let gaps = Vec::from_iter(
                    (!gaps.is_empty()).then(|| format!("Not all was seen: {gaps}.")),
                );
                [job.sentences(), gaps, stacks::short_lines(job)].concat()
            }
        };
        let verdict = record(job.members().filter(|seen| seen.suspect).map(pid).collect(), text);
        let groups = stacks::all(job, time_ns).into_iter().map(Record::ThreadGroup);
        Found { pids, records: [verdict].into_iter().chain(groups).collect() }
    };
    let verdict = Verdict::new(observations, Unseen::default());
    let gone = exited
        .into_iter()
        .map(|pid| none(vec![pid], format!("pid {pid} ended before it was read")));
    verdict.jobs().iter().map(of_job).chain(gone).collect()
}
