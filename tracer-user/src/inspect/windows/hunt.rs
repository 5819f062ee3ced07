//! Times a window for a long kernel that chance has not sampled.
//!
//! A program repeats itself, so a kernel that has run twice is likely to be launched again as many
//! packets later.

use rustc_hash::FxHashMap;

const MAX_KERNELS: usize = 1024;
/// A kernel is hunted if it has taken this share of the time, and at most so often.
const NOTABLE: f64 = 0.01;
const MAX_HUNTS: u32 = 4;
/// A probe takes about this many ticks to place.
const LEAD_TICKS: usize = 6;
/// The distance between two launches may vary by one part in this many.
const SLACK: u64 = 32;

/// A queue at one tick.
pub struct Sight {
    pub queue: u64,
    pub write_index: u64,
    /// The index of the kernel that heads it, and its descriptor.
    pub front: Option<(u64, u64)>,
}

/// A kernel that has headed its queue for two ticks running.
#[derive(Default)]
struct Long {
    /// The index of its last such run, and how far that was from the one before.
    index: u64,
    distance: Option<u64>,
    ticks: u64,
    hunts: u32,
    is_caught: bool,
}

#[derive(Default)]
struct Queue {
    write_index: u64,
    front: Option<(u64, u64)>,
    /// The packets of each of the last ticks, and the most that they have lately added up to.
    sent: [u64; LEAD_TICKS],
    burst: f64,
}

#[derive(Default)]
pub struct Hunter {
    queues: FxHashMap<u64, Queue>,
    /// By queue and descriptor.
    kernels: FxHashMap<(u64, u64), Long>,
    ticks: u64,
    /// The kernel that is being waited for, and the write index by which it will have come.
    quarry: Option<((u64, u64), u64)>,
}

impl Hunter {
    /// Takes a tick's queues, and gives how many packets they have been sent since the last.
    pub fn see(&mut self, sights: &[Sight]) -> u64 {
        self.ticks += 1;
        self.queues.retain(|&id, _| sights.iter().any(|it| it.queue == id));
        let mut packets = 0u64;
        for &Sight { queue: id, write_index, front } in sights {
            let queue = self.queues.entry(id).or_insert(Queue { write_index, ..Queue::default() });
            let sent = write_index.saturating_sub(queue.write_index);
            let running =
                front.filter(|_| front == queue.front && self.kernels.len() < MAX_KERNELS);
            queue.sent[self.ticks as usize % LEAD_TICKS] = sent;
            let burst = (queue.burst * 0.999).max(queue.sent.iter().map(|&it| it as f64).sum());
            *queue = Queue { write_index, front, burst, ..*queue };
            packets = packets.saturating_add(sent);
            if let Some((index, kernel)) = running {
                let long =
                    self.kernels.entry((id, kernel)).or_insert(Long { index, ..Long::default() });
                long.distance =
                    index.checked_sub(long.index).filter(|&it| it > 0).or(long.distance);
                (long.index, long.ticks) = (index, long.ticks + 1);
            }
        }
        packets
    }

    /// The descriptor of the kernel that the probe must be in place for now, if any.
    /// `is_sampled` takes a queue and an index.
    pub fn wanted(&mut self, is_sampled: impl Fn(u64, u64) -> bool) -> Option<u64> {
        let is_due = |&mut ((queue, _), until): &mut _| {
            self.queues.get(&queue).is_none_or(|it: &Queue| it.write_index > until)
        };
        self.quarry.take_if(is_due);
        let is_open = |it: &Long| {
            !it.is_caught && it.hunts < MAX_HUNTS && it.ticks as f64 >= NOTABLE * self.ticks as f64
        };
        for (&key @ (id, _), long) in self.kernels.iter_mut().filter(|it| is_open(it.1)) {
            let Some((queue, distance)) = self.queues.get(&id).zip(long.distance) else { continue };
            let laps = queue.write_index.saturating_sub(long.index).div_ceil(distance).max(1);
            let next = long.index.saturating_add(laps.saturating_mul(distance));
            let lead = (queue.burst as u64).saturating_add(distance / SLACK);
            if self.quarry.is_none() && queue.write_index.saturating_add(lead) >= next {
                let known = [long.index, long.index.saturating_sub(distance)];
                long.is_caught = known.into_iter().any(|at| is_sampled(id, at));
                long.hunts += 1;
                self.quarry =
                    (!long.is_caught).then_some((key, next.saturating_add(distance / SLACK)));
            }
        }
        self.quarry.map(|((_, kernel), _)| kernel)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// 100 packets a tick. Each 10,000th is kernel 7, for which the host then waits 20 ticks.
    #[test]
    fn a_rare_long_kernel_is_waited_for_once_and_briefly() {
        let (mut hunter, caught, mut open_ticks) = (Hunter::default(), Cell::new(None), 0);
        let mut tick = |write_index, front| {
            hunter.see(&[Sight { queue: 1, write_index, front }]);
            let wanted = hunter.wanted(|_, index| caught.get() == Some(index));
            open_ticks += u32::from(wanted.is_some());
            wanted
        };
        for step in 0..10 {
            let sent = (1..=100).map(|part| tick(step * 10_000 + part * 100 - 1, None));
            let (is_placed, index) = (sent.skip(96).all(|it| it == Some(7)), step * 10_000 + 9_999);
            assert_eq!(is_placed, step == 2, "step {step}");
            caught.set(Some(index).filter(|_| is_placed).or(caught.get()));
            (0..20).for_each(|_| _ = tick(index + 1, Some((index, 7))));
        }
        assert!(open_ticks < 40, "{open_ticks}");
    }
}
