//! The trace's clock, `CLOCK_BOOTTIME`, and its relation to the wall clock.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hsatrace_trace::Clock;
use rustix::time::{ClockId, clock_gettime};

/// The time now.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The CPU time that this thread has used. Unlike the time that has passed, load does not swell it.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// This instant on both clocks.
pub fn pair() -> Clock {
    let time_ns = now_ns();
    Clock { time_ns, time: rfc3339(time_ns) }
}

/// An instant of this boot in UTC, by the wall clock as it is set now.
pub fn rfc3339(ns: u64) -> String {
    let wall = boot_time() + Duration::from_nanos(ns);
    humantime::format_rfc3339_nanos(wall.max(UNIX_EPOCH)).to_string()
}

/// When the trace's clock read zero, by the wall clock as it is set now. It is the tightest of a few
/// readings, since we may be preempted between the two clocks.
pub fn boot_time() -> SystemTime {
    let read = |_| {
        let (before, wall, after) = (now_ns(), SystemTime::now(), now_ns());
        (after - before, wall - Duration::from_nanos(before.midpoint(after)))
    };
    let [first, second, third] = [(); 3].map(read);
    first.min(second).min(third).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instants_map_to_the_wall_clock() {
        let slack = Duration::from_millis(10);
        let (before, now, after) = (SystemTime::now(), pair(), SystemTime::now());
        let range = before - slack..after + slack;
        assert!(range.contains(&humantime::parse_rfc3339(&now.time).unwrap()));
        let later = humantime::parse_rfc3339(&rfc3339(now.time_ns + 60_000_000_000)).unwrap();
        assert!(range.contains(&(later - Duration::from_secs(60))));
    }
}
