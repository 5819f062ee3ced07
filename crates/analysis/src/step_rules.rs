//! What marks the steps of a job, so that all its ranks count the same thing.

use std::{cmp::Reverse, collections::BTreeMap, hash::BuildHasher};

use rustc_hash::{FxBuildHasher, FxHashMap};

/// A job's id and size, which tell ranks that work together.
pub type JobKey = (Option<String>, Option<u32>);

/// What begins a step. Names are hashed, since ranks only compare them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rule {
    Marker {
        pattern: u64,
    },
    /// Every `every`th dispatch of a kernel.
    Kernel {
        name: u64,
        every: u64,
    },
}

pub fn name_hash(name: &str) -> u64 {
    FxBuildHasher.hash_one(name)
}

/// One rank's own choice.
#[derive(Debug)]
pub struct Vote {
    pub job: JobKey,
    pub rule: Rule,
    pub steps: u64,
    /// The rules that it could follow, and how many steps each would give it.
    pub possible: FxHashMap<Rule, u64>,
}

impl Vote {
    /// Markers outrank rhythm, so a rank keeps to its kind of rule. And one rank's step may begin
    /// with a kernel that another runs in every layer.
    fn can_follow(&self, (rule, steps): (Rule, u64)) -> bool {
        let is_marker = |rule| matches!(rule, Rule::Marker { .. });
        let is_alike = |own: &u64| *own.max(&steps) < 2 * own.min(&steps);
        is_marker(self.rule) == is_marker(rule) && self.possible.get(&rule).is_some_and(is_alike)
    }
}

/// For each job, the rules by which its ranks find their steps.
#[derive(Clone, Debug, Default)]
pub struct StepRules(BTreeMap<JobKey, Vec<(Rule, u64)>>);

impl StepRules {
    /// Puts first the rules that the most ranks can follow, and then those that the most chose.
    pub(crate) fn elect(votes: &[Vote]) -> Self {
        let mut jobs = BTreeMap::<_, Vec<&Vote>>::new();
        votes.iter().for_each(|vote| jobs.entry(vote.job.clone()).or_default().push(vote));
        let ranked = |votes: Vec<&Vote>| {
            let rules: BTreeMap<_, _> = votes.iter().map(|vote| (vote.rule, vote.steps)).collect();
            let mut rules = Vec::from_iter(rules);
            rules.sort_by_cached_key(|&(rule, steps)| {
                let count =
                    |is: &dyn Fn(&Vote) -> bool| votes.iter().filter(|vote| is(vote)).count();
                Reverse((
                    count(&|vote| vote.can_follow((rule, steps))),
                    count(&|vote| vote.rule == rule),
                    steps,
                ))
            });
            rules
        };
        Self(jobs.into_iter().map(|(job, votes)| (job, ranked(votes))).collect())
    }

    /// The rule for a rank, and about how many steps that gives.
    pub(crate) fn for_rank(&self, vote: &Vote) -> Option<(Rule, u64)> {
        self.0.get(&vote.job)?.iter().copied().find(|&rule| vote.can_follow(rule))
    }

    /// Whether any rank counts other steps than these rules would give it.
    pub(crate) fn overrule(&self, votes: &[Vote]) -> bool {
        votes.iter().any(|vote| {
            let differs = |(rule, steps): (Rule, u64)| {
                rule != vote.rule && steps.abs_diff(vote.steps) > 1 + steps / 10
            };
            self.for_rank(vote).is_some_and(differs)
        })
    }
}
