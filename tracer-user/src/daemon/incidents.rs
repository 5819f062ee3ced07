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

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Incident {
    /// `hang`, `crash`, `fault` or `reset`.
    pub cause: &'static str,
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    pub time_ns: u64,
}

#[derive(Default)]
pub struct Incidents {
    /// It is saved a little later, with whatever else happens until then.
    next: Option<Incident>,
    last_hour: VecDeque<Incident>,
}

impl Incidents {
    /// Gives false if the rate limit refuses it. Each user has a limit of their own, so that one's
    /// crash loop cannot hide another's hang.
    pub fn report(&mut self, incident: Incident, limits: &settings::Recorder) -> bool {
        while self.last_hour.pop_front_if(|old| old.time_ns + HOUR_NS < incident.time_ns).is_some()
        {
        }
        let saved = self.last_hour.iter().filter(|old| old.uid == incident.uid).count();
        if self.next.is_none() && saved < limits.snapshots_per_hour as usize {
            self.next = Some(incident);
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
    use super::*;

    #[test]
    fn each_user_has_so_many_an_hour_and_close_ones_share_a_snapshot() {
        let limits = settings::Recorder { snapshots_per_hour: 2, ..Default::default() };
        let mut incidents = Incidents::default();
        let mut is_saved = |(minute, uid): (u64, u32)| {
            let time_ns = minute * HOUR_NS / 60;
            let incident = Incident { cause: "crash", pid: None, uid: Some(uid), time_ns };
            let is_taken =
                incidents.report(incident, &limits) && incidents.report(incident, &limits);
            assert_eq!(incidents.take_due(time_ns, &limits), None);
            assert_eq!(incidents.take_due(u64::MAX, &limits).is_some(), is_taken);
            is_taken
        };
        let saved = [(0, 1), (1, 1), (2, 1), (3, 2), (61, 1)].map(&mut is_saved);
        assert_eq!(saved, [true, true, false, true, true]);
    }
}
