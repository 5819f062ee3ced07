//! Calls that recur in every step, and should not.

use hsatrace_trace::Frame;

use super::{Evidence, Finding};
use crate::{
    collect::calls::Role,
    timeline::{
        host::Habit,
        occupancy::{Activity, Shares},
        steps::Steps,
    },
    words::{self, amount, share, time},
};

/// A call is in every step if it is in this share of them.
const EVERY: f64 = 0.9;
/// A wait or a copy matters if it may leave the GPU idle for this share of the time.
const HARMFUL: f64 = 0.1;
/// The most idle time that a step's only wait is blamed for: the queue's refilling.
const REFILL_NS: f64 = 1e6;

pub fn all(evidence: &Evidence) -> Vec<Finding> {
    let timeline = evidence.timeline;
    let mut loads = vec![None::<&Shares>; timeline.hosts.len()];
    for worker in &timeline.workers {
        let (occupancy, load) =
            (timeline.occupancy(&timeline.gpus[worker.gpu]), &mut loads[worker.process]);
        if occupancy.basis.is_some()
            && load.is_none_or(|l| l.busy_ns() < occupancy.usual().busy_ns())
        {
            *load = Some(occupancy.usual());
        }
    }
    let stepping =
        timeline.hosts.iter().zip(loads).enumerate().filter_map(|(process, (host, load))| {
            // One step shows no habit.
            let steps = host
                .steps
                .as_ref()
                .filter(|steps| steps.steady_count * host.calls_watched >= 2.0)?;
            Some(Loop { evidence, process, steps, watched: host.calls_watched, load })
        });
    stepping.flat_map(|of| [of.allocation(), of.sync(), of.copy()]).flatten().collect()
}

struct Loop<'a> {
    evidence: &'a Evidence<'a>,
    process: usize,
    steps: &'a Steps,
    /// The share of them in which calls were watched.
    watched: f64,
    /// That of its busiest GPU.
    load: Option<&'a Shares>,
}

/// The calls of some roles that every step makes.
struct Recurring {
    /// The function that takes the most time.
    name: Option<String>,
    /// The line that calls it most.
    frame: Option<Frame>,
    per_step: f64,
    time_ns: f64,
    /// Such as `calls hipFree in every step (2 a step, 1.00 ms)`.
    phrase: String,
}

impl Loop<'_> {
    fn span_ns(&self) -> f64 {
        self.steps.steady.total() as f64
    }

    fn watched_steps(&self) -> f64 {
        self.watched * self.steps.steady_count
    }

    fn recurs(&self, habit: &Habit) -> bool {
        let (spans, calls) = (habit.spans as f64, habit.calls as f64);
        // A call near a step's edge falls now on one side of it, and now on the other.
        spans >= self.watched * self.steps.steady_spans / 2.0
            && calls >= EVERY * self.watched_steps()
    }

    fn recurring(&self, roles: &[Role]) -> Option<Recurring> {
        let functions = &self.evidence.analysis.calls.functions;
        let habits = self.evidence.timeline.hosts[self.process].habits.iter();
        let habits = habits.filter_map(|(id, habit)| Some((&functions[(*id)? as usize], habit)));
        let mut habits: Vec<_> =
            habits.filter(|(f, h)| roles.contains(&f.role) && self.recurs(h)).collect();
        // Name what allocates before what frees.
        habits.sort_by_key(|(f, habit)| (f.role == Role::Free, -habit.time_ns as i64, &f.row.name));
        let names: Vec<_> = habits.iter().map(|(function, _)| function.row.name.as_str()).collect();
        let steps = self.watched_steps();
        let per_step = habits.iter().map(|(_, habit)| habit.calls as f64).sum::<f64>() / steps;
        let time_ns = habits.iter().map(|(_, habit)| habit.time_ns).sum::<f64>();
        let (list, calls, each) = (names.join(" and "), amount(per_step), time(time_ns / steps));
        let mut phrase = format!("calls {list} in every step ({calls} a step, taking {each})");
        let name = names.first()?.to_string();
        let caller = self.caller(&name);
        if let Some((frame, is_alone)) = caller {
            let mostly = if is_alone { "" } else { "most often " };
            phrase += &format!(", {mostly}from {}", words::line(frame));
        }
        let frame = caller.map(|it| it.0.clone());
        Some(Recurring { name: Some(name), frame, per_step, time_ns, phrase })
    }

    /// The line that calls a function most in the steady steps, and whether no other does.
    fn caller(&self, function: &str) -> Option<(&Frame, bool)> {
        let Evidence { analysis, timeline, .. } = self.evidence;
        let callers =
            analysis.stacks.callers.iter().zip(&timeline.steady_calls).filter(|(it, calls)| {
                it.process == self.process
                    && **calls > 0
                    && self.evidence.function(it.function) == function
            });
        let (most, _) = callers.clone().max_by_key(|it| it.1)?;
        Some((analysis.stacks.frame(most.line?), callers.count() == 1))
    }

    fn finding(
        &self,
        id: &'static str,
        calls: Recurring,
        cost: Option<f64>,
        rest: &str,
    ) -> Finding {
        let subject = self.evidence.subject(self.process, None);
        Finding {
            id,
            text: format!("{} {}{rest}", subject.process(), calls.phrase),
            cost_ns: cost.map(|ns| ns as u64),
            name: calls.name,
            frame: calls.frame,
            subject,
            weight: cost.unwrap_or(0.0) / self.span_ns(),
            ..Finding::default()
        }
    }

    fn allocation(&self) -> Option<Finding> {
        let advice = ". That goes to the driver, and a free waits for the GPU. Allocate once, or \
                      use a caching allocator.";
        if let Some(calls) = self.recurring(&[Role::Allocate, Role::Free]) {
            let cost = Some(calls.time_ns);
            return Some(self.finding("allocation-in-loop", calls, cost, advice));
        }
        // Without calls, `memory` records still show it.
        let habits = &self.evidence.timeline.hosts[self.process].habits;
        let has_calls = self.evidence.analysis.context.processes[self.process].calls > 0;
        let habit = habits.get(&None).filter(|habit| !has_calls && self.recurs(habit))?;
        let per_step = habit.calls as f64 / self.watched_steps();
        let phrase = format!("allocates in every step ({} a step)", amount(per_step));
        let calls = Recurring { name: None, frame: None, per_step, time_ns: 0.0, phrase };
        Some(self.finding("allocation-in-loop", calls, None, advice))
    }

    fn sync(&self) -> Option<Finding> {
        let calls = self.recurring(&[Role::Sync])?;
        let is_several = calls.per_step > 1.5;
        let cost = self.load.map(|load| match is_several {
            true => load.starved_ns(),
            false => load.brief.ns.min(REFILL_NS * self.steps.steady_count),
        });
        let rest = self.harm(cost, is_several)?
            + ". Each wait empties the queue. Wait less often, or on an event of an earlier step.";
        Some(self.finding("sync-in-loop", calls, cost, &rest))
    }

    fn copy(&self) -> Option<Finding> {
        let calls = self.recurring(&[Role::Copy])?;
        let cost =
            self.load.map(|load| calls.time_ns.min(load.starved_ns() + load.only(Activity::Copy)));
        let rest = self.harm(cost, calls.time_ns >= HARMFUL * self.span_ns())?
            + ". Keep the data on the GPU, or copy it ahead from pinned memory on another stream.";
        Some(self.finding("copy-in-loop", calls, cost, &rest))
    }

    /// A clause on the idle time, or `None` if the habit is harmless.
    fn harm(&self, idle_ns: Option<f64>, if_unknown: bool) -> Option<String> {
        let Some(idle_ns) = idle_ns else { return if_unknown.then(String::new) };
        let clause = || {
            format!(", which may idle the GPU for {} of the step", share(idle_ns, self.span_ns()))
        };
        (idle_ns >= HARMFUL * self.span_ns()).then(clause)
    }
}
