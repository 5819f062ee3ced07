//! One run, summed over its GPUs and brought to a unit of work that the other run shares.

use std::{collections::BTreeMap, mem, sync::Arc};

use hsatrace_trace::{Frame, Library};

use crate::{
    Basis, Part,
    collect::kernels::KernelName,
    profile::{Cost, Pace, Profile},
    registry::merged,
    report::Report,
    tally::median,
};

/// A process with less than this share of the busiest one's dispatches is a helper.
const HELPER: f64 = 0.1;

pub struct Side {
    pub report: Report,
    pub libraries: Vec<Library>,
    pub straggler: Option<String>,
    pub basis: Option<Basis>,
    /// By demangled name, which is all that some tools give.
    pub kernels: BTreeMap<String, (Arc<KernelName>, Cost)>,
    pub culprits: BTreeMap<String, f64>,
    pub calls_watched_ns: f64,
    /// How many steps, or other units of work, the sums below cover.
    pub units: f64,
    profiles: Vec<Profile>,
}

impl Side {
    pub fn new(mut part: Part) -> Self {
        let (mut profiles, libraries) =
            (mem::take(&mut part.profiles), mem::take(&mut part.libraries));
        let busiest = profiles.iter().map(|profile| profile.shares.dispatches).max().unwrap_or(0);
        profiles.retain(|profile| profile.shares.dispatches as f64 >= HELPER * busiest as f64);
        let (mut kernels, mut culprits) = (BTreeMap::new(), BTreeMap::new());
        for profile in &mut profiles {
            // Dispatches without times still ran within the trace.
            if profile.shares.span_ns <= 0.0 && profile.basis.is_none() {
                profile.shares.span_ns = part.duration_ns() as f64;
            }
            for (name, cost) in profile.kernels.iter().filter(|(_, cost)| cost.dispatches > 0.0) {
                let sum =
                    kernels.entry(name.shown().into()).or_insert((name.clone(), Cost::default()));
                sum.1 = sum.1.plus(*cost);
            }
            for (place, ns) in &profile.culprits {
                *culprits.entry(place.clone()).or_default() += ns;
            }
        }
        profiles.retain(|profile| profile.shares.span_ns > 0.0 && !profile.kernels.is_empty());
        let bases: Option<Vec<_>> = profiles.iter().map(|profile| profile.basis).collect();
        let basis = bases.and_then(|bases| bases.into_iter().max());
        let (calls_watched_ns, report) = (part.calls_watched_ns as f64, Report::new([part]));
        let straggler = report.findings.iter().find(|finding| finding.id == "straggler");
        let straggler = straggler.map(|finding| finding.subject.process());
        Self {
            report,
            libraries,
            straggler,
            basis,
            kernels,
            culprits,
            calls_watched_ns,
            units: 0.0,
            profiles,
        }
    }

    pub fn sum(&self, of: impl Fn(&Profile) -> f64) -> f64 {
        self.profiles.iter().map(of).sum()
    }

    pub fn per_unit(&self, of: impl Fn(&Profile) -> f64) -> f64 {
        self.sum(of) / self.units
    }

    /// The time that the figures cover, in seconds.
    pub fn seconds(&self) -> f64 {
        self.sum(|profile| profile.shares.span_ns) / self.profiles.len() as f64 / 1e9
    }

    pub fn unit_ns(&self) -> f64 {
        self.per_unit(|profile| profile.shares.span_ns)
    }

    /// How long the launching thread waited for a CPU in a unit of work.
    pub fn runnable_ns(&self) -> f64 {
        self.per_unit(|of| of.starvation.map_or(0.0, |it| it.runnable_ns))
    }

    /// The lines in which its GPUs were idle, each with that time in a unit of work.
    pub fn idle_lines(&self) -> Vec<(&Frame, f64)> {
        let lines = self.profiles.iter().flat_map(|it| &it.idle_lines);
        let lines =
            lines.filter_map(|(frame, time)| Some((frame.as_ref()?, time.usual_ns / self.units)));
        merged(lines, |it| it.0, |sum, more| sum.1 += more.1)
    }

    /// The line that launched most of a kernel's time, if one did.
    pub fn launcher(&self, kernel: &str) -> Option<&Frame> {
        let flame = &self.report.flame;
        let leaves = flame
            .leaves()
            .iter()
            .filter(|it| it.kernel.is_some_and(|id| flame.kernels()[id].name == kernel));
        let lines = leaves.map(|leaf| (flame.paths.line(leaf.path), leaf.time_ns));
        let lines = merged(lines, |it| it.0, |sum, more| sum.1 += more.1);
        let all_ns: f64 = lines.iter().map(|it| it.1).sum();
        Some(&flame.paths.frames()[lines.iter().find(|it| it.1 > all_ns / 2.0)?.0? as usize])
    }

    pub fn cost(&self, kernel: &str) -> Cost {
        self.kernels.get(kernel).map(|(_, cost)| *cost).unwrap_or_default()
    }

    /// Ranks step together, so more of them make the mean step no surer.
    pub fn pace(&self) -> Option<Pace> {
        let paces: Vec<_> =
            self.profiles.iter().map(|profile| profile.steps).collect::<Option<_>>()?;
        let variance = median(paces.iter().map(|pace| pace.variance))?;
        Some(Pace { steps: paces.iter().map(|pace| pace.steps).sum(), variance })
    }
}

/// What the two runs' times are given for.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    /// One steady step.
    Step,
    /// The dispatches that the first run made in a second.
    Second,
}

/// Sets both sides' `units`, unless either ran no kernel.
pub fn align(a: &mut Side, b: &mut Side) -> Option<Unit> {
    if a.profiles.is_empty() || b.profiles.is_empty() {
        return None;
    }
    let counts =
        a.kernels.iter().map(|(name, (_, cost))| (cost.dispatches, b.cost(name).dispatches));
    let counts: Vec<_> = counts.filter(|&(_, in_b)| in_b > 0.0).collect();
    let all = |side: &Side| side.kernels.values().map(|(_, cost)| cost.dispatches).sum::<f64>();
    let work = weighted_ratio(counts.clone()).unwrap_or(all(b) / all(a));
    if let Some((Pace { steps: of_a, .. }, Pace { steps: of_b, .. })) = a.pace().zip(b.pace()) {
        // Else one run's step may be the other's layer.
        let agrees = |(in_a, in_b): &(f64, f64)| (in_b / of_b / (in_a / of_a) - 1.0).abs() < 0.2;
        if counts.is_empty() || counts.iter().any(agrees) {
            (a.units, b.units) = (of_a, of_b);
            return Some(Unit::Step);
        }
    }
    a.units = a.sum(|profile| profile.shares.span_ns) / 1e9;
    b.units = a.units * work;
    (b.units > 0.0 && b.units.is_finite()).then_some(Unit::Second)
}

/// The ratio of the counts of the median dispatch's kernel.
fn weighted_ratio(mut counts: Vec<(f64, f64)>) -> Option<f64> {
    counts.sort_by(|x, y| (x.1 / x.0).total_cmp(&(y.1 / y.0)));
    let mut ahead = counts.iter().map(|(in_a, _)| in_a).sum::<f64>() / 2.0;
    let (in_a, in_b) = counts.into_iter().find(|(in_a, _)| {
        ahead -= in_a;
        ahead <= 0.0
    })?;
    Some(in_b / in_a)
}
