//! When the flight recorder is saved unasked. No I/O.

use std::collections::VecDeque;

use hsatrace_trace::Incident;

use super::settings;

const HOUR_NS: u64 = 3_600_000_000_000;
/// More than a node has ranks.
pub const MAX_IN_FILE: usize = 256;
/// A user who makes up names for their jobs has the limits of this many.
const CLAIMED_WORKLOADS: usize = 4;

/// Kinds of incident, the least important first. Each has a rate limit of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// A hang that has just been found. It may only be ranks that wait through a checkpoint.
    Stall,
    /// A stall that has lasted as long as the alert waits.
    LastingStall,
    Failure,
}

/// Whose rate limit an incident counts against, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Charge {
    pub class: Class,
    pub uid: Option<u32>,
    /// Its job, pod or container, and whether its user could have chosen that name.
    pub workload: Option<(String, bool)>,
    pub time_ns: u64,
}

impl Charge {
    fn is_claimed(&self) -> bool {
        self.workload.as_ref().is_some_and(|workload| workload.1)
    }
}

/// A file whose snapshot waits a little, to hold what follows too.
#[derive(Debug, PartialEq)]
pub struct Pending {
    pub name: String,
    /// It is named for the first, and counts as that one's.
    pub incidents: Vec<Incident>,
    charge: Charge,
}

#[derive(Default)]
pub struct Incidents {
    pending: Vec<Pending>,
    last_hour: VecDeque<Charge>,
}

/// `20260301T140000Z-crash-1234.hsat`.
fn file_name(Incident { owner, time, cause, .. }: &Incident) -> String {
    let time = time.get(..19).unwrap_or_default().replace(['-', ':'], "");
    let pid = owner.map(|owner| format!("-{}", owner.pid)).unwrap_or_default();
    format!("{time}Z-{cause}{pid}.hsat")
}

/// What a file's name says, which is all that the first release's files do. It lacks the process.
pub fn from_file_name(name: &str) -> Option<(Incident, Option<u32>)> {
    let (time, rest) = name.strip_suffix(".hsat")?.split_once("Z-")?;
    let parts = [0..4, 4..6, 6..8, 9..11, 11..13, 13..15].map(|part| time.get(part));
    let [Some(year), Some(month), Some(day), Some(hour), Some(minute), Some(second)] = parts else {
        return None;
    };
    let numbered = rest.rsplit_once('-').and_then(|(cause, pid)| Some((cause, pid.parse().ok()?)));
    let (cause, pid) = numbered.map_or((rest, None), |(cause, pid)| (cause, Some(pid)));
    let time = format!("{year}-{month}-{day}T{hour}:{minute}:{second}Z");
    Some((Incident { time, cause: cause.into(), ..Incident::default() }, pid))
}

impl Incidents {
    /// Gives the name of its file, unless the rate limit refuses it. Each workload has limits of its
    /// own, so that one's crash loop cannot hide another's hang.
    pub fn report(
        &mut self,
        incident: &Incident,
        charge: Charge,
        limits: &settings::Recorder,
    ) -> Option<&str> {
        while self.last_hour.pop_front_if(|old| old.time_ns + HOUR_NS < charge.time_ns).is_some() {}
        let most = limits.snapshots_per_hour as usize;
        let alike =
            self.last_hour.iter().filter(|it| (it.class, it.uid) == (charge.class, charge.uid));
        let own = alike.clone().filter(|old| old.workload == charge.workload).count();
        let claimed = alike.filter(|old| old.is_claimed()).count();
        let is_allowed = own < most && (!charge.is_claimed() || claimed < most * CLAIMED_WORKLOADS);
        // A failure does not share a hang's file, which is among the first to be removed.
        let shared =
            self.pending.iter().position(|it| it.charge.class >= charge.class || !is_allowed);
        let place = shared.or(is_allowed.then_some(self.pending.len()))?;
        if shared.is_none() {
            self.last_hour.push_back(charge.clone());
            self.pending.push(Pending { name: file_name(incident), incidents: Vec::new(), charge });
        }
        let file = &mut self.pending[place];
        file.add(incident);
        Some(&file.name)
    }

    /// More is known of an incident. That goes into its file, if that is still pending.
    pub fn amend(&mut self, name: &str, incident: &Incident) {
        if let Some(file) = self.pending.iter_mut().find(|it| it.name == name) {
            file.add(incident);
        }
    }

    pub fn take_due(&mut self, now_ns: u64, limits: &settings::Recorder) -> Vec<Pending> {
        let is_due =
            |it: &mut Pending| it.charge.time_ns + limits.after.as_nanos() as u64 <= now_ns;
        self.pending.extract_if(.., is_due).collect()
    }
}

impl Pending {
    fn add(&mut self, new: &Incident) {
        let is_same = |old: &Incident| {
            (old.owner, &old.cause) == (new.owner, &new.cause)
                && (new.owner.is_some() || old.gpu_id == new.gpu_id)
        };
        match self.incidents.iter().position(is_same) {
            Some(place) => self.incidents[place] = new.clone(),
            None if self.incidents.len() < MAX_IN_FILE => self.incidents.push(new.clone()),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Class::*, *};

    /// Whether each is saved, at two an hour. Each is a minute, a class and a job.
    fn saved(all: &[(u64, Class, u32)], is_claimed: bool) -> Vec<bool> {
        let limits = settings::Recorder { snapshots_per_hour: 2, ..Default::default() };
        let mut incidents = Incidents::default();
        let is_saved = |&(minute, class, job): &(u64, Class, u32)| {
            let (time_ns, workload) = (minute * HOUR_NS / 60, Some((job.to_string(), is_claimed)));
            let charge = Charge { class, uid: Some(0), workload, time_ns };
            let report =
                |_| incidents.report(&Incident::default(), charge.clone(), &limits).is_some();
            let is_taken = (0..2).all(report);
            assert_eq!(incidents.take_due(time_ns, &limits), []);
            assert_eq!(incidents.take_due(u64::MAX, &limits).len(), usize::from(is_taken));
            is_taken
        };
        all.iter().map(is_saved).collect()
    }

    #[test]
    fn waits_use_up_only_their_own_workloads_snapshots_of_waits() {
        let waits = [(0, Stall, 1), (1, Stall, 1), (2, Stall, 1)];
        let others = [(3, Stall, 2), (4, Failure, 1), (7, LastingStall, 1), (61, Stall, 1)];
        let saved = saved(&[&waits[..], &others].concat(), false);
        assert_eq!(saved, [true, true, false, true, true, true, true]);
    }

    #[test]
    fn a_files_name_gives_its_incident_back() {
        let owner = hsatrace_trace::Owner { pid: 7, process: 1 };
        for (cause, owner) in [("out-of-memory", Some(owner)), ("reset", None)] {
            let (time, cause) = ("2026-03-01T14:05:09Z".into(), cause.into());
            let bare = Incident { time, cause, ..Incident::default() };
            let name = file_name(&Incident { owner, ..bare.clone() });
            assert_eq!(from_file_name(&name), Some((bare, owner.map(|it| it.pid))));
        }
        assert_eq!(from_file_name("éééééééééZ-crash.hsat"), None);
    }

    #[test]
    fn made_up_names_do_not_lift_the_limit() {
        let all: Vec<_> = (0..20).map(|job| (job.into(), Failure, job)).collect();
        let counts = [false, true]
            .map(|is_claimed| saved(&all, is_claimed).iter().filter(|&&it| it).count());
        assert_eq!(counts, [20, 2 * CLAIMED_WORKLOADS]);
    }
}
