//! Names the cause of a hang from the roots of its waits, and then the victims.

use std::collections::{BTreeMap, BTreeSet};

use hsatrace_trace::text::counted;

use super::{
    Observation, State,
    chain::{Chain, Place, Wait},
    phrases::{label, not_seen, phrase, reason},
    roots::Root,
    words::{capitalized, who, who_and_where},
};

/// Further roots are only in the table.
const MAX_SENTENCES: usize = 4;
/// With more waits than this, the victims share one sentence.
const MAX_VICTIM_SENTENCES: usize = 2;

#[derive(Default)]
pub struct Blame {
    /// By their places among the observations.
    pub suspects: Vec<usize>,
    /// The first names the cause.
    pub sentences: Vec<String>,
}

/// `missing` are the job's ranks that were not seen.
pub fn blame(all: &[Observation], chain: &Chain, missing: &[u32]) -> Blame {
    let mut story =
        Story { all, waits: &chain.waits, told: BTreeSet::new(), blame: Blame::default() };
    let (mut processes, mut cycles, mut joined, mut lacking) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let may_lack = |it: &(usize, _)| !chain.waits[it.0].is_sure && chain.waits[it.0].unseen > 0;
    for root in &chain.roots {
        match *root {
            Root::Process(place) => processes.push(place),
            Root::Wait(id) if chain.waits[id].unseen > 0 => lacking.push(id),
            Root::Wait(id) => joined.push(id),
            // A wait that may be for an unseen rank is a way out.
            Root::Cycle(ref waits) if waits.iter().any(may_lack) => {
                lacking.extend(waits.iter().filter(|it| may_lack(it)).map(|it| it.0));
            }
            Root::Cycle(ref waits) => cycles.push(waits),
        }
    }
    story.processes(processes);
    cycles.into_iter().for_each(|waits| story.cycle(waits));
    story.lacking(&lacking, missing);
    story.joined(&joined);
    let mut blame = story.victims();
    if !missing.is_empty() && lacking.is_empty() {
        blame.sentences.push(not_seen(missing));
    }
    blame
}

struct Story<'a> {
    all: &'a [Observation],
    waits: &'a [Wait<'a>],
    /// The processes whose waits a sentence has told of.
    told: BTreeSet<usize>,
    blame: Blame,
}

/// Processes as the subject of a sentence.
struct Subject {
    name: String,
    is_one: bool,
}

impl Subject {
    fn either(&self, one: &'static str, many: &'static str) -> &'static str {
        if self.is_one { one } else { many }
    }

    fn waits(&self) -> String {
        format!("{} {}", self.name, self.either("waits", "wait"))
    }
}

impl Story<'_> {
    fn subject<'b>(&self, places: impl IntoIterator<Item = &'b usize>) -> Subject {
        let places = BTreeSet::from_iter(places);
        Subject {
            is_one: places.len() == 1,
            name: who(places.into_iter().map(|&it| &self.all[it])),
        }
    }

    fn say(&mut self, sentence: String) {
        let sentences = &mut self.blame.sentences;
        match sentences.len() {
            ..MAX_SENTENCES => sentences.push(capitalized(&sentence)),
            MAX_SENTENCES => {
                sentences.push("There are more waits than these: see the table.".into())
            }
            _ => {}
        }
    }

    fn accuse(&mut self, places: &[usize], is_sure: bool, why: String) {
        let name = who_and_where(places.iter().map(|&place| &self.all[place]));
        let is = if places.len() == 1 { "is" } else { "are" };
        self.say(format!("{name} {is} the {}cause: {why}.", if is_sure { "" } else { "likely " }));
        self.blame.suspects.extend(places);
    }

    /// Waits that read alike, as those of each rank in an all-to-all do, with their processes.
    fn alike(&self, waits: impl Iterator<Item = (usize, Vec<usize>)>) -> Vec<(usize, Vec<usize>)> {
        let mut alike = BTreeMap::new();
        for (id, waiters) in waits {
            let entry: &mut (_, Vec<_>) =
                alike.entry(label(self.waits[id].place)).or_insert((id, Vec::new()));
            entry.1.extend(waiters);
        }
        let mut alike = Vec::from_iter(alike.into_values());
        alike.sort_by_key(|(_, waiters)| {
            (std::cmp::Reverse(waiters.len()), waiters.iter().min().copied())
        });
        alike
    }

    fn with_waiters(&self, ids: impl IntoIterator<Item = usize>) -> Vec<(usize, Vec<usize>)> {
        self.alike(ids.into_iter().map(|id| (id, self.waits[id].waiters.clone())))
    }

    /// Roots that are processes. One that a wait may not need is named only if no other is left.
    fn processes(&mut self, roots: Vec<usize>) {
        let awaited = |is_sure| {
            let waits = self.waits.iter().filter(|wait| wait.is_sure == is_sure);
            BTreeSet::from_iter(waits.flat_map(|wait| wait.awaited.iter().copied()))
        };
        let (surely, perhaps) = (awaited(true), awaited(false));
        let is_amiss = |&place: &usize| {
            self.all[place].state == State::Waiting || self.all[place].is_stopped()
        };
        let (sure, unsure): (Vec<_>, Vec<_>) =
            roots.into_iter().partition(|it| surely.contains(it) || is_amiss(it));
        let has_unseen = self.waits.iter().any(|wait| !wait.is_sure && wait.unseen > 0);
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for &place in if sure.is_empty() { &unsure } else { &sure } {
            let is_awaited = surely.contains(&place) || perhaps.contains(&place);
            let reason = (!sure.is_empty()).then(|| reason(&self.all[place], true));
            by_reason.entry((!is_awaited, reason)).or_default().push(place);
        }
        for places in by_reason.into_values() {
            let needs = |&id: &usize| self.waits[id].awaited.iter().any(|it| places.contains(it));
            let waits = self.with_waiters((0..self.waits.len()).filter(needs));
            let (suspects, reason) =
                (self.subject(&places), reason(&self.all[places[0]], places.len() == 1));
            let Some((id, waiters)) = waits.first() else {
                self.accuse(&places, true, reason.unwrap_or_default());
                continue;
            };
            self.told.extend(waiters);
            let (place, wait) = (self.waits[*id].place, self.subject(waiters).waits());
            let what = phrase(place);
            if sure.is_empty() && (!suspects.is_one || has_unseen) {
                let unseen = if has_unseen { " or a rank that was not seen" } else { "" };
                let some = suspects.either("", "some of ");
                self.say(format!(
                    "{wait} in {what} for {some}{}{unseen}, and hsatrace cannot tell which.",
                    suspects.name
                ));
                continue;
            }
            let why = match (reason, place) {
                (Some(reason), _) => format!(
                    "{reason}, while {wait} for {} in {what}",
                    suspects.either("it", "them")
                ),
                (None, Place::Operation(_, pending)) if pending.number.is_none() => {
                    format!(
                        "{} not in {what}, in which {wait}",
                        suspects.either("it is", "they are")
                    )
                }
                (None, _) => format!(
                    "{} not joined {what}, in which {wait}",
                    suspects.either("it has", "they have")
                ),
            };
            let is_slow = self.all[places[0]].state == State::Progressing;
            self.accuse(&places, !sure.is_empty() && !is_slow, why);
        }
    }

    /// The process that is all that each of several waits of a cycle needs. It has skipped them all.
    fn hub(&self, waits: &[(usize, Vec<usize>)], inside: &BTreeSet<usize>) -> Option<usize> {
        let needed = |id: usize| {
            Vec::from_iter(self.waits[id].awaited.iter().copied().filter(|it| inside.contains(it)))
        };
        let (many, single): (Vec<_>, Vec<_>) = waits.iter().partition(|it| needed(it.0).len() > 1);
        let [(_, waiters)] = many[..] else { return None };
        let is_hub = single.len() > 1 && single.iter().all(|it| needed(it.0) == *waiters);
        is_hub.then(|| waiters[0])
    }

    /// The cause of a cycle is its hub, or else its minority, or else all of its ranks.
    fn cycle(&mut self, waits: &[(usize, Vec<usize>)]) {
        let mut groups = self.alike(waits.iter().cloned());
        let inside = BTreeSet::from_iter(groups.iter().flat_map(|group| group.1.iter().copied()));
        let hub = self.hub(waits, &inside).filter(|_| groups.len() > 2);
        if let Some(own) = groups.iter().position(|group| group.1 == hub.as_slice()) {
            groups.swap(own, 1);
        }
        let unseen = waits.iter().map(|it| self.waits[it.0].unseen).max().unwrap_or(0);
        let (usual, most) =
            (self.waits[groups[0].0].place, BTreeSet::from_iter(groups[0].1.iter().copied()));
        let is_majority = 2 * most.len() > inside.len() && most.len() < inside.len();
        let may_be_outvoted =
            hub.is_none() && is_majority && 2 * most.len() <= inside.len() + unseen;
        let places =
            BTreeSet::from_iter(groups.iter().map(|it| self.waits[it.0].place.communicator()));
        // In one communicator, an operation that cannot be read may be the same as the others.
        let is_sure = |wait: &Wait| wait.is_sure && (places.len() > 1 || !wait.place.is_unknown());
        let is_sure = !may_be_outvoted && waits.iter().all(|it| is_sure(&self.waits[it.0]));
        let minority = inside.iter().copied().filter(|it| !is_majority || !most.contains(it));
        let suspects = hub.map_or_else(|| minority.collect(), |hub| vec![hub]);
        let is_in = |(id, waiters): &(usize, Vec<usize>)| {
            let subject = self.subject(waiters);
            let name =
                if *waiters == suspects { subject.either("it", "they") } else { &subject.name };
            format!("{name} {} in {}", subject.either("is", "are"), phrase(self.waits[*id].place))
        };
        let odd = Vec::from_iter(groups[1..].iter().take(MAX_SENTENCES).map(is_in)).join(", and ");
        let communicator = match places.len() {
            _ if places.contains(&None) => "",
            1 => " of the same communicator",
            _ => " of another communicator",
        };
        let how = match groups.len() {
            1 if inside.len() == 1 => {
                format!("one of its GPUs has not joined {}, in which another waits", phrase(usual))
            }
            1 => format!("{}, and each waits for another", is_in(&groups[0])),
            _ => format!(
                "{odd}, while {}{communicator}, so they wait for each other",
                is_in(&groups[0])
            ),
        };
        self.told.extend(inside);
        self.accuse(&suspects, is_sure, how);
    }

    /// Waits that only an unseen rank has not joined.
    fn lacking(&mut self, waits: &[usize], missing: &[u32]) {
        if !waits.is_empty() && !missing.is_empty() {
            self.say(not_seen(missing));
        }
        for (id, waiters) in self.with_waiters(waits.iter().copied()) {
            let unseen = match (missing, self.waits[id].unseen) {
                ([only], _) => format!("rank {only}"),
                (_, count) => {
                    counted(count as u64, "rank that was not seen", "ranks that were not seen")
                }
            };
            let (wait, what) = (self.subject(&waiters).waits(), phrase(self.waits[id].place));
            self.say(format!("{wait} in {what}, which may lack {unseen}."));
            self.told.extend(waiters);
        }
    }

    /// Waits that no rank is missing from.
    fn joined(&mut self, waits: &[usize]) {
        for (id, waiters) in self.with_waiters(waits.iter().copied()) {
            let Wait { place, finished, .. } = &self.waits[id];
            let (wait, what, past) =
                (self.subject(&waiters).waits(), phrase(*place), self.subject(finished));
            self.say(match place {
                Place::Call(_) => format!(
                    "{wait} in {what}, and none differs. A long call looks the same, so try a \
                     longer --for."
                ),
                _ if place.is_unknown() => format!(
                    "{wait} in one communicator, and hsatrace cannot read whether their operations \
                     differ."
                ),
                _ if finished.is_empty() => format!(
                    "{wait} in {what}, and none differs: suspect the network or a GPU. A long \
                     operation looks the same, so try a longer --for."
                ),
                _ => format!(
                    "{wait} in {what}, which {} {} finished: suspect another size there, or the \
                     network.",
                    past.name,
                    past.either("has", "have")
                ),
            });
            self.told.extend(waiters);
        }
    }

    /// Ends with those that only wait.
    fn victims(mut self) -> Blame {
        let mut rest = BTreeMap::<_, Vec<_>>::new();
        for wait in
            self.waits.iter().filter(|it| it.waiters.iter().any(|it| !self.told.contains(it)))
        {
            rest.entry(label(wait.place)).or_default().push(wait);
        }
        let mut rest = Vec::from_iter(rest.into_iter().map(|((_, what), waits)| (what, waits)));
        rest.sort_by_key(|(_, waits)| waits[0].waiters[0]);
        if rest.len() > MAX_VICTIM_SENTENCES {
            rest =
                vec![("other operations".into(), rest.into_iter().flat_map(|it| it.1).collect())];
        }
        for (what, waits) in rest {
            let waiters = waits.iter().flat_map(|wait| &wait.waiters);
            let wait = self.subject(waiters.filter(|it| !self.told.contains(it))).waits();
            let awaited =
                Vec::from_iter(waits.iter().filter(|it| it.is_sure).flat_map(|it| &it.awaited));
            let whom =
                (!awaited.is_empty()).then(|| format!(" for {}", self.subject(awaited).name));
            self.blame
                .sentences
                .push(capitalized(&format!("{wait}{} in {what}.", whom.unwrap_or_default())));
        }
        let suspects = || self.blame.suspects.iter().map(|&place| &self.all[place]);
        let advice = if suspects().any(|seen| seen.hung_queue().is_some()) {
            Some("A long kernel looks the same, so try a longer --for.")
        } else {
            let is_slow = suspects().any(|seen| seen.state == State::Progressing);
            is_slow.then_some("A rank that is only slow looks the same, so try a longer --for.")
        };
        self.blame.sentences.extend(advice.map(String::from));
        self.blame
    }
}
