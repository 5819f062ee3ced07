//! What changed between two runs: rates and shares, never totals, and the causes.

#![expect(missing_docs, reason = "the fields are the JSON's, which the manual describes")]

mod causes;
mod side;
mod text;

use std::collections::BTreeMap;

use hsatrace_trace::Domain;
use serde::Serialize;
pub use side::Unit;

use self::{causes::Causes, side::Side};
use crate::{Basis, Finding, Part, report::CallRow, tally::percent};

/// How run B differs from run A.
#[derive(Debug, Serialize)]
pub struct Diff {
    pub a: Run,
    pub b: Run,
    pub unit: Option<Unit>,
    pub change_ns: Option<i64>,
    pub change_percent: Option<f64>,
    pub significant: bool,
    pub load_noise_percent: Option<f64>,
    pub findings: Vec<Finding>,
    pub kernels: Vec<KernelChange>,
    pub calls: Vec<CallChange>,
}

#[derive(Debug, Serialize)]
pub struct Run {
    pub duration_ns: u64,
    pub complete: bool,
    pub lost: bool,
    pub basis: Option<Basis>,
    pub steps: u64,
    pub unit_ns: Option<u64>,
    pub dispatches_per_s: Option<f64>,
    pub busy_percent: Option<f64>,
    pub exposed_communication_percent: Option<f64>,
    pub paused_percent: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct KernelChange {
    pub symbol: Option<String>,
    pub kernel: Option<String>,
    pub change_ns: Option<i64>,
    pub a: KernelRates,
    pub b: KernelRates,
}

#[derive(Debug, Serialize)]
pub struct KernelRates {
    pub dispatches_per_s: Option<f64>,
    pub basis: Option<Basis>,
    pub mean_ns: Option<u64>,
    pub time_percent: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct CallChange {
    pub domain: Domain,
    pub name: String,
    pub a: CallRates,
    pub b: CallRates,
}

#[derive(Debug, Default, Serialize)]
pub struct CallRates {
    pub calls_per_s: Option<f64>,
    pub mean_ns: Option<u64>,
    pub time_percent: Option<f64>,
}

impl Diff {
    pub fn new(a: Part, b: Part) -> Self {
        let (mut a, mut b) = (Side::new(a), Side::new(b));
        let unit = side::align(&mut a, &mut b);
        let causes = unit.map(|unit| Causes::new(&a, &b, unit));
        let change_ns = causes.as_ref().map(Causes::change_ns);
        let mut findings = causes.as_ref().map(Causes::findings).unwrap_or_default();
        findings.extend(causes::libraries(&a.libraries, &b.libraries));
        Self {
            a: run(&a),
            b: run(&b),
            unit,
            change_ns: change_ns.map(|ns| ns as i64),
            change_percent: change_ns.and_then(|ns| percent(ns, a.unit_ns())),
            significant: causes.as_ref().is_some_and(Causes::is_significant),
            load_noise_percent: causes.and_then(|it| percent(it.load_noise_ns?, a.unit_ns())),
            findings,
            kernels: kernels(&a, &b),
            calls: calls(&a, &b),
        }
    }

    /// Whether B is slower by more than this percentage, and by more than noise. `None` if the
    /// runs cannot be compared.
    pub fn is_slower_than(&self, limit_percent: f64) -> Option<bool> {
        Some(self.change_percent? > limit_percent && self.significant)
    }
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}

fn run(side: &Side) -> Run {
    let span = side.sum(|of| of.shares.span_ns);
    let timed = |ns| side.basis.and(percent(ns, span));
    let paused = side.sum(|of| of.paused_ns);
    Run {
        duration_ns: side.report.duration_ns,
        complete: side.report.complete,
        lost: !side.report.lost.is_empty(),
        basis: side.basis,
        steps: side.report.steps.count,
        unit_ns: finite(side.unit_ns()).map(|ns| ns as u64),
        dispatches_per_s: finite(
            side.kernels.values().map(|of| of.1.dispatches).sum::<f64>() / side.seconds(),
        ),
        busy_percent: timed(side.sum(|of| of.shares.busy_ns())),
        exposed_communication_percent: timed(side.sum(|of| of.shares.exposed_ns())),
        paused_percent: side.pace().and(percent(paused, span + paused)),
    }
}

fn kernels(a: &Side, b: &Side) -> Vec<KernelChange> {
    let total = |side: &Side| side.kernels.values().map(|(_, cost)| cost.time_ns).sum::<f64>();
    let rates = |side: &Side, total_ns, key| {
        let cost = side.cost(key);
        let basis = if cost.dispatches > 0.0 { cost.basis } else { side.basis };
        let rates = KernelRates {
            dispatches_per_s: finite(cost.dispatches / side.seconds()),
            basis,
            mean_ns: basis.and(finite(cost.time_ns / cost.dispatches)).map(|ns| ns as u64),
            time_percent: basis.and(side.basis).and(percent(cost.time_ns, total_ns)),
        };
        (rates, basis.and(finite(cost.time_ns / side.units)))
    };
    let (total_a, total_b) = (total(a), total(b));
    let names: BTreeMap<_, _> =
        a.kernels.iter().chain(&b.kernels).map(|(key, of)| (key, &of.0)).collect();
    let rows = names.into_iter().map(|(key, name)| {
        let ((a, before), (b, after)) = (rates(a, total_a, key), rates(b, total_b, key));
        let change_ns = before.zip(after).map(|(before, after)| (after - before) as i64);
        KernelChange { symbol: name.symbol.clone(), kernel: name.kernel.clone(), change_ns, a, b }
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.change_ns.map(i64::unsigned_abs)));
    rows
}

fn calls(a: &Side, b: &Side) -> Vec<CallChange> {
    let mut pairs = BTreeMap::<_, [Option<&CallRow>; 2]>::new();
    for (place, side) in [a, b].into_iter().enumerate() {
        for row in &side.report.calls {
            pairs.entry((row.domain, &row.name)).or_default()[place] = Some(row);
        }
    }
    let rates = |side: &Side, domain, row: Option<&CallRow>| {
        // A run with no call of a domain did not trace it.
        if !side.report.calls.iter().any(|row| row.domain == domain) {
            return CallRates::default();
        }
        let duration = side.calls_watched_ns;
        let (calls, time_ns) = row.map_or((0, Some(0)), |row| (row.calls, row.time_ns));
        CallRates {
            calls_per_s: finite(calls as f64 * 1e9 / duration),
            mean_ns: row.and_then(CallRow::mean_ns),
            time_percent: time_ns.and_then(|ns| percent(ns as f64, duration)),
        }
    };
    let rows = pairs.into_iter().map(|((domain, name), [in_a, in_b])| CallChange {
        domain,
        name: name.clone(),
        a: rates(a, domain, in_a),
        b: rates(b, domain, in_b),
    });
    let mut rows: Vec<_> = rows.collect();
    let change = |row: &CallChange| {
        (row.b.time_percent.unwrap_or(0.0) - row.a.time_percent.unwrap_or(0.0)).abs()
    };
    rows.sort_by(|x, y| change(y).total_cmp(&change(x)));
    rows
}
