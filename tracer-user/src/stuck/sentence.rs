//! The verdict in words.

use std::collections::{BTreeMap, BTreeSet};

use hsatrace_trace::text::{count, counted, duration, short_names};

use super::{
    Cause, Observation, State, Verdict, resources,
    verdict::{Group, GroupKey, Job},
    words::{NAME_WIDTH, ranges, who},
};
use crate::{host::scan::listed, host::slurm::whole_job};

/// Further groups are only in the table.
const MAX_GROUPS_LISTED: usize = 4;

impl Verdict {
    /// What was not seen, and then the first sentence of each job that hangs, or else one for
    /// everything.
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
        let hung = jobs.iter().filter(|job| job.hangs());
        sentences.extend(hung.filter_map(|job| job.sentences().into_iter().next()));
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
        let unread = || self.observations.iter().filter(|seen| seen.unread_thread().is_some());
        if let Some(why) = unread().next().and_then(|seen| seen.unread_thread()?.unknown.as_ref()) {
            gaps.push(format!("a thread of {} may be waiting in a call ({why})", who(unread())));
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

    /// For a job that hangs: the cause, the victims, and what else bears on it.
    pub fn sentences(&self) -> Vec<String> {
        let mut sentences = self.blame.to_vec();
        if sentences.is_empty() {
            sentences.push(self.comparison());
            if self.members().nth(1).is_some()
                && self.members().any(|it| it.cause() == Some(Cause::Collective))
            {
                sentences.push(
                    "This is judged by queues alone, since that kernel's operation is not known. \
                     With several communicators, a rank that differs may only be waiting."
                        .into(),
                );
            }
        }
        let members = Vec::from_iter(self.members());
        sentences.extend(resources::remarks(&members));
        let mut notices = BTreeMap::<_, Vec<_>>::new();
        for seen in members {
            seen.notices.iter().for_each(|notice| notices.entry(notice).or_default().push(seen));
        }
        sentences
            .extend(notices.into_iter().map(|(notice, of)| format!("Of {}: {notice}.", who(of))));
        sentences
    }

    /// How its queues differ.
    fn comparison(&self) -> String {
        let is_read = |group: &&Group| group.key.state != State::Unreadable;
        let groups: Vec<_> = self.groups.iter().filter(is_read).collect();
        let usual = groups[0];
        let whose = match self.members().any(|seen| seen.state == State::Progressing) {
            true => format!(" of {}", who(self.members().filter(|s| s.cause().is_some()))),
            false => String::new(),
        };
        let time = watched(self.members());
        let opening = format!("No queue{whose}{}{} advanced in {time}", self.name(), self.gpus());
        let suspects: Vec<_> = self.members().filter(|seen| seen.suspect).collect();
        let is_alike = groups.len() == 1;
        let difference = match suspects.len() {
            _ if is_alike && usual.members.len() > 1 && self.groups.len() == 1 => {
                ", and none differs".to_owned()
            }
            count if is_alike || count == 0 || count == self.members().count() => String::new(),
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
        } else if has(Cause::Call) {
            "; a long call looks the same, so try a longer --for".to_owned()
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
        (_, Some(Cause::Call)) => format!("{is} still in {kernel}"),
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
