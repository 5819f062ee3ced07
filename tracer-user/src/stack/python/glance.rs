//! Python stacks that are read many times a second.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{MAX_DEPTH, Pages, Python, Stack, frames, reads, states::State};
use crate::{
    process::{Memory, Target},
    stack::meter::{Meter, Metered},
};

/// How long a copy of a page of code objects is used.
const KEPT: Duration = Duration::from_millis(100);
/// A page is read again sooner for a stack that it cannot name, but a broken one must not cause
/// that each time.
const AT_LEAST: Duration = Duration::from_millis(2);
/// For naming one stack.
const TIMEOUT: Duration = Duration::from_millis(500);
const DUMP_WAIT: Duration = Duration::from_millis(50);
const ATTEMPTS: u32 = 4;
const MAX_LINKS: usize = MAX_DEPTH / 64;

/// The pages that frames have lately been named from. They outlast the process.
#[derive(Default)]
pub struct Recent<'a> {
    pages: Option<(Instant, Pages<'a>)>,
    /// When the process was first found to have ended.
    ended: Option<Instant>,
}

impl<'a> Recent<'a> {
    pub(super) fn name(
        &mut self,
        python: &mut Python<'a>,
        mut name: impl FnMut(&mut Python<'a>, &Metered<&Pages<'a>>) -> Stack,
    ) -> Stack {
        let meter = Meter::until(Instant::now() + TIMEOUT);
        let stack = name(python, &meter.on(self.pages(python, KEPT)));
        if stack.is_broken { name(python, &meter.on(self.pages(python, AT_LEAST))) } else { stack }
    }

    fn pages(&mut self, python: &Python<'a>, max_age: Duration) -> &Pages<'a> {
        let (read, pages) = self.pages.get_or_insert_with(|| (Instant::now(), python.memory()));
        if read.elapsed() > max_age && !python.target.has_lost_memory() {
            pages.renew();
            *read = Instant::now();
        }
        pages
    }

    /// The process has ended. If a signal killed it, its dump is on the way, with the code objects
    /// of its last stacks.
    pub(super) fn wait_for_dump(&mut self, target: &Target) {
        let ended = self.ended.get_or_insert_with(Instant::now);
        while target.dump.get().is_none() && ended.elapsed() < DUMP_WAIT {
            thread::sleep(AT_LEAST);
        }
    }
}

impl<'a> Python<'a> {
    /// Whether the thread was one of Python's at the last refresh.
    pub fn has_thread(&self, tid: u32) -> bool {
        self.states.contains_key(&tid)
    }

    /// The frames of a thread that sleeps, from `memory`.
    pub fn of_sleeping(
        &mut self,
        memory: &impl Memory,
        tid: u32,
        recent: &mut Recent<'a>,
    ) -> Stack {
        let (raws, end) = self.raws(memory, tid);
        self.name(&raws, end, recent)
    }

    /// The frames that a running thread stayed in for two reads, one just after the other.
    pub fn of_running(&mut self, tid: u32, recent: &mut Recent<'a>) -> Stack {
        let mut stack = Stack::default();
        for _ in 0..ATTEMPTS {
            let [first, second] = [(); 2].map(|()| self.raws(&self.memory(), tid));
            stack = self.name(&first.0, first.1, recent);
            if second != first {
                let second = self.name(&second.0, second.1, recent);
                let is_torn = second.is_suspect;
                stack = reads::shared(&second, stack);
                stack.is_suspect |= is_torn || stack.calls.is_empty();
            }
            if !stack.is_suspect || second == first {
                break;
            }
        }
        stack
    }

    fn raws(&self, memory: &impl Memory, tid: u32) -> (Vec<frames::Raw>, Option<bool>) {
        let layout = &self.objects.layout;
        let lives =
            |it: &&State| State::at(memory, layout, it.address, it.interpreter) == Some(**it);
        for state in self.states.get(&tid).into_iter().flatten().filter(lives) {
            let mut raws = Vec::new();
            let end = frames::walk(memory, layout, state.address, &mut { MAX_LINKS }, &mut raws);
            if end.is_none() || !raws.is_empty() {
                return (raws, end);
            }
        }
        (Vec::new(), Some(true))
    }

    fn name(&mut self, raws: &[frames::Raw], end: Option<bool>, recent: &mut Recent<'a>) -> Stack {
        recent.name(self, |python, memory| {
            Stack::named(raws, end, |raw| python.objects.call(memory, raw, &mut { usize::MAX }))
        })
    }
}
