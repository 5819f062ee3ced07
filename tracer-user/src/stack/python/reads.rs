//! What many reads of a running thread's Python frames agree on.
//!
//! The frames change under each read, which may then end early or pass through a call that has
//! returned. No such read is repeated many times over.

use std::sync::Arc;

use super::{Active, Stack};

const ATTEMPTS: u32 = 12;

#[derive(Default)]
pub struct Reads {
    /// For each outermost frame, what the reads that end there share, and their number.
    groups: Vec<(Stack, u32)>,
    has_moved: bool,
}

impl Reads {
    /// Adds a read, which is made again while it is suspect.
    pub fn add(&mut self, mut read: impl FnMut() -> Stack) {
        // A torn read can also look whole, and then has lost most of the frames of those before it.
        let first = self.groups.is_empty().then(&mut read);
        let before = self.groups.first().map(|(old, _)| old).or(first.as_ref());
        let (mut new, mut may_doubt) = (read(), before.filter(|old| !old.is_suspect));
        for _ in 1..ATTEMPTS {
            let loses_most =
                |old: &Stack| 2 * shared(old, new.clone()).calls.len() < old.calls.len();
            if !new.is_suspect && !may_doubt.take().is_some_and(loses_most) {
                break;
            }
            let torn = std::mem::replace(&mut new, read());
            self.has_moved |= torn != new;
        }
        self.has_moved |= self.groups.first().is_some_and(|(first, _)| *first != new);
        let ends_alike = |old: &Stack| match (old.calls.last(), new.calls.last()) {
            _ if old.is_broken || new.is_broken => old.is_broken == new.is_broken,
            _ if old.is_suspect != new.is_suspect => false,
            (Some(old), Some(new)) => old.is_same_call(new),
            (old, new) => old.is_none() && new.is_none(),
        };
        match self.groups.iter_mut().find(|(old, _)| ends_alike(old)) {
            Some((old, count)) => (*old, *count) = (shared(old, new), *count + 1),
            None => self.groups.push((new, 1)),
        }
    }

    pub fn has_moved(&self) -> bool {
        self.has_moved
    }

    /// Whether every read has found the thread outside Python.
    pub fn are_outside(&self) -> bool {
        matches!(&self.groups[..], [(only, _)] if *only == Stack::default())
    }

    /// The frames that the thread stayed in.
    pub fn agreed(self) -> Stack {
        let reads: u32 = self.groups.iter().map(|(_, count)| count).sum();
        let common = self.groups.into_iter().filter(|(_, count)| 3 * count >= reads);
        let best =
            common.max_by_key(|(stack, count)| (!stack.is_suspect, !stack.is_broken, *count));
        // What is suspect counts only if it ends alike each time.
        best.filter(|(stack, count)| !stack.is_suspect || *count == reads)
            .map(|(stack, _)| stack)
            .unwrap_or_default()
    }
}

impl Active {
    fn is_same_call(&self, other: &Self) -> bool {
        self.frame == other.frame && Arc::ptr_eq(&self.call.code, &other.call.code)
    }
}

/// The frames of `new` that the thread was already in.
pub(super) fn shared(old: &Stack, mut new: Stack) -> Stack {
    if new.is_broken && *old != new {
        new.calls.clear();
    }
    let mut pairs = old.calls.iter().rev().zip(new.calls.iter().rev());
    let same = pairs.clone().take_while(|(old, new)| old == new).count();
    // It may be at another place in the same call.
    let stays = pairs.nth(same).is_some_and(|(old, new)| old.is_same_call(new));
    new.calls.drain(..new.calls.len() - same - usize::from(stays));
    new
}
