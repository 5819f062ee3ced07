//! The straggler: the rank that is last to reach collectives, where the others wait for it.
//!
//! All ranks leave a collective together, so the last to come is the one that is in it for the
//! least time. That needs no common clock.

use hsatrace_trace::{
    Frame,
    text::{count, counted},
};

use super::{Finding, STRAGGLER};
use crate::{
    ranks::{Attendance, Group, Member},
    registry::merged,
    tally::median,
    timeline::Spent,
    words::{self, amount, if_sampled, offset, share, time},
};

/// The others must wait for this share of their time, and of their time in collectives.
const OF_ALL: f64 = 0.05;
const OF_COLLECTIVES: f64 = 0.2;
/// Or once for half a step, or this long if there are no steps, and for this share of their time.
const LONG_WAIT_NS: f64 = 20e6;
const OF_ALL_AT_ONCE: f64 = 0.01;
/// They must wait this many times as long for it as for a usual rank.
const STANDS_OUT: f64 = 2.0;
/// And for this share of what they wait for the latest.
const OF_THE_LATEST: f64 = 0.5;
/// Ranks that come within this share of the wait are last together.
const TIED: f64 = 0.1;
const MOST: usize = 4;

/// What one rank made the others wait.
#[derive(Clone, Default)]
struct Lateness {
    /// The collectives that it was compared in, and was last to reach.
    compared: u64,
    last: u64,
    wait_ns: f64,
    /// The longest wait, and when it ended.
    longest: (f64, u64),
    /// What its GPU did more than a usual rank's, since the collective before each of those.
    extra: Spent,
    /// The dispatches of that usual rank in the same time.
    dispatches: f64,
}

pub fn stragglers(groups: &[Group]) -> Vec<Finding> {
    let mut findings: Vec<_> = groups.iter().flat_map(in_group).collect();
    findings.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    let key = |it: &Finding| (it.subject.rank, it.subject.pid, it.subject.gpu_id);
    merged(findings, key, |_, _| {}).into_iter().take(MOST).collect()
}

/// If the trace names no communicator, a group may be several.
fn in_group(group: &Group) -> Vec<Finding> {
    let late = compare(group, false);
    let may_be_several = group.members[0].communicator.is_none() && group.members.len() > 2;
    if late.is_empty() && may_be_several { compare(group, true) } else { late }
}

/// With `by_pace`, only ranks that took as long from their last collective to this one.
fn compare(group: &Group, by_pace: bool) -> Vec<Finding> {
    let mut all = vec![Lateness::default(); group.members.len()];
    let pace = |it: &Attendance| since(it).filter(|_| by_pace).unwrap_or(0.0);
    let error = |it: &Attendance| error(it, &group.members);
    for mut ranks in group.collectives() {
        // Ranks start up at their own pace.
        let counts = |it: &Attendance| {
            it.arrival.length_ns.is_some() && it.arrival.end_ns > group.members[it.member].steady_ns
        };
        ranks.retain(counts);
        ranks.sort_by(|a, b| pace(a).total_cmp(&pace(b)));
        for ranks in
            ranks.chunk_by_mut(|a, b| pace(b) - pace(a) <= TIED * pace(a) + error(a) + error(b))
        {
            ranks.sort_by(|a, b| length(a).total_cmp(&length(b)));
            let Some((first, others)) = ranks.split_first().filter(|it| !it.1.is_empty()) else {
                continue;
            };
            let peer = &others[others.len() / 2];
            ranks.iter().for_each(|it| all[it.member].compared += 1);
            let tied = length(first) + TIED * (length(peer) - length(first));
            for late in ranks.iter().take_while(|it| length(it) <= tied) {
                all[late.member].add(late, peer, &group.members);
            }
        }
    }
    let late: Vec<_> =
        (0..all.len()).filter_map(|late| straggler(late, &all, &group.members)).collect();
    // Half of the ranks may be a communicator of their own, if the trace names none.
    let is_split =
        group.members[0].communicator.is_none() && late.len() > 1 && 2 * late.len() >= all.len();
    if is_split { Vec::new() } else { late }
}

fn length(rank: &Attendance) -> f64 {
    rank.arrival.length_ns.map_or(0.0, f64::from)
}

/// The time from the end of its collective before.
fn since(rank: &Attendance) -> Option<f64> {
    Some(rank.arrival.end_ns.abs_diff(rank.previous?.end_ns) as f64)
}

fn error(rank: &Attendance, members: &[&Member]) -> f64 {
    if rank.arrival.is_measured { 0.0 } else { members[rank.member].period_ns }
}

impl Lateness {
    fn add(&mut self, late: &Attendance, peer: &Attendance, members: &[&Member]) {
        let (wait_ns, error_ns) =
            (length(peer) - length(late), error(late, members) + error(peer, members));
        if wait_ns <= error_ns {
            return;
        }
        self.last += 1;
        // Ranks that did not leave together were not waiting for each other.
        if since(late)
            .zip(since(peer))
            .is_some_and(|(a, b)| (a - b).abs() > wait_ns / 2.0 + error_ns)
        {
            return;
        }
        self.wait_ns += wait_ns;
        if wait_ns > self.longest.0 {
            self.longest = (wait_ns, late.arrival.end_ns.wrapping_sub(length(late) as u64));
        }
        let spent = |it: &Attendance| {
            let Some(previous) = it.previous else { return it.arrival.spent };
            let mut spent = it.arrival.spent - previous.spent;
            spent.communication_ns =
                (spent.communication_ns - previous.length_ns.map_or(0.0, f64::from)).max(0.0);
            spent
        };
        let mut extra = spent(late) - spent(peer);
        // Nothing shows a GPU's wait before its first kernel, but a late launch is the host's.
        if late.previous.is_none()
            && late.arrival.queued_ns.is_some_and(|ns| f64::from(ns) < wait_ns / 2.0)
        {
            extra.starved_ns = wait_ns - extra.compute_ns - extra.communication_ns - extra.held_ns;
        }
        self.extra = self.extra + extra;
        self.dispatches += spent(peer).dispatches;
    }

    /// A sentence on why it is late and any line to blame, or `None` if it only waited for another
    /// rank itself.
    fn cause(&self, late: &Member, members: &[&Member]) -> Option<(String, Option<Frame>)> {
        let Spent { compute_ns, communication_ns, held_ns, starved_ns, dispatches } = self.extra;
        // Where collectives overlap compute, one delay makes a rank late for each that follows.
        let noise_ns = 3.0 * late.period_ns * (self.last as f64).sqrt();
        let least_ns = (self.wait_ns / 2.0).min(noise_ns.max(self.longest.0 / 2.0));
        let explains = |ns: f64, others: [f64; 2]| {
            ns >= least_ns && others.iter().all(|other| ns >= 2.0 * other)
        };
        if communication_ns >= self.wait_ns / 2.0 {
            return None;
        }
        let mut frame = None;
        let sentence = if explains(compute_ns, [held_ns, starved_ns]) {
            let longer = format!("Its other kernels took {} longer than theirs", time(compute_ns));
            match dispatches > 0.1 * self.dispatches {
                true => format!(
                    "{longer}, with {} more dispatches: it is given more work.",
                    amount(dispatches)
                ),
                false => format!(
                    "{longer}: check that GPU's clocks and temperature, and whether it is given more work."
                ),
            }
        } else if explains(starved_ns, [compute_ns, held_ns]) && late.knows_queues {
            frame = extra_line(late, members)
                .filter(|it| it.1 > starved_ns / 2.0)
                .map(|it| it.0.clone());
            let line = frame.as_ref().map(|frame| format!("in {}", words::line(frame)));
            let place = line.as_ref().or(late.culprit.as_ref());
            let place = place.map(|place| format!(", mostly {place}")).unwrap_or_default();
            let advice = match late.runnable_ns >= 0.2 * late.span_ns {
                true => format!(
                    "a thread of it had no CPU for {} of the time",
                    share(late.runnable_ns, late.span_ns)
                ),
                false => "check its input and its CPUs".into(),
            };
            format!(
                "Its kernels are no slower and its GPU had nothing to do, so its host is late{place}: {advice}."
            )
        } else if explains(starved_ns, [compute_ns, held_ns]) {
            "Its kernels are no slower, and its GPU sat idle. The trace has no launches to say why."
                .into()
        } else if explains(held_ns, [compute_ns, starved_ns]) {
            format!(
                "Its kernels are no slower, but waited {} longer for copies or to start.",
                time(held_ns)
            )
        } else {
            "The trace does not show why.".into()
        };
        Some((sentence, frame))
    }
}

/// The line at which a rank is idle for longest beyond a usual rank, and by how much.
fn extra_line<'a>(late: &'a Member, members: &[&Member]) -> Option<(&'a Frame, f64)> {
    let others = members.iter().filter(|it| !std::ptr::eq(**it, late));
    let extra = late.idle_lines.iter().filter_map(|(line, ns)| {
        let at_line =
            |it: &&Member| it.idle_lines.iter().find(|it| it.0 == *line).map_or(0.0, |it| it.1);
        Some((line, ns - median(others.clone().map(at_line))?))
    });
    extra.max_by(|a, b| a.1.total_cmp(&b.1))
}

fn straggler(place: usize, all: &[Lateness], members: &[&Member]) -> Option<Finding> {
    let (late, its) = (members[place], &all[place]);
    let (wait_ns, (longest_ns, when)) = Some((its.wait_ns, its.longest)).filter(|it| it.0 > 0.0)?;
    let others = || (0..all.len()).filter(|&other| other != place);
    // Of an even number, the lesser: as many ranks may be late as are not.
    let usual =
        |of: &dyn Fn(&Lateness) -> f64| median(others().map(|it| -of(&all[it]))).map(|ns| -ns);
    let (usual_ns, usual_longest_ns) = (usual(&|it| it.wait_ns)?, usual(&|it| it.longest.0)?);
    let span_ns = median(others().map(|it| members[it].span_ns)).filter(|&ns| ns > 0.0)?;
    let communication_ns = median(others().map(|it| members[it].communication_ns))?;
    // A few waits can fall on one rank by chance.
    let by_chance = 1.0 + 3.0 / (its.last as f64).sqrt();
    let most_ns = all.iter().map(|it| it.wait_ns).fold(0.0, f64::max);
    let is_lasting = wait_ns >= (STANDS_OUT * by_chance * usual_ns).max(OF_THE_LATEST * most_ns)
        && wait_ns - usual_ns >= (OF_ALL * span_ns).max(OF_COLLECTIVES * communication_ns);
    let long_ns = late.step_ns.map_or(LONG_WAIT_NS, |step_ns| step_ns / 2.0);
    let is_sudden = longest_ns
        >= long_ns.max(OF_ALL_AT_ONCE * span_ns).max(2.0 * STANDS_OUT * usual_longest_ns);
    let (cause, frame) = its.cause(late, members).filter(|_| is_lasting || is_sudden)?;

    let steps = late
        .step_ns
        .zip(late.spacing_ns())
        .map(|(step_ns, spacing_ns)| its.compared as f64 / (step_ns / spacing_ns).round().max(1.0));
    let steps = steps.filter(|&steps| steps >= 1.5 && longest_ns < wait_ns / 2.0);
    let start_ns = when.wrapping_sub(late.origin_ns).saturating_sub(longest_ns as u64);
    let mut text = format!(
        "{} is late: it was last to reach {} of {}, and the others waited there for {}{}{}. The longest wait was {}, at {}.",
        late.subject.process(),
        count(its.last),
        counted(its.compared, "collective", "collectives"),
        time(wait_ns),
        if_sampled(
            late.basis.filter(|_| late
                .arrivals
                .iter()
                .any(|it| it.length_ns.is_some() && !it.is_measured))
        ),
        steps.map(|steps| format!(", or {} a step", time(wait_ns / steps))).unwrap_or_default(),
        time(longest_ns),
        offset(start_ns),
    );
    // The shares are of the steady steps, which a long wait may be no part of.
    if is_lasting && late.span_ns > 0.0 && wait_ns < 2.0 * communication_ns {
        let (its, theirs) =
            (share(late.communication_ns, late.span_ns), share(communication_ns, span_ns));
        text += &format!(" It spends {its} of its time in collectives, and they {theirs}.");
    }
    Some(Finding {
        id: "straggler",
        text: format!("{text} {cause}"),
        cost_ns: Some(wait_ns as u64),
        frame,
        subject: late.subject,
        moment: Some((start_ns, longest_ns as u64)),
        weight: (wait_ns / span_ns).min(0.9) + if is_lasting { STRAGGLER } else { 0.0 },
        ..Finding::default()
    })
}
