//! Looks into each hang as `stuck` does, while its processes are still there, and adds the verdict
//! and the stacks to its incident.

use std::{
    io,
    sync::{Arc, OnceLock},
    thread::JoinHandle,
    time::Duration,
};

use hsatrace_analysis::frames;
use hsatrace_trace::{Incident, Process, Record};

use super::{fate::line_text, recorder::Snapshot};
use crate::{
    host::{self, clock},
    stuck::{self, Job, Observation, State, Unseen, Verdict, Watched, stacks},
};

/// The hang has lasted `hang_after` already. This ends before the snapshot is due, by default.
const WATCH: Duration = Duration::from_secs(1);

/// What was found of some processes, such as those of one job.
struct Found {
    pids: Vec<u32>,
    records: Vec<Record>,
}

struct Watch {
    /// The name of the file that it is for.
    file: String,
    pids: Vec<u32>,
    /// Those among them whose hang was reported. Other jobs are no part of the incident.
    hung: Vec<u32>,
    /// The line that each process waits in, by pid.
    lines: Arc<OnceLock<Vec<(u32, String)>>>,
    thread: JoinHandle<Vec<Found>>,
}

#[derive(Default)]
pub struct Verdicts {
    watches: Vec<Watch>,
    /// The files that wait for theirs, by name.
    waiting: Vec<(String, Vec<Incident>, Snapshot)>,
}

impl Verdicts {
    /// `processes` are those that may be of the job of `hung`.
    pub fn ask<'a>(&mut self, file: &str, hung: u32, processes: impl Iterator<Item = &'a Process>) {
        if let Some(watch) =
            self.watches.iter_mut().find(|it| it.file == file && it.pids.contains(&hung))
        {
            return watch.hung.push(hung);
        }
        let processes = Vec::from_iter(processes.cloned());
        let (pids, lines) =
            (Vec::from_iter(processes.iter().map(|it| it.owner.pid)), Arc::new(OnceLock::new()));
        let (its_pids, its_lines) = (pids.clone(), lines.clone());
        let watch = move || {
            let watched = stuck::watch(&its_pids, WATCH);
            let observations = watched.iter().flat_map(|it| &it.observations);
            its_lines.get_or_init(|| observations.filter_map(waiting_line).collect());
            explain(watched, &processes)
        };
        match host::spawn("verdict", watch) {
            Ok(thread) => self.watches.push(Watch {
                file: file.into(),
                pids,
                hung: vec![hung],
                lines,
                thread,
            }),
            Err(error) => log::warn!("the hang of pid {hung} gets no verdict: {error}"),
        }
    }

    /// The line that a hung process waits in, if it has one, once its watch is over.
    pub fn line(&self, pid: u32) -> Option<Option<String>> {
        let lines = self.watches.iter().rfind(|watch| watch.hung.contains(&pid))?.lines.get()?;
        Some(lines.iter().find(|line| line.0 == pid).map(|line| line.1.clone()))
    }

    pub fn add_file(&mut self, name: String, incidents: Vec<Incident>, snapshot: Snapshot) {
        self.waiting.push((name, incidents, snapshot));
    }

    /// The files whose verdicts have come. A watch gives up by itself, so they all do.
    pub fn take_ready(&mut self, waits: bool) -> Vec<(String, Snapshot)> {
        let is_over =
            |file: &str| self.watches.iter().all(|it| it.file != file || it.thread.is_finished());
        let ready = Vec::from_iter(self.waiting.extract_if(.., |it| waits || is_over(&it.0)));
        let records = |Watch { hung, thread, .. }| {
            let found = thread.join().unwrap_or_default().into_iter();
            found
                .filter(move |it| it.pids.iter().any(|pid| hung.contains(pid)))
                .flat_map(|it| it.records)
        };
        let complete = |(name, mut incidents, mut snapshot): (String, Vec<Incident>, Snapshot)| {
            for hang in incidents.iter_mut().filter(|it| it.cause == "hang") {
                hang.line = hang.owner.and_then(|owner| self.line(owner.pid)?);
            }
            snapshot.lead_with(incidents);
            snapshot.add(self.watches.extract_if(.., |it| it.file == name).flat_map(records));
            (name, snapshot)
        };
        ready.into_iter().map(complete).collect()
    }
}

/// That of a thread that stays in a call of ROCm, or else of the main thread.
fn waiting_line(seen: &Observation) -> Option<(u32, String)> {
    let pid = seen.process.owner.pid;
    let threads = seen.threads.iter().filter(|it| it.call.is_some() && it.stayed || it.tid == pid);
    let lines =
        threads.filter_map(|it| Some((it.call.is_none(), &it.frames[frames::line(&it.frames)?])));
    Some((pid, line_text(lines.min_by_key(|line| line.0)?.1)))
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
        let pid = |seen: &Observation| seen.process.owner.pid;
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
    use crate::stuck::QueueState;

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
