//! When a scout next checks its process, so that looking takes a small share of a core.

use std::time::{Duration, Instant};

/// A look is followed by a rest this many times as long, and a search of everything by a longer one.
const REST: u32 = 25;
/// The rest grows to this while looks find nothing new, as in a process whose heap is growing.
const LONGEST_REST: u32 = 200;
/// But not beyond this, in which a new queue's ring may lap.
const LONGEST_REST_TIME: Duration = Duration::from_secs(1);
const FULL_REST: u32 = 500;
const FULL_SEARCH_EVERY: Duration = Duration::from_secs(2);
/// The period grows to this share of the time since the last change. For the whole machine it goes
/// up to a limit in which a busy queue does not yet lap its ring.
const CALM_SHARE: u32 = 20;
const CALM_PERIOD: Duration = Duration::from_millis(40);
const WHOLE_MACHINE_CALM_PERIOD: Duration = Duration::from_millis(250);
/// It rests longer too, since some programs change their mappings all day.
const CALM_REST: u32 = 200;
const CALM_FULL_SEARCH_EVERY: Duration = Duration::from_secs(10);

pub struct Schedule {
    period: Duration,
    is_whole_machine: bool,
    check_at: Instant,
    /// When it may check again, if there is a reason to.
    rested_at: Instant,
    full_search_at: Instant,
    changed_at: Instant,
}

/// What a check came to.
pub struct Check {
    /// Whether the mappings seemed to have changed.
    pub has_changed: bool,
    /// Whether it searched everything.
    pub is_full: bool,
    /// Its CPU time, less that of attaching.
    pub work: Duration,
    /// How many looks in a row have found nothing new.
    pub vain_looks: u32,
}

impl Schedule {
    pub fn new(period: Duration, is_whole_machine: bool) -> Self {
        let now = Instant::now();
        let (check_at, full_search_at) = (now + period, now + FULL_SEARCH_EVERY);
        Self {
            period,
            is_whole_machine,
            check_at,
            rested_at: check_at,
            full_search_at,
            changed_at: now,
        }
    }

    pub fn until_check(&self) -> Duration {
        self.check_at.saturating_duration_since(Instant::now())
    }

    /// Something has happened, so only the least rest is taken.
    pub fn hurry(&mut self) {
        self.check_at = self.check_at.min(self.rested_at);
    }

    pub fn is_full_search_due(&self) -> bool {
        Instant::now() >= self.full_search_at
    }

    pub fn plan(&mut self, Check { has_changed, is_full, work, vain_looks }: Check) {
        let now = Instant::now();
        if has_changed {
            self.changed_at = now;
        }
        let (mut period, mut full_period) = (self.period, FULL_SEARCH_EVERY);
        let calm = now - self.changed_at;
        period = (calm / CALM_SHARE).min(CALM_PERIOD).max(period);
        if self.is_whole_machine {
            let rest = (work * CALM_REST).min(FULL_SEARCH_EVERY);
            period = (calm / CALM_SHARE).min(WHOLE_MACHINE_CALM_PERIOD).max(period).max(rest);
            full_period = calm.clamp(FULL_SEARCH_EVERY, CALM_FULL_SEARCH_EVERY);
        }
        if is_full {
            self.full_search_at = now + full_period.max(work * FULL_REST);
        }
        let rest = REST.saturating_add(vain_looks.saturating_mul(4)).min(LONGEST_REST);
        self.rested_at = now + self.period.max(work * REST);
        self.check_at = self.rested_at.max(now + period.max((work * rest).min(LONGEST_REST_TIME)));
    }
}
