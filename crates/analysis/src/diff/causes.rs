//! Splits a change in step time by cause, and tells it from noise.

use std::collections::BTreeMap;

use hsatrace_trace::{
    Frame, Library,
    text::{counted, cut, short_names},
};

use super::side::{Side, Unit};
use crate::{
    Basis, Finding,
    collect::kernels::KernelName,
    frames,
    profile::Cost,
    timeline::occupancy::{Activity, Shares},
    words::{self, NAME_IN_SENTENCE, amount, if_sampled, share, time},
};

/// A change must be this share of a step; and more, if the runs are not timed alike or by steps.
const FLOOR: f64 = 0.02;
const ROUGH_FLOOR: f64 = 0.05;
/// And this many standard deviations. Kernels need more, since there are many to be unlucky.
const SIGMAS: f64 = 3.0;
const KERNEL_SIGMAS: f64 = 4.0;
/// A kernel must have slowed by this share of its own time.
const OWN: f64 = 0.05;
/// On a loaded machine, samples shift between kernels. So if the step is no slower, a sampled
/// kernel must have gained this share of it.
const UNCONFIRMED_FLOOR: f64 = 0.1;
/// A run is on a loaded machine if its launching thread waits for a CPU for this share of the time.
const LOADED: f64 = 0.1;
/// What no single kernel explains is told if it is this share of the whole change.
const REST: f64 = 0.25;
/// The share of the time with no kernel must have grown by this much.
const LARGER_SHARE: f64 = 0.005;
/// A kernel's count has changed if it differs by this share.
const COUNT: f64 = 0.2;

pub struct Causes<'a> {
    a: &'a Side,
    b: &'a Side,
    unit: Unit,
    floor_ns: f64,
    /// The variance of the change in a unit's time.
    variance: f64,
    /// The change that the scheduler alone can make, if both runs were on a loaded machine.
    pub load_noise_ns: Option<f64>,
    kernels: Vec<Change<'a>>,
}

/// A kernel, with its costs for one unit of work.
struct Change<'a> {
    name: &'a KernelName,
    short: String,
    a: Cost,
    b: Cost,
}

impl Change<'_> {
    fn mean_ns(cost: Cost) -> f64 {
        cost.time_ns / cost.dispatches
    }

    fn is_measured(&self) -> bool {
        self.a.basis.max(self.b.basis) == Some(Basis::Measured)
    }

    /// Whether its time is the same on a loaded host. A collective waits for other ranks' hosts.
    fn is_free_of_load(&self) -> bool {
        self.is_measured() && !self.name.communication
    }

    /// What the dispatches that both runs make have gained.
    fn slower_ns(&self) -> f64 {
        let both = self.a.dispatches.min(self.b.dispatches);
        let is_timed = both > 0.0 && self.a.basis.and(self.b.basis).is_some();
        if is_timed { (Self::mean_ns(self.b) - Self::mean_ns(self.a)) * both } else { 0.0 }
    }
}

impl<'a> Causes<'a> {
    pub fn new(a: &'a Side, b: &'a Side, unit: Unit) -> Self {
        let names: BTreeMap<_, _> =
            a.kernels.iter().chain(&b.kernels).map(|(key, of)| (key, &*of.0)).collect();
        let short = short_names(&names.keys().collect::<Vec<_>>(), NAME_IN_SENTENCE);
        let cost = |side: &Side, key| side.cost(key).per(side.units);
        let kernels = names.into_iter().zip(short).map(|((key, name), short)| Change {
            name,
            short,
            a: cost(a, key),
            b: cost(b, key),
        });
        let is_exact = unit == Unit::Step && a.basis == b.basis;
        let variance =
            |side: &Side| side.pace().filter(|_| unit == Unit::Step).map_or(0.0, |p| p.variance);
        let floor_ns = a.unit_ns() * if is_exact { FLOOR } else { ROUGH_FLOOR };
        Self {
            a,
            b,
            unit,
            floor_ns,
            variance: variance(a) + variance(b),
            load_noise_ns: load_noise_ns(a, b).filter(|&ns| ns > floor_ns),
            kernels: kernels.collect(),
        }
    }

    pub fn change_ns(&self) -> f64 {
        self.b.unit_ns() - self.a.unit_ns()
    }

    /// Whether the change is more than runs that are alike would show.
    pub fn is_significant(&self) -> bool {
        let change = self.change_ns().abs();
        // A few long stalls make a step's time vary widely, and must not hide themselves so.
        let sigmas = if change > self.a.unit_ns() / 4.0 { 2.0 } else { SIGMAS };
        let exact = self.kernels.iter().filter(|of| of.is_free_of_load());
        let exact_ns: f64 = exact.map(|of| of.b.time_ns - of.a.time_ns).sum();
        change > self.floor_ns.max(sigmas * self.variance.sqrt())
            && (self.is_beyond_load(change) || exact_ns * self.change_ns().signum() > self.floor_ns)
    }

    fn is_beyond_load(&self, ns: f64) -> bool {
        self.load_noise_ns.is_none_or(|noise_ns| ns > noise_ns)
    }

    pub fn findings(&self) -> Vec<Finding> {
        let mut findings: Vec<_> = self.kernels_changed().into_iter().collect();
        if self.a.basis.and(self.b.basis).is_some() {
            findings.extend(self.slower(false));
            findings.extend(self.slower(true));
            findings.extend(self.idleness());
        }
        findings.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        findings
    }

    fn finding(&self, id: &'static str, ns: f64, text: String) -> Finding {
        Finding { id, text, cost_ns: Some(ns as u64), weight: ns, ..Finding::default() }
    }

    /// Such as `2.40 ms a step`.
    fn each(&self, ns: f64) -> String {
        let unit = if self.unit == Unit::Step { "a step" } else { "for each second of A's work" };
        format!("{} {unit}{}", time(ns), if_sampled(self.a.basis.max(self.b.basis)))
    }

    /// Whether this much is a real part of a real slowdown.
    fn is_part(&self, ns: f64) -> bool {
        let change = self.change_ns();
        change > 0.0 && self.is_significant() && ns >= (self.floor_ns / 2.0).max(REST * change)
    }

    fn slower(&self, communication: bool) -> Vec<Finding> {
        let (id, noun) = match communication {
            true => ("slower-collective", "collective"),
            false => ("slower-kernel", "kernel"),
        };
        let advice = match (communication, &self.b.straggler) {
            (false, _) => " Compare its shapes, the libraries and the GPU's clocks.".into(),
            (true, Some(late)) => {
                format!(" {late} is late in B, and the others wait there for it.")
            }
            (true, None) if self.b.report.has_all_ranks() => {
                " No rank is late: check the network.".into()
            }
            (true, None) => " Check the network, and `report` on all ranks for a late one.".into(),
        };
        let kernels = self.kernels.iter().filter(|of| of.name.communication == communication);
        let is_slower = self.change_ns() > 0.0 && self.is_significant();
        let (clear, mut rest): (Vec<_>, Vec<_>) = kernels.partition(|of| {
            // A collective takes up whatever else varies in any rank's step.
            let variance =
                of.a.variance + of.b.variance + if communication { self.variance } else { 0.0 };
            let least = self.floor_ns.max(OWN * of.a.time_ns).max(KERNEL_SIGMAS * variance.sqrt());
            let stands_alone =
                of.is_measured() || of.slower_ns() > UNCONFIRMED_FLOOR * self.a.unit_ns();
            let is_confirmed = of.is_free_of_load()
                || is_slower
                || stands_alone && self.is_beyond_load(of.slower_ns());
            of.slower_ns() > least && is_confirmed
        });
        let single = |of: &Change| {
            let (before, after) = (Change::mean_ns(of.a), Change::mean_ns(of.b));
            let frame = self.b.launcher(of.name.shown()).cloned();
            let line = frame
                .as_ref()
                .map(|it| format!(" It is launched mostly from {}.", words::line(it)));
            let text = format!(
                "{} takes {} where it took {}, which costs {}.{}{advice}",
                of.short,
                time(after),
                time(before),
                self.each(of.slower_ns()),
                line.unwrap_or_default(),
            );
            Finding {
                symbol: of.name.symbol.clone(),
                frame,
                ..self.finding(id, of.slower_ns(), text)
            }
        };
        let mut findings: Vec<_> = clear.into_iter().map(single).collect();
        let rest_ns = rest.iter().map(|of| of.slower_ns()).sum();
        if self.is_part(rest_ns) {
            rest.retain(|of| of.slower_ns() > 0.0);
            let most = rest.iter().max_by(|x, y| x.slower_ns().total_cmp(&y.slower_ns()));
            findings.extend(most.map(|most| match most.slower_ns() >= 0.75 * rest_ns {
                true => single(most),
                false => {
                    let many = counted(rest.len() as u64, noun, &format!("{noun}s"));
                    let (each, most) = (self.each(rest_ns), &most.short);
                    let text = format!("{many} are each a little slower, by {each} in all, and {most} most.{advice}");
                    self.finding(id, rest_ns, text)
                }
            }));
        }
        findings
    }

    /// The time with no kernel, by what filled it.
    fn idleness(&self) -> Vec<Finding> {
        let copying = |of: &Shares| of.only(Activity::Copy);
        let waiting = |of: &Shares| of.only(Activity::Waiting);
        let empty = |of: &Shares| of.span_ns - of.busy_ns() - copying(of) - waiting(of);
        let host = |ns: f64| match self.b.runnable_ns() - self.a.runnable_ns() >= ns / 2.0 {
            true => "Its launching thread waits longer for a CPU.".into(),
            false => self
                .idle_line(ns)
                .map(|it| format!("The host spends that time in {}.", words::line(&it)))
                .or_else(|| self.culprit(ns))
                .unwrap_or(
                    "Look at the host: its input, its CPUs, and how fast it launches.".into(),
                ),
        };
        let copies =
            |ns| self.culprit(ns).unwrap_or("Compare the sizes and bandwidths in `report`.".into());
        let waits =
            |_| "Look for an event that it depends on, or for another user of the GPU.".into();
        let with_line = |it: Finding| Finding { frame: self.idle_line(it.weight), ..it };
        let findings = [
            self.more("host-stall", "is idle", empty, host).map(with_line),
            self.more("slower-copies", "runs only copies", copying, copies),
            self.more("delayed-start", "has work queued and runs none", waiting, waits),
        ];
        findings.into_iter().flatten().collect()
    }

    fn more(
        &self,
        id: &'static str,
        state: &str,
        time: impl Fn(&Shares) -> f64,
        advice: impl Fn(f64) -> String,
    ) -> Option<Finding> {
        let [before, now] = [self.a, self.b].map(|side| side.per_unit(|of| time(&of.shares)));
        // Time that only grows with the step is not why it grew.
        let is_larger = now / self.b.unit_ns() >= before / self.a.unit_ns() + LARGER_SHARE;
        let ns = Some((now - before).min(self.change_ns()))
            .filter(|&ns| is_larger && self.is_part(ns) && self.is_beyond_load(ns))?;
        let text = format!(
            "The GPU {state} for {} of the time, against {}, which costs {}. {}",
            share(now, self.b.unit_ns()),
            share(before, self.a.unit_ns()),
            self.each(ns),
            advice(ns),
        );
        Some(self.finding(id, ns, text))
    }

    /// The line of the function whose idle time has grown by a fair part of `ns`. Functions are
    /// compared, since an edit between the runs moves lines. If it has, only the function is named.
    fn idle_line(&self, ns: f64) -> Option<Frame> {
        let (before, now) = (self.a.idle_lines(), self.b.idle_lines());
        let is_same = |a: &Frame, b: &Frame| {
            (&a.function, a.offset, frames::file_name(a))
                == (&b.function, b.offset, frames::file_name(b))
        };
        let in_function = |lines: &[(&Frame, f64)], of: &Frame| -> f64 {
            lines.iter().filter(|it| is_same(it.0, of)).map(|it| it.1).sum()
        };
        let at_line = |lines: &[(&Frame, f64)], of: &Frame| -> f64 {
            lines.iter().filter(|it| is_same(it.0, of) && it.0.line == of.line).map(|it| it.1).sum()
        };
        // Without stacks in A, all its idle time may have been in any function.
        let unplaced_ns =
            if before.is_empty() { self.a.per_unit(|of| of.shares.starved_ns()) } else { 0.0 };
        let growth = now.iter().map(|&(frame, now_ns)| {
            let before_ns = at_line(&before, frame);
            let of_function = in_function(&now, frame) - in_function(&before, frame) - unplaced_ns;
            (frame, of_function.min(now_ns - before_ns))
        });
        let (frame, _) =
            growth.filter(|it| it.1 >= REST * ns).max_by(|x, y| x.1.total_cmp(&y.1))?;
        let has_moved = |it: &(&Frame, f64)| {
            is_same(it.0, frame) && it.1 >= REST * ns && at_line(&now, it.0) < it.1 / 2.0
        };
        Some(Frame { line: frame.line.filter(|_| !before.iter().any(has_moved)), ..frame.clone() })
    }

    /// A sentence on the call or marker in which gaps have grown by a fair part of `ns`.
    fn culprit(&self, ns: f64) -> Option<String> {
        let growth = self.b.culprits.iter().map(|(place, in_b)| {
            let in_a = self.a.culprits.get(place).unwrap_or(&0.0);
            (place, in_b / self.b.units - in_a / self.a.units)
        });
        let (place, _) =
            growth.filter(|(_, more)| *more >= REST * ns).max_by(|x, y| x.1.total_cmp(&y.1))?;
        Some(format!("The host spends that time {place}."))
    }

    fn kernels_changed(&self) -> Option<Finding> {
        let mut changed: Vec<_> = self.kernels.iter().filter(|of| self.count_changed(of)).collect();
        let cost = |of: &Change| of.b.time_ns - of.a.time_ns - of.slower_ns();
        changed.sort_by(|x, y| cost(y).abs().total_cmp(&cost(x).abs()));
        let most = changed.iter().max_by(|x, y| cost(x).total_cmp(&cost(y)))?;
        let told = changed.iter().take(6).map(|of| match (of.a.dispatches, of.b.dispatches) {
            (0.0, now) => format!("{} is new ({})", of.short, amount(now)),
            (before, 0.0) => format!("{} is gone ({})", of.short, amount(before)),
            (before, now) => {
                format!("{} went from {} to {}", of.short, amount(before), amount(now))
            }
        });
        let ns: f64 = changed.iter().map(|of| cost(of)).sum();
        let is_timed = self.a.basis.and(self.b.basis).is_some();
        let verb = if ns < 0.0 { "saves" } else { "costs" };
        let text = format!(
            "The count of {} in a {} has changed{}: {}.",
            counted(changed.len() as u64, "kernel", "kernels"),
            if self.unit == Unit::Step { "step" } else { "second of A's work" },
            if is_timed { format!(", which {verb} {}", self.each(ns)) } else { String::new() },
            told.collect::<Vec<_>>().join("; "),
        );
        let finding = self.finding("kernels-changed", ns.max(0.0), text);
        let (symbol, cost_ns) = (most.name.symbol.clone(), finding.cost_ns.filter(|_| is_timed));
        Some(Finding { symbol, cost_ns, ..finding })
    }

    fn count_changed(&self, of: &Change) -> bool {
        let (a, b) = (of.a.dispatches, of.b.dispatches);
        let noise = (a / self.a.units + b / self.b.units).sqrt();
        // What a step does every time does not come and go by chance.
        let is_regular = self.unit == Unit::Step && a.min(b) == 0.0 && a.max(b) > 1.0 - COUNT;
        of.name.symbol.is_some()
            && (is_regular || (a - b).abs() > (COUNT * a.min(b)).max(KERNEL_SIGMAS * noise))
    }
}

/// A scheduler can favour one run from start to end, which the variance of its steps does not show.
/// That is taken to cost no more than both runs waited, nor than the slower one did not compute.
fn load_noise_ns(a: &Side, b: &Side) -> Option<f64> {
    let slower = if b.unit_ns() > a.unit_ns() { b } else { a };
    let not_computing_ns =
        slower.per_unit(|of| of.shares.span_ns - of.shares.busy_ns() + of.shares.exposed_ns());
    let is_loaded = |side: &Side| side.runnable_ns() >= LOADED * side.unit_ns();
    (is_loaded(a) && is_loaded(b))
        .then(|| a.runnable_ns().min(b.runnable_ns()).min(not_computing_ns))
}

pub fn libraries(a: &[Library], b: &[Library]) -> Vec<Finding> {
    fn by_name(libraries: &[Library]) -> BTreeMap<&str, &Library> {
        libraries.iter().map(|of| (of.path.split(".so").next().unwrap_or_default(), of)).collect()
    }
    let before = by_name(a);
    let findings = by_name(b).into_iter().filter_map(|(name, now)| {
        let differs = |of: fn(&Library) -> &Option<String>| {
            let (before, now) = (of(before.get(name)?).as_ref()?, of(now).as_ref()?);
            (before != now).then(|| format!("{} to {}", cut(before, 24), cut(now, 24)))
        };
        let build = || differs(|of| &of.build_id).map(|change| format!("build {change}"));
        let change =
            differs(|of| &of.version).map(|change| format!("version {change}")).or_else(build)?;
        let text = format!("{name} changed from {change}.");
        Some(Finding { id: "library-changed", text, name: Some(name.into()), ..Finding::default() })
    });
    findings.collect()
}
