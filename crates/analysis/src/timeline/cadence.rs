//! Finds what begins a step: a marker range, or else a kernel's turn in a repeating sequence.

use crate::{
    collect::{
        cadence::{Cadence, MIN_STEPS, strict_period},
        markers::{Claim, Family},
    },
    step_rules::{Rule, name_hash},
};

/// A range that is only a part of a step must come this often to count steps.
const MIN_PHASES: u64 = 3;
/// A model has at most this many layers, and a pass through them takes at most this long. A loop
/// of more, or for longer, is taken for steps.
const MAX_LAYERS: u64 = 256;
const MAX_PASS_NS: u64 = 1_000_000_000;

#[derive(Clone, PartialEq)]
pub enum Anchor {
    /// Every `every`th dispatch of a site.
    Site { id: usize, every: u64 },
    /// Any range of these families. If `is_whole`, each range is a step, and not a part of one.
    Markers { ids: Vec<usize>, is_whole: bool },
}

#[derive(Clone)]
pub struct Choice {
    pub anchor: Anchor,
    pub rule: Rule,
    /// In the whole trace.
    pub steps: u64,
}

/// A kernel of a process's busiest queue.
#[derive(Clone, Copy)]
pub struct Beat<'a> {
    pub site: usize,
    pub name: &'a str,
    pub cadence: &'a Cadence,
}

/// What a process's steps may be told by.
#[derive(Default)]
pub struct Candidates<'a> {
    pub markers: Vec<(usize, &'a Family)>,
    /// Those of its busiest queue, and how that began.
    pub beats: Vec<Beat<'a>>,
    pub sequence: &'a [u32],
    /// How often the host waited for the GPU.
    pub waits: u64,
    pub duration_ns: u64,
}

impl Beat<'_> {
    fn choice(&self, every: u64) -> Choice {
        let (anchor, name) = (Anchor::Site { id: self.site, every }, name_hash(self.name));
        Choice {
            anchor,
            rule: Rule::Kernel { name, every },
            steps: self.cadence.count.div_ceil(every),
        }
    }
}

impl Candidates<'_> {
    pub fn choose(&self) -> Option<Choice> {
        let by_kernels = self.by_sequence().or_else(|| self.by_rhythm());
        let (firsts, lasts) = (
            self.beats.iter().map(|it| it.cadence.first_ns),
            self.beats.iter().map(|it| it.cadence.last_ns),
        );
        let work_ns = firsts
            .min()
            .zip(lasts.max())
            .map_or(self.duration_ns, |(first, last)| last.saturating_sub(first));
        let is_believed = |family: &Family| {
            let extent_ns = family.extent.1 - family.extent.0;
            let agrees = |it: &Choice| it.steps.abs_diff(family.ranges) <= 1 + it.steps / 4;
            match family.claim {
                Claim::None => false,
                // A host that is far ahead may have marked all of them before the selected time.
                _ if family.row.count == 0 && family.ranges >= MIN_STEPS => false,
                // One or two that fill the trace show that whatever repeats in them is a layer.
                Claim::Phase
                    if family.time_ns >= work_ns / 10 * 9 && family.ranges < MIN_PHASES =>
                {
                    true
                }
                Claim::Phase => {
                    family.ranges >= MIN_PHASES
                        && extent_ns >= work_ns / 2
                        && by_kernels.as_ref().is_none_or(agrees)
                }
                Claim::Step => extent_ns >= work_ns / 10,
                _ => true,
            }
        };
        let named = || self.ranges().filter(|family| is_believed(family));
        // A profiler that is never told of steps puts all of them in one.
        let has_others = named().any(|family| family.claim == Claim::Step);
        let is_all = |it: &Family| it.claim == Claim::PyTorch && it.ranges == 1 && has_others;
        if let Some(family) = named().max_by_key(|it| (!is_all(it), it.claim, it.time_ns)) {
            return Some(self.by_marker(family));
        }
        let is_layer = |it: &Family| {
            ["layer", "block"].iter().any(|word| it.pattern.to_lowercase().contains(word))
        };
        let repeating = || self.ranges().filter(|it| it.ranges >= MIN_STEPS && !is_layer(it));
        by_kernels.or_else(|| repeating().max_by_key(|it| it.time_ns).map(|it| self.by_marker(it)))
    }

    /// Every choice that it could make if its job's other ranks do.
    pub fn possible(&self) -> impl Iterator<Item = Choice> {
        let turn = strict_period(self.sequence).unwrap_or_default();
        let repeating = self.beats.iter().filter(|beat| beat.cadence.count >= MIN_STEPS);
        let markers = self.ranges().filter(|it| it.claim != Claim::None || it.ranges >= MIN_STEPS);
        (repeating.map(|beat| beat.choice(1)))
            .chain(self.in_turn(turn).into_iter().map(|(beat, every)| beat.choice(every)))
            .chain(markers.take(MAX_LAYERS as usize).map(|family| self.by_marker(family)))
    }

    fn dispatches(&self) -> u64 {
        self.beats.iter().map(|beat| beat.cadence.count).sum()
    }

    /// The families whose ranges follow each other, and do not overlap.
    fn ranges(&self) -> impl Iterator<Item = &Family> {
        let families = self.markers.iter().map(|it| it.1);
        families.filter(|it| it.ranges > 0 && it.time_ns <= it.extent.1 - it.extent.0)
    }

    fn by_marker(&self, family: &Family) -> Choice {
        let is_frameworks = family.claim > Claim::Step;
        let is_kin = |other: &Family| {
            if is_frameworks {
                other.claim == family.claim
            } else {
                other.pattern == family.pattern
            }
        };
        let kin = || self.markers.iter().filter(|(_, other)| is_kin(other));
        let is_whole = is_frameworks || family.time_ns >= (family.extent.1 - family.extent.0) / 2;
        let pattern = if is_frameworks { family.claim as u64 } else { name_hash(&family.pattern) };
        Choice {
            anchor: Anchor::Markers { ids: kin().map(|it| it.0).collect(), is_whole },
            rule: Rule::Marker { pattern },
            steps: kin().map(|it| it.1.ranges).sum(),
        }
    }

    /// The kernels of one turn, each with how often it runs there.
    fn in_turn(&self, turn: &[u32]) -> Vec<(&Beat<'_>, u64)> {
        let mut turn = turn.to_vec();
        turn.sort_unstable();
        let place =
            |site: u32| self.beats.binary_search_by_key(&(site as usize), |beat| beat.site).ok();
        let kernels = turn.chunk_by(|a, b| a == b);
        kernels.filter_map(|same| Some((&self.beats[place(same[0])?], same.len() as u64))).collect()
    }

    /// For a loop in which no kernel runs just once, and so none keeps its rhythm.
    fn by_sequence(&self) -> Option<Choice> {
        let kernels = self.in_turn(strict_period(self.sequence)?);
        let (first, every) = kernels.iter().min_by_key(|(beat, _)| beat.cadence.first)?;
        kernels.iter().all(|&(_, every)| every > 1).then(|| first.choice(*every))
    }

    /// A model's layers repeat too, and so does the logging of every tenth step. The step is the
    /// slowest rhythm that a fair number of kernels keep, unless that is one of layers.
    fn by_rhythm(&self) -> Option<Choice> {
        let dispatches = self.dispatches();
        let mut even: Vec<_> =
            self.beats.iter().filter(|it| it.cadence.is_even(dispatches)).copied().collect();
        even.sort_by_key(|beat| beat.cadence.count);
        // A trace that starts or ends inside a step has some kernels once more than others.
        let rhythms: Vec<_> =
            even.chunk_by(|a, b| b.cadence.count - a.cadence.count <= 1).collect();
        let count = |rhythm: &[Beat]| rhythm[rhythm.len() - 1].cadence.count;
        let lasting = || rhythms.iter().filter(|rhythm| count(rhythm) >= MIN_STEPS);
        let most = lasting().map(|rhythm| rhythm.len()).max()?;
        let rhythm = *lasting().find(|rhythm| rhythm.len() * 5 >= most)?;
        let has_layers =
            lasting().any(|it| count(it) >= 4 * count(rhythm) && it.len() * 2 >= rhythm.len());
        let (first, last) = (earliest(rhythm)?, rhythm.iter().map(|it| it.cadence.last).max()?);
        let Cadence { count: turns, first_ns, last_ns, .. } = *first.cadence;
        // The host waits for the GPU between steps, if at all, and never between layers.
        let are_layers_of = |passes: u64| {
            !has_layers
                && self.waits * 2 < turns
                && (2 * passes..=MAX_LAYERS * passes).contains(&turns)
                && last_ns.saturating_sub(first_ns) / passes < MAX_PASS_NS
        };
        // A pass has kernels of its own: an embedding before its layers, and a head after them.
        if let Some(slower) = rhythms.iter().find(|it| it.len() >= 2 && are_layers_of(count(it))) {
            return earliest(slower).map(|beat| beat.choice(1));
        }
        let once: Vec<_> = self
            .beats
            .iter()
            .filter(|it| it.cadence.count == 1)
            .map(|it| it.cadence.first)
            .collect();
        let is_one_pass = once.iter().any(|&at| at < first.cadence.first)
            && once.iter().any(|&at| at > last)
            && are_layers_of(1);
        (!is_one_pass).then(|| first.choice(1))
    }
}

fn earliest<'a, 'b>(rhythm: &'a [Beat<'b>]) -> Option<&'a Beat<'b>> {
    rhythm.iter().min_by_key(|beat| beat.cadence.first)
}
