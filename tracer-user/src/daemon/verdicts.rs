//! Looks into each hang as `stuck` does, while its processes are still there, and adds the verdict
//! and the stacks to its incident.

use std::{io, mem, thread::JoinHandle, time::Duration};

use hsatrace_trace::{Process, Record};

use super::recorder::Snapshot;
use crate::{
    host::{self, clock},
    stuck::{self, Job, State, Unseen, Verdict, Watched, stacks},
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
    /// `processes` are those that may be of the job of `hung`.
    pub fn ask<'a>(&mut self, hung: u32, processes: impl Iterator<Item = &'a Process>) {
        if let Some(watch) = self.next.iter_mut().find(|watch| watch.pids.contains(&hung)) {
            return watch.hung.push(hung);
        }
        let processes = Vec::from_iter(processes.cloned());
        let pids = Vec::from_iter(processes.iter().map(|it| it.owner.pid));
        let watched = pids.clone();
        match host::spawn("verdict", move || explain(stuck::watch(&watched, WATCH), &processes)) {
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

fn explain(watched: io::Result<Watched>, known: &[Process]) -> Vec<Found> {
    let time_ns = clock::now_ns();
    let record =
        |suspects, text| Record::Verdict(hsatrace_trace::Verdict { time_ns, suspects, text });
    let none = |pids, why: String| Found {
        pids,
        records: vec![record(Vec::new(), vec![format!("No verdict: {why}.")])],
    };
    let pids = known.iter().map(|it| it.owner.pid);
    let Watched { mut observations, exited } = match watched {
        Ok(watched) => watched,
        Err(error) => return vec![none(pids.collect(), error.to_string())],
    };
    // A process whose memory does not answer cannot show its rank or its job.
    for seen in observations.iter_mut().filter(|seen| seen.state == State::Unreadable) {
        if let Some(process) = known.iter().find(|it| it.owner.pid == seen.process.owner.pid) {
            seen.process = process.clone();
        }
    }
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

#[cfg(test)]
mod tests {
    use hsatrace_trace::Owner;

    use super::*;
    use crate::stuck::{Observation, QueueState};

    #[test]
    fn a_rank_whose_memory_does_not_answer_is_told_of_with_its_job() {
        let unknown = |pid| Process { owner: Owner { pid, process: pid }, ..Process::default() };
        let ranks = [0, 1].map(|rank| Process {
            rank: Some(rank),
            world_size: Some(2),
            ..unknown(100 + rank)
        });
        let waiting = Observation {
            process: ranks[0].clone(),
            state: State::Waiting,
            queues: vec![QueueState { pending: 1, stalled: true, ..QueueState::default() }],
            ..Observation::default()
        };
        let silent = Observation::unreadable(unknown(101), &io::Error::other("no answer"));
        let watched = Watched { observations: vec![waiting, silent], exited: Vec::new() };
        let found = explain(Ok(watched), &ranks);
        let [Found { records, .. }] = &found[..] else { panic!("they are not one job") };
        let Record::Verdict(verdict) = &records[0] else { panic!("there is no verdict") };
        let text = verdict.text.join(" ");
        assert!(text.contains("rank 1 could not be read") && !text.contains("not seen"), "{text}");
    }
}
