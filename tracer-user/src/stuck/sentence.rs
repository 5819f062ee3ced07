//! The verdict in words.

use std::collections::BTreeSet;

use hsatrace_trace::{
    Process,
    text::{count, counted, duration, short_names},
};

use super::{
    Cause, Observation, State, Verdict,
    verdict::{Group, GroupKey, Job},
};
use crate::{host::scan::listed, host::slurm::whole_job};

const NAME_WIDTH: usize = 56;
/// Further groups are only in the table.
const MAX_GROUPS_LISTED: usize = 4;
const MAX_PIDS_LISTED: usize = 8;

impl Verdict {
    /// What was not seen, and then a sentence for each job that hangs, or else one for everything.
    pub fn sentences(&self) -> Vec<String> {
        let (jobs, mut sentences, gaps) = (self.jobs(), self.exits(), self.gaps().join("; "));
        let hangs = self.has_hang() || self.is_unsure();
        sentences.extend(match (self.states(), gaps.is_empty()) {
            (_, false) if hangs => Some(format!("Not all was seen: {gaps}.")),
            (Some((time, states)), true) => {
                (!hangs).then(|| format!("No hang in {time}: {states}."))
            }
            (Some((time, states)), false) => {
                Some(format!("No verdict: {gaps}. Of what was seen for {time}, {states}."))
            }
            (None, false) => Some(format!("No verdict: {gaps}.")),
            (None, true) => None,
        });
        for job in jobs.iter().filter(|job| job.hangs()) {
            sentences.extend(super::resources::remarks(&Vec::from_iter(job.members())));
            sentences.push(job.sentence());
        }
        sentences
    }

    fn exits(&self) -> Vec<String> {
        let pids = &self.unseen.exited;
        let (pid, is) = if pids.len() == 1 { ("Pid", "is") } else { ("Pids", "are") };
        let sentence = format!("{pid} {} {is} not running any more.", listed(pids));
        Vec::from_iter((!pids.is_empty()).then_some(sentence))
    }

    /// Each thing that is missing, with what to do. A hung job's sentence names its own ranks.
    pub fn gaps(&self) -> Vec<String> {
        let mut gaps = self.unseen.gaps.clone();
        let unreadable = || self.observations.iter().filter(|seen| seen.state == State::Unreadable);
        if let Some(first) = unreadable().next() {
            let host = first.host.as_ref().map(|host| format!("on {host}: ")).unwrap_or_default();
            let error = first.error.as_deref().unwrap_or("no reason is given");
            gaps.push(format!("{} could not be read ({host}{error})", who(unreadable())));
        }
        let jobs = self.jobs();
        let running = jobs.iter().filter(|job| !job.hangs());
        gaps.extend(running.filter_map(|job| job.missing(&job.name())));
        gaps
    }

    /// How long the readable processes were watched, and what they did.
    fn states(&self) -> Option<(String, String)> {
        let all =
            Vec::from_iter(self.observations.iter().filter(|it| it.state != State::Unreadable));
        all.first()?;
        let moving = all.iter().filter(|seen| seen.state == State::Progressing).count();
        let stalled =
            all.iter().flat_map(|seen| &seen.queues).filter(|queue| queue.stalled).count();
        let parts = [
            (moving, "process is progressing", "processes are progressing"),
            (all.len() - moving, "process is idle", "processes are idle"),
            (stalled, "queue did not advance", "queues did not advance"),
        ];
        let parts = parts.into_iter().filter(|part| part.0 > 0);
        let parts =
            Vec::from_iter(parts.map(|(number, one, many)| counted(number as u64, one, many)));
        Some((watched(all.into_iter()), parts.join(", and ")))
    }
}

impl Job<'_> {
    /// ` of job 81723`, or nothing.
    fn name(&self) -> String {
        let job = whole_job(&self.groups[0].members[0].process);
        job.map(|job| format!(" of job {job}")).unwrap_or_default()
    }

    /// ` on GPU 42924` if a process hangs on one GPU and works on another, or else nothing.
    fn gpus(&self) -> String {
        let held = || self.members().filter(|seen| seen.blocker().is_some());
        let works = held().any(|seen| seen.queues.iter().any(|queue| queue.gpu_progressing));
        let ids: BTreeSet<_> = held().filter_map(|seen| seen.blocker()?.gpu_id).collect();
        let plural = if ids.len() == 1 { "" } else { "s" };
        if works { format!(" on GPU{plural} {}", ranges(ids)) } else { String::new() }
    }

    fn missing(&self, of_job: &str) -> Option<String> {
        let missing = Some(self.missing_ranks()).filter(|missing| !missing.is_empty())?;
        let (ranks, was) = if missing.len() == 1 { ("rank", "was") } else { ("ranks", "were") };
        let missing = ranges(missing);
        Some(format!(
            "{ranks} {missing}{of_job} {was} not seen on a GPU, and may have exited or need to be added with -p or --merge"
        ))
    }

    fn sentence(&self) -> String {
        let is_read = |group: &&Group| group.key.state != State::Unreadable;
        let groups: Vec<_> = self.groups.iter().filter(is_read).collect();
        let (usual, odd) = (groups[0], &groups[1..]);
        let whose = match self.members().any(|seen| seen.state == State::Progressing) {
            true => format!(" of {}", who(self.members().filter(|s| s.cause().is_some()))),
            false => String::new(),
        };
        let time = watched(self.members());
        let opening = format!("No queue{whose}{}{} advanced in {time}", self.name(), self.gpus());
        let suspects: Vec<_> = odd.iter().flat_map(|group| group.members.iter().copied()).collect();
        let difference = match suspects.len() {
            0 if usual.members.len() == 1 || groups.len() < self.groups.len() => String::new(),
            0 => ", and none differs".to_owned(),
            1 => format!(", and {} differs", who(suspects)),
            _ => format!(", and {} differ", who(suspects)),
        };
        let described = &groups[..groups.len().min(MAX_GROUPS_LISTED)];
        let names: Vec<_> =
            described.iter().map(|group| group.key.kernel.unwrap_or_default().0).collect();
        let names = short_names(&names, NAME_WIDTH);
        let mut doings =
            described.iter().zip(&names).map(|(group, name)| doing(group, name, &usual.key));
        let first = doings.next().unwrap_or_default();
        let others: Vec<_> = doings.collect();
        let contrast = if others.is_empty() { "" } else { ", while " };
        let (others, doubt) = (others.join(", and "), self.doubt());
        format!("{opening}{difference}: {first}{contrast}{others}{doubt}.")
    }

    /// What else could explain it.
    fn doubt(&self) -> String {
        let has = |cause| self.groups.iter().any(|group| group.key.cause == Some(cause));
        if let Some(missing) = self.missing("") {
            format!("; {missing}")
        } else if has(Cause::Kernel) || has(Cause::Collective) && self.groups.len() == 1 {
            "; a long kernel looks the same, so try a longer --for".to_owned()
        } else {
            String::new()
        }
    }
}

/// What a group does, as it differs from what is `usual` in its job.
fn doing(group: &Group, kernel: &str, usual: &GroupKey) -> String {
    let own = &group.key;
    let (is, has, waits) =
        if group.members.len() == 1 { ("is", "has", "waits") } else { ("are", "have", "wait") };
    let what = match (own.state, own.cause) {
        (State::Progressing, _) => format!("{is} still running kernels"),
        (State::Absent, _) if own.collectives > usual.collectives => format!("{has} gone past it"),
        (State::Absent, _) => format!("{has} not launched it"),
        (_, None) => format!("{is} idle"),
        (_, Some(Cause::Collective)) => format!("{waits} in {}", collective(own, kernel, usual)),
        (_, Some(Cause::Kernel)) => format!("{waits} for the kernel {kernel}"),
        (_, Some(Cause::Unsure)) if kernel.is_empty() => {
            format!("{waits} for a packet, and hsatrace cannot tell which")
        }
        (_, Some(Cause::Unsure)) => {
            format!("may be waiting for the kernel {kernel}, but hsatrace cannot tell on this GPU")
        }
        (_, Some(Cause::Unpublished)) => format!("{has} reserved a slot and not published it"),
        (_, Some(Cause::Barrier)) => format!("{waits} at a barrier"),
        (_, Some(Cause::OtherPacket)) => format!("{waits} for a packet that is no kernel"),
    };
    format!("{} {what}", who(group.members.iter().copied()))
}

fn collective(own: &GroupKey, kernel: &str, usual: &GroupKey) -> String {
    let ((name, grid), (usual_name, usual_grid)) =
        (own.kernel.unwrap_or_default(), usual.kernel.unwrap_or_default());
    match own.collectives.zip(usual.collectives) {
        _ if own == usual || name != usual_name => format!("the collective {kernel}"),
        Some((own, usual)) if own != usual => {
            let finished = counted(own, "collective", "collectives");
            format!("it after {finished} to their {}", count(usual))
        }
        _ if grid != usual_grid => "it with another grid".to_owned(),
        _ => "it after other collectives than theirs".to_owned(),
    }
}

/// The shortest time that any of them was watched.
fn watched<'a>(all: impl Iterator<Item = &'a Observation>) -> String {
    all.filter_map(|seen| seen.watched_ns).min().map_or("the time watched".into(), duration)
}

/// `ranks 0-2,4`, or by pid if they do not each have a rank of their own. One alone has its label.
pub fn who<'a>(members: impl IntoIterator<Item = &'a Observation>) -> String {
    let members: Vec<_> = members.into_iter().map(|seen| &seen.process).collect();
    let ranks: BTreeSet<_> = members.iter().filter_map(|process| process.rank).collect();
    let plural = if members.len() == 1 { "" } else { "s" };
    if ranks.len() == members.len() {
        format!("rank{plural} {}", ranges(ranks))
    } else if let [Process { label: Some(label), owner, .. }] = members[..] {
        format!("pid {} ({label})", owner.pid)
    } else if members.len() > MAX_PIDS_LISTED {
        counted(members.len() as u64, "process", "processes")
    } else {
        let pids: Vec<_> = members.iter().map(|process| process.owner.pid.to_string()).collect();
        format!("pid{plural} {}", pids.join(","))
    }
}

/// `0-2,4`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers = Vec::from_iter(BTreeSet::from_iter(numbers));
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
