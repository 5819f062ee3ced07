//! Follows code loads with no probe on the loader.
//!
//! Each load sends a PM4 packet, and then appends its object to the loader's list. The list is read
//! some time later, so it counts only if the next poll shows no further PM4 packet. Then:
//!
//! - A packet that was sent after the last PM4 packet is of an object in that list.
//! - If there are as many new objects as PM4 packets, none came and went unseen, and the list also
//!   names the packets that were sent among the loads.
//!
//! A load that is still under way looks like one that came and went, so the verdict on it waits.
//! A load whose PM4 packet had retired when its queue was found is taken to be in the first list.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::{Change, Extent, ListRequest, Listed, Listing, Names, Unloaded};
use crate::correlate::{MILLISECOND, Span};

/// How long a load may take from its PM4 packet to its place in the list: at most, and usually.
const LOADING_NS: u64 = 1000 * MILLISECOND;
const USUAL_LOADING_NS: u64 = 20 * MILLISECOND;

/// What changed between two lists that count.
#[derive(Default)]
struct Step {
    /// From the earlier list to the later.
    span: Span,
    /// Its PM4 packets, and when they were sent.
    loads: u64,
    window: Option<Span>,
    first_seen_ns: Option<u64>,
    new_objects: u64,
    /// Each with the time before which an unseen object may have had its place.
    objects: Vec<(Listed, u64)>,
    bases: FxHashSet<u64>,
    unloaded: Vec<Unloaded>,
    /// Those whose bases have objects again, or that may have gone and come back.
    replaced: Vec<Unloaded>,
    /// Whether a load may have been under way at its start.
    follows_load: bool,
    /// Whether an object may have gone and come back.
    may_return: bool,
}

/// A request for the list, until a poll after its answer.
struct Round {
    request: ListRequest,
    /// The open step's loads at the time of the request.
    loads: u64,
    answer: Option<Span>,
}

#[derive(Default)]
pub struct Loads {
    /// Whether every PM4 packet of the process is seen, and so every object of the first list is new.
    pub sees_all: bool,
    pub has_list: bool,
    open: Step,
    round: Option<Round>,
    /// The open step's loads that a list has followed, if any has.
    listed_loads: Option<u64>,
    /// The steps that wait for their verdict.
    pending: VecDeque<Step>,
    /// PM4 packets less new objects, and since when that has not been 0.
    balance: i64,
    unbalanced_ns: u64,
    last_load_ns: u64,
    /// Until then, objects may have gone unseen: before the first list, or among abandoned loads.
    blind_until_ns: u64,
    /// When the whole list was last read.
    whole_ns: u64,
}

impl Loads {
    pub fn note(&mut self, count: u64, window: Span) {
        self.open.first_seen_ns.get_or_insert(window.end_ns);
        self.open.loads = self.open.loads.saturating_add(count).min(u32::MAX.into());
        self.open.window = Some(window.join(self.open.window));
        self.last_load_ns = self.last_load_ns.max(window.end_ns);
    }

    /// Packets that were seen from this time on must wait.
    pub fn unsettled_from_ns(&self) -> Option<u64> {
        let pending = self.pending.front().map(|step| step.span.start_ns);
        let open = self.open.window.map(|window| window.start_ns);
        if self.has_list { pending.into_iter().chain(open).min() } else { Some(0) }
    }

    /// Whether loads have come without a pause since before `time_ns`.
    pub fn is_open_since(&self, time_ns: u64) -> bool {
        self.open.first_seen_ns.is_some_and(|ns| ns < time_ns)
    }

    pub fn awaits_poll(&self) -> bool {
        self.round.as_ref().is_some_and(|round| round.answer.is_some())
    }

    /// The list to read now, if any. With `is_needed`, a packet waits for one.
    pub fn request(&mut self, is_needed: bool, now_ns: u64) -> Option<ListRequest> {
        let (loads, listed_ns) = (self.open.loads, self.open.span.start_ns);
        let rest_ns =
            listed_ns.saturating_sub(self.last_load_ns).clamp(MILLISECOND, 100 * MILLISECOND);
        let is_retry = self.has_list && self.balance != 0 && now_ns >= listed_ns + rest_ns;
        if self.round.is_some() || !(is_needed || is_retry || loads > 0) {
            return None;
        }
        // In a burst of loads, a round reads again only what was loaded since the round before.
        // If the counts then differ, one more round reads the objects of the whole burst.
        let listed = self.listed_loads.filter(|&listed| listed < loads).unwrap_or(0);
        let extent = match self.balance > 0 && now_ns > self.unbalanced_ns + USUAL_LOADING_NS {
            _ if !self.has_list && self.listed_loads.is_none() => Extent::Afresh,
            true => Extent::Whole,
            false => Extent::Tail,
        };
        let request = ListRequest { newest: loads - listed + self.balance.max(0) as u64, extent };
        self.round = Some(Round { request, loads, answer: None });
        Some(request)
    }

    pub fn answer(&mut self, listing: Listing, names: &Names) {
        let (Some(round), open) = (&mut self.round, &mut self.open) else { return };
        (round.answer, self.listed_loads) = (Some(listing.span), Some(round.loads));
        open.unloaded.extend(listing.unloaded);
        if listing.is_all_read {
            round.request.newest = u64::MAX;
        }
        if round.request.extent == Extent::Afresh {
            open.unloaded.extend(names.bases().map(|base| Unloaded { base, present_ns: 0 }));
        }
        if round.request.extent != Extent::Afresh || self.sees_all {
            open.new_objects += listing.objects.iter().filter(|it| it.is_new).count() as u64;
        }
        let present: FxHashSet<_> = listing.objects.iter().map(|it| it.object.base).collect();
        open.replaced.extend(open.unloaded.extract_if(.., |gone| present.contains(&gone.base)));
        // An object that is read again in each round is kept once.
        let is_first = |it: &Listed| open.bases.insert(it.object.base) || it.is_new;
        for listed in listing.objects.into_iter().filter(is_first) {
            let since_ns = if listed.is_new { self.blind_until_ns } else { 0 };
            open.objects.push((listed, since_ns));
        }
        if round.request.extent == Extent::Afresh && !self.sees_all {
            self.blind_until_ns = listing.span.end_ns;
        }
    }

    /// Every PM4 packet from before `polled_ns` has been noted.
    pub fn confirm(&mut self, polled_ns: u64, names: &mut Names) {
        let is_over = |round: &mut Round| round.answer.is_some_and(|span| span.end_ns <= polled_ns);
        let Some(Round { request, answer: Some(span), .. }) = self.round.take_if(is_over) else {
            return;
        };
        // Only a queue that is found late can bring the PM4 packets of objects that are listed already.
        if self.balance < 0
            && self.open.window.is_some_and(|it| it.start_ns > self.open.span.start_ns)
        {
            self.apply(u64::MAX, names);
            self.balance = 0;
        }
        let loads = self.open.loads;
        let balance = self.balance + loads as i64 - self.open.new_objects as i64;
        // An object can replace another and leave the list as it was, so the newest are read again.
        let is_thorough = request.newest >= loads + self.balance.max(0) as u64;
        if self.last_load_ns > span.start_ns || balance > 0 && !is_thorough {
            return;
        }
        let listed_ns = span.start_ns;
        if self.balance == 0 {
            // The loads from before the first list may be among its objects, which are not counted.
            let is_doubtful = !self.has_list && !self.sees_all && balance > 0;
            self.unbalanced_ns = if is_doubtful { 0 } else { listed_ns };
        }
        if request.extent != Extent::Tail {
            self.whole_ns = listed_ns;
        }
        (self.has_list, self.listed_loads, self.balance) = (true, None, balance);
        self.open.span.end_ns = listed_ns;
        // An equal object can take the place of an unseen one, but that takes two loads.
        self.open.may_return = balance > 1;
        let again = self.open.objects.iter().filter(|it| balance > 1 && !it.0.is_new);
        self.open
            .replaced
            .extend(again.map(|it| Unloaded { base: it.0.object.base, present_ns: 0 }));
        let next = Step { span: Span::at(listed_ns), follows_load: balance > 0, ..Step::default() };
        self.pending.push_back(std::mem::replace(&mut self.open, next));

        let may_judge = balance <= 0 || self.whole_ns == listed_ns;
        let is_overdue = listed_ns >= self.unbalanced_ns + LOADING_NS
            && listed_ns >= self.last_load_ns + USUAL_LOADING_NS;
        if balance == 0 || may_judge && is_overdue {
            self.apply(listed_ns, names);
            self.balance = 0;
        } else if may_judge {
            self.apply(listed_ns.saturating_sub(LOADING_NS), names);
        }
    }

    /// Applies the steps that ended by `until_ns`.
    fn apply(&mut self, until_ns: u64, names: &mut Names) {
        let is_explained = self.balance <= 0;
        let windows: Vec<_> = self.pending.iter().filter_map(|step| step.window).collect();
        if !is_explained {
            // An unseen object may have taken the place of one that is gone, from the next load on.
            let from_ns = |gone: &Unloaded| {
                let next = windows.iter().find(|window| window.end_ns >= gone.present_ns);
                next.map_or(0, |window| window.start_ns).max(gone.present_ns)
            };
            for Step { span, window, unloaded, replaced, .. } in &mut self.pending {
                unloaded
                    .drain(..)
                    .for_each(|it| names.schedule(from_ns(&it), Change::Unload(it.base)));
                let since_ns = window.map_or(span.start_ns, |window| window.end_ns);
                for gone in replaced.drain(..) {
                    names.schedule(from_ns(&gone), Change::Since { base: gone.base, since_ns });
                }
            }
        }
        while let Some(step) = self.pending.pop_front_if(|step| step.span.end_ns <= until_ns) {
            // A queue that is found late brings PM4 packets from before earlier lists.
            let earlier = windows.iter().filter(|window| window.start_ns <= step.span.end_ns);
            let last_ns = earlier.map(|window| window.end_ns).max().unwrap_or(step.span.start_ns);
            let window = step.window.filter(|_| !step.follows_load);
            let window = window.unwrap_or(step.span.join(step.window));
            for (Listed { object, is_new }, mut since_ns) in step.objects {
                if !is_explained && (is_new || step.may_return) {
                    since_ns = since_ns.max(last_ns);
                }
                names.schedule(step.span.start_ns, Change::Load { object, window, since_ns });
                names.forget_misses();
            }
            for gone in step.unloaded {
                names.schedule(step.span.end_ns, Change::Unload(gone.base));
            }
            names.listed_ns = step.span.end_ns;
        }
    }

    /// Gives up on all that no list and poll have settled, since none will follow.
    pub fn abandon(&mut self, names: &mut Names) {
        self.apply(if self.balance <= 0 { u64::MAX } else { self.whole_ns }, names);
        let Self { pending, open, last_load_ns, .. } = std::mem::take(self);
        (self.last_load_ns, self.blind_until_ns) = (last_load_ns, last_load_ns);
        self.open.span = Span::at(last_load_ns);
        // The last load may still be under way, and its object must not make up for an unseen one.
        (self.balance, self.unbalanced_ns) = ((last_load_ns > 0).into(), last_load_ns);
        let steps: Vec<_> = pending.into_iter().chain([open]).collect();
        let first_ns = steps.iter().filter_map(|step| Some(step.window?.start_ns)).min();
        let Some(time_ns) = first_ns.map(|ns| ns.max(steps[0].span.start_ns)) else { return };
        // They name nothing, and still get their records.
        let window = Span::at(time_ns);
        for (Listed { object, .. }, since_ns) in steps.into_iter().flat_map(|step| step.objects) {
            names.schedule(time_ns, Change::Load { object, window, since_ns });
        }
        names.schedule(time_ns, Change::Doubt(0));
    }
}
