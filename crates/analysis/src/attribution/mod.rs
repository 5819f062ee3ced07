//! One file's time by stack, and from that by line and by operator.

mod divide;

use std::collections::BTreeMap;

use divide::{Share, Stratum};
use hsatrace_trace::Frame;

use crate::{
    Analysis, Basis,
    collect::{
        launches::{Cell, Likeness},
        queues::Site,
    },
    flame::{Flame, Kernel, Leaf, Process},
    rows::{OperatorRow, ProcessRow, SiteRow},
    timeline::Timeline,
};

/// A kernel in one process.
#[derive(Default)]
struct Launched {
    strata: BTreeMap<Likeness, Stratum>,
    basis: Option<Basis>,
}

/// By process and kernel. Each site's time is that of the report's table of kernels.
fn launched(analysis: &Analysis, timeline: &Timeline) -> BTreeMap<(usize, usize), Launched> {
    let (queues, cells) = (&analysis.queues, &analysis.shared.launches.cells);
    let ran_ns = |site: u32, cell: &Cell| {
        let estimate = &timeline.estimates[site as usize];
        cell.first_ns * estimate.first_share + cell.other_ns * estimate.other_share
    };
    let mut sampled_ns = vec![0.0; queues.sites.len()];
    cells.iter().for_each(|(&(site, ..), cell)| sampled_ns[site as usize] += ran_ns(site, cell));
    let mut all = BTreeMap::new();
    let mut add = |site: &Site, likeness, path, share| {
        let kernel: &mut Launched =
            all.entry((queues.queues[site.queue].process, site.kernel)).or_default();
        kernel.strata.entry(likeness).or_default().entry(path).or_default().add(share);
        kernel.basis = kernel.basis.max(site.tally.partial_basis());
    };
    for (&(id, likeness, path), cell) in cells {
        let site @ Site { tally, .. } = &queues.sites[id as usize];
        let estimated_ns =
            tally.partial_basis().map_or(0.0, |basis| tally.time_ns(basis) - tally.measured_ns);
        let time_ns =
            cell.measured_ns + estimated_ns * ran_ns(id, cell) / sampled_ns[id as usize].max(1.0);
        add(
            site,
            likeness,
            path,
            Share { dispatches: cell.dispatches, time_ns, weight: cell.weight },
        );
    }
    // Without stacks there are no cells, and each kernel's time is one leaf.
    for site in queues.sites.iter().filter(|_| !analysis.shared.launches.is_on) {
        let time_ns = site.tally.partial_basis().map_or(0.0, |basis| site.tally.time_ns(basis));
        let share = Share { dispatches: site.tally.dispatches as f64, time_ns, weight: 0.0 };
        if share != Share::default() {
            add(site, Likeness::default(), None, share);
        }
    }
    all
}

/// It takes the analysis's paths. `rows` are those of its processes.
pub fn flame(analysis: &mut Analysis, timeline: &Timeline, rows: &[ProcessRow]) -> Flame {
    let paths = std::mem::take(&mut analysis.stacks.paths);
    let mut flame = Flame::new(paths, rows.iter().map(process).collect());
    for ((process, kernel), Launched { strata, mut basis }) in launched(analysis, timeline) {
        let mut shares = Stratum::new();
        if analysis.shared.launches.sampled.contains(&process) {
            shares = divide::divide(strata, basis == Some(Basis::Measured));
            basis = basis.and(Some(Basis::Sampled));
            flame.estimates_dispatches = true;
        } else {
            strata.into_values().for_each(|stratum| divide::merge(&mut shares, stratum));
        }
        let name = &analysis.queues.kernels.names[kernel];
        let kernel = Kernel { symbol: name.symbol.clone(), name: name.shown().into() };
        for (path, Share { dispatches, time_ns, .. }) in shares {
            flame.add_leaf(
                Leaf { process, path, kernel: None, dispatches, time_ns, basis },
                Some(&kernel),
            );
        }
    }
    for idle in analysis.stacks.idle.iter() {
        let (process, path, time_ns, basis) =
            (idle.process, idle.path, idle.ns, Some(Basis::Sampled));
        flame.add_leaf(Leaf { process, path, time_ns, basis, ..Leaf::default() }, None);
    }
    flame
}

fn process(row: &ProcessRow) -> Process {
    let program = row.command.as_deref().and_then(|it| it.split(' ').next()?.rsplit('/').next());
    let program = row.label.as_deref().or(program).unwrap_or("process");
    let rank = row.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    let name = format!("{program} ({rank}pid {})", row.pid);
    Process { name, pid: row.pid, rank: row.rank, host: row.host.clone() }
}

/// A row for each line, and one for all that has none. A figure that no stack is known for is
/// unknown in every line.
pub fn sites(analysis: &Analysis, flame: &Flame) -> Vec<SiteRow> {
    let Analysis { stacks, memory, .. } = analysis;
    let has_launches = flame.leaves().iter().any(|it| it.kernel.and(it.path).is_some());
    let new = |line: Option<u32>| {
        let frame: Option<&Frame> = line.map(|id| &flame.paths.frames()[id as usize]);
        let mut row = SiteRow::at(frame);
        row.launches = (has_launches || line.is_none()).then_some(0.0);
        row.idle_ns = stacks.samples_idle.then_some(0);
        row.syncs = stacks.has_calls.then_some(0);
        row.allocated_bytes = (stacks.has_calls && !memory.pools.is_empty()).then_some(0);
        row
    };
    let mut rows = BTreeMap::new();
    let mut add = |line, more: SiteRow| rows.entry(line).or_insert_with(|| new(line)).add(more);
    for leaf @ &Leaf { time_ns, basis, .. } in flame.leaves() {
        let more = match leaf.kernel {
            Some(_) => {
                let time_ns = basis.map(|_| time_ns.round() as u64);
                SiteRow { launches: Some(leaf.dispatches), time_ns, basis, ..SiteRow::default() }
            }
            None => SiteRow { idle_ns: Some(time_ns as u64), ..SiteRow::default() },
        };
        add(flame.paths.line(leaf.path), more);
    }
    for caller in stacks.callers.iter().filter(|it| it.syncs > 0) {
        add(caller.line, SiteRow { syncs: Some(caller.syncs), ..SiteRow::default() });
    }
    for (&path, &bytes) in &memory.allocated {
        let more = SiteRow { allocated_bytes: Some(bytes as u64), ..SiteRow::default() };
        add(flame.paths.line(Some(path)), more);
    }
    rows.into_values().collect()
}

/// A row for each leaf that has an operator. Kineto's fills are no more kernels than its copies are.
pub fn operators(flame: &Flame) -> Vec<OperatorRow> {
    let row = |leaf: &Leaf| {
        let kernel = leaf.kernel.filter(|&id| !flame.kernels()[id].name.starts_with("Memset ("));
        let operator = flame.paths.all()[kernel.and(leaf.path)? as usize].operator.as_deref()?;
        let (time_ns, basis) = (leaf.basis.map(|_| leaf.time_ns.round() as u64), leaf.basis);
        let launches = leaf.dispatches;
        Some(OperatorRow {
            operator: operator.into(),
            launches,
            time_ns,
            basis,
            time_percent: None,
        })
    };
    flame.leaves().iter().filter_map(row).collect()
}
