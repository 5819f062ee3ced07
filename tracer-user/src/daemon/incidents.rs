//! When the flight recorder is saved unasked. No I/O.

use std::collections::VecDeque;

use super::settings;

const HOUR_NS: u64 = 3_600_000_000_000;
/// The signals that a fault raises. ROCr aborts on a GPU's.
pub const CRASHES: [i32; 7] = [
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGSEGV,
    libc::SIGSYS,
];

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

#[derive(Clone, Debug, PartialEq)]
pub struct Incident {
    /// `hang`, `crash`, `fault` or `reset`.
    pub cause: &'static str,
    pub class: Class,
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    /// Its job, pod or container, and whether its user could have chosen that name.
    pub workload: Option<(String, bool)>,
    pub time_ns: u64,
}

impl Incident {
    fn is_claimed(&self) -> bool {
        self.workload.as_ref().is_some_and(|workload| workload.1)
    }
}

#[derive(Default)]
pub struct Incidents {
    /// The next incident to save. Its snapshot waits a little, to hold what follows too.
    next: Option<Incident>,
    last_hour: VecDeque<Incident>,
}

impl Incidents {
    /// Returns false if the rate limit refuses it. Each workload has limits of its own, so that
    /// one's crash loop cannot hide another's hang.
    pub fn report(&mut self, incident: Incident, limits: &settings::Recorder) -> bool {
        let is_old = |old: &mut Incident| old.time_ns + HOUR_NS < incident.time_ns;
        while self.last_hour.pop_front_if(is_old).is_some() {}
        let most = limits.snapshots_per_hour as usize;
        let alike =
            self.last_hour.iter().filter(|it| (it.class, it.uid) == (incident.class, incident.uid));
        let own = alike.clone().filter(|old| old.workload == incident.workload).count();
        let claimed = alike.filter(|old| old.is_claimed()).count();
        let is_allowed =
            own < most && (!incident.is_claimed() || claimed < most * CLAIMED_WORKLOADS);
        // A file that several share is named for the first of the worst, and counts as theirs.
        if is_allowed && self.next.as_ref().is_none_or(|next| next.class < incident.class) {
            self.next = Some(incident.clone());
            self.last_hour.push_back(incident);
        }
        self.next.is_some()
    }

    pub fn take_due(&mut self, now_ns: u64, limits: &settings::Recorder) -> Option<Incident> {
        self.next.take_if(|next| next.time_ns + limits.after.as_nanos() as u64 <= now_ns)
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
            let incident =
                Incident { cause: "", class, pid: None, uid: Some(0), workload, time_ns };
            let is_taken = (0..2).all(|_| incidents.report(incident.clone(), &limits));
            assert_eq!(incidents.take_due(time_ns, &limits), None);
            assert_eq!(incidents.take_due(u64::MAX, &limits).is_some(), is_taken);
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
    fn made_up_names_do_not_lift_the_limit() {
        let all: Vec<_> = (0..20).map(|job| (job.into(), Failure, job)).collect();
        let counts = [false, true]
            .map(|is_claimed| saved(&all, is_claimed).iter().filter(|&&it| it).count());
        assert_eq!(counts, [20, 2 * CLAIMED_WORKLOADS]);
    }
}
