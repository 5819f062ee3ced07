//! The straggler: the rank that spends the least time in collectives, since the others wait
//! there for it.

use std::collections::BTreeMap;

use super::{Finding, STRAGGLER};
use crate::{
    profile::Profile,
    tally::median,
    words::{if_sampled, share, time},
};

/// The others must wait for this share of their time, and of their time in collectives.
const OF_ALL: f64 = 0.05;
const OF_COLLECTIVES: f64 = 0.2;
/// And for this many standard deviations of what sampling could give by chance.
const SIGMAS: f64 = 3.0;

pub fn stragglers(profiles: &[Profile]) -> Vec<Finding> {
    let mut jobs = BTreeMap::<_, Vec<&Profile>>::new();
    for rank in profiles {
        if rank.basis.is_some() && rank.shares.span_ns > 0.0 && rank.cost(true).dispatches > 0.0 {
            jobs.entry(&rank.job).or_default().push(rank);
        }
    }
    jobs.into_values().filter_map(straggler).collect()
}

fn share_of(rank: &Profile, communication: bool) -> f64 {
    rank.cost(communication).time_ns / rank.shares.span_ns
}

fn straggler(mut ranks: Vec<&Profile>) -> Option<Finding> {
    // One that joined only a few collectives, as a set-up on another GPU does, is no peer.
    let usual = median(ranks.iter().map(|rank| rank.cost(true).dispatches))?;
    ranks.retain(|rank| rank.cost(true).dispatches >= usual / 10.0);
    ranks.sort_by(|a, b| share_of(a, true).total_cmp(&share_of(b, true)));
    let (late, others) = ranks.split_first()?;
    let typical = |communication| median(others.iter().map(|rank| share_of(rank, communication)));
    let (theirs, its, span) = (typical(true)?, share_of(late, true), late.shares.span_ns);
    let peer = others[others.len() / 2];
    let variance = |rank: &Profile| rank.cost(true).variance / rank.shares.span_ns.powi(2);
    let (wait, noise) = (theirs - its, (variance(late) + variance(peer)).sqrt());
    if wait < OF_ALL.max(OF_COLLECTIVES * theirs).max(SIGMAS * noise) {
        return None;
    }
    let (compute, their_compute) = (share_of(late, false), typical(false)?);
    let cause = if compute - their_compute >= wait / 2.0 {
        format!(
            "Its other kernels take {} of the time against their {}: check that GPU's clocks and \
             temperature, and whether it is given more work.",
            share(compute, 1.0),
            share(their_compute, 1.0)
        )
    } else {
        let culprit = late.culprits.iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let place = culprit.map(|(place, _)| format!(", mostly {place}")).unwrap_or_default();
        format!(
            "Its kernels are no slower, so its host is late{place}: check its input and its CPUs."
        )
    };
    let each = late.steps.map(|pace| format!(" by {} a step", time(wait * span / pace.steps)));
    let text = format!(
        "{} is late{}. It spends {} of its time in collectives and the others {}{}, because they \
         wait there for it. {cause}",
        late.subject.process(),
        each.unwrap_or_default(),
        share(its, 1.0),
        share(theirs, 1.0),
        if_sampled(late.basis.max(peer.basis)),
    );
    let (cost_ns, subject) = (Some((wait * span) as u64), late.subject);
    Some(Finding {
        id: "straggler",
        text,
        cost_ns,
        subject,
        weight: STRAGGLER,
        ..Finding::default()
    })
}
