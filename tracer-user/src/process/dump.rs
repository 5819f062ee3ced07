//! What BPF copied of a process as a signal killed it.

use std::collections::BTreeMap;

use tracer_common::wire::{Death, Delivery, QueueCopy};

use super::Memory;

#[derive(Default)]
pub struct Dump {
    pub time_ns: u64,
    /// The pid that the process knows itself by.
    pub ns_pid: u32,
    pub death: Death,
    /// Each with the time at which it was read.
    pub queues: Vec<(u64, QueueCopy)>,
    /// Runs of bytes, by address. They do not touch.
    runs: BTreeMap<u64, Vec<u8>>,
}

impl Dump {
    /// Where copies overlap, the first stays.
    pub fn add(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        let end = address.checked_add(bytes.len() as u64)?;
        let before = self.runs.range(..=address).next_back();
        let start =
            before.filter(|it| it.0 + it.1.len() as u64 >= address).map_or(address, |it| *it.0);
        let mut run = self.runs.remove(&start).unwrap_or_default();
        let fill = |run: &mut Vec<u8>, until: u64| {
            let new = (start + run.len() as u64 - address) as usize..(until - address) as usize;
            run.extend(bytes.get(new).unwrap_or_default());
        };
        for (at, later) in self.runs.extract_if(address..=end, |_, _| true) {
            fill(&mut run, at);
            run.extend(later);
        }
        fill(&mut run, end);
        self.runs.insert(start, run);
        Some(())
    }

    /// Whether the process sent the fatal signal to itself with `kill`, from a thread that did not
    /// take it.
    pub fn is_from_another_thread(&self) -> bool {
        let Delivery { code, datum, call, .. } = self.death.fatal;
        code == libc::SI_USER && datum as u32 == self.ns_pid && i64::from(call) != libc::SYS_kill
    }

    /// The bytes from `address` up to the next gap.
    pub fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        let (start, run) = self.runs.range(..=address).next_back()?;
        run.get(usize::try_from(address - start).ok()?..)
    }
}

impl Memory for Dump {
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        if !buffer.is_empty() {
            buffer.copy_from_slice(self.bytes_from(address)?.get(..buffer.len())?);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_a_read_gives_the_first_copy_of_each_byte_or_fails() {
        for seed in cases(300) {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut dump, mut model) = (Dump::default(), [None; 300]);
            for copy in 0..random.u8(..30) {
                let (address, length) = (random.usize(..250), random.usize(..40));
                dump.add(address as u64, &vec![copy; length]);
                model[address..][..length].iter_mut().for_each(|it| *it = it.or(Some(copy)));
            }
            for _ in 0..100 {
                let (address, length) = (random.usize(..250), random.usize(..50));
                let expected: Option<Vec<u8>> =
                    model[address..][..length].iter().copied().collect();
                assert_eq!(dump.read_many(address as u64, length), expected, "seed {seed}");
            }
            assert_eq!(dump.add(u64::MAX, &[1, 2]), None);
        }
    }
}
