//! What "busy" and "hung" mean, for `ps`, `top`, `stuck`, the daemon and the report.
//!
//! - A process keeps a GPU **busy** while a kernel heads one of its queues there. Waiting at a
//!   barrier is not busy, and queues that work at once count once.
//! - A process **hangs** on a GPU if it has work pending there, and none of its packets there
//!   retires for some time. Its other GPUs do not count. Only that time differs by command.

/// What a sample saw at the head of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// A kernel dispatch.
    Kernel,
    /// A barrier packet.
    Barrier,
    /// A packet whose record was lost, or any packet of a GPU whose read index is distrusted.
    Unknown,
    /// A slot that was reserved, and has not been published.
    Unpublished,
}

impl Head {
    /// Most packets are kernels, so an unknown one counts as a kernel.
    #[inline]
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Kernel | Self::Unknown)
    }
}

/// How one queue has advanced.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The oldest unfinished packet at the last sample.
    pub head: Option<u64>,
    /// When that packet was first seen to head the queue.
    head_since_ns: u64,
    /// The end of the last sample.
    pub sampled_ns: u64,
    /// When a packet was last seen to retire.
    pub retired_ns: u64,
}

impl Progress {
    /// Notes that the packet `head` headed the queue for this time, or that the queue was empty.
    #[inline]
    pub fn sample(&mut self, head: Option<u64>, start_ns: u64, end_ns: u64) {
        if head != self.head {
            if self.head.is_some() {
                self.retire(start_ns);
            }
            (self.head, self.head_since_ns) = (head, start_ns);
        }
        self.sampled_ns = end_ns;
    }

    /// Notes that a packet retired, which the samples may have missed.
    #[inline]
    pub fn retire(&mut self, time_ns: u64) {
        self.retired_ns = self.retired_ns.max(time_ns);
    }
}

/// A process's pending work on one GPU, none of which retires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hang {
    /// The queue that has waited longest.
    pub queue: u64,
    /// The packet that heads that queue.
    pub index: u64,
    /// How long no queue has retired a packet, while that one waited.
    pub length_ns: u64,
}

/// Finds a hang of `limit_ns` or more. `queues` are all those of one process on one GPU, by id.
pub fn hang(queues: impl IntoIterator<Item = (u64, Progress)>, limit_ns: u64) -> Option<Hang> {
    let mut retired_ns = 0;
    let waiting = queues.into_iter().filter_map(|(queue, progress)| {
        retired_ns = retired_ns.max(progress.retired_ns);
        Some((progress.head_since_ns, queue, progress.head?, progress.sampled_ns))
    });
    let (since_ns, queue, index, sampled_ns) = waiting.min()?;
    let length_ns = sampled_ns.saturating_sub(since_ns.max(retired_ns));
    (length_ns >= limit_ns).then_some(Hang { queue, index, length_ns })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hang_counts_from_the_last_packet_that_any_queue_retired() {
        let (mut waiting, mut other) = (Progress::default(), Progress::default());
        waiting.sample(Some(5), 100, 900);
        let expected = Hang { queue: 1, index: 5, length_ns: 800 };
        assert_eq!(hang([(1, waiting), (2, other)], 800), Some(expected));
        assert_eq!(hang([(1, waiting), (2, other)], 801), None);
        other.sample(Some(0), 200, 700);
        other.sample(Some(1), 700, 900);
        let expected = Hang { length_ns: 200, ..expected };
        assert_eq!(hang([(1, waiting), (2, other)], 0), Some(expected));
        waiting.sample(None, 900, 950);
        assert_eq!(hang([(1, waiting)], 0), None);
    }
}
