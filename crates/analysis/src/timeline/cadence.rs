//! Finds what marks a step: a kernel that runs once in each, or a marker range.

use crate::collect::{
    cadence::MIN_STEPS,
    markers::{Family, STEP_WORDS},
    queues::Site,
};

/// A range that calls itself a step is believed sooner.
const MIN_NAMED_STEPS: u64 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Anchor {
    Site(usize),
    Marker(usize),
}

/// The anchor of a process's steps, and how often it came. `sites` are those of its busiest queue.
pub fn choose(
    sites: &[(usize, &Site)],
    markers: &[(usize, &Family)],
    duration_ns: u64,
) -> Option<(Anchor, u64)> {
    let longest = |wanted: &dyn Fn(&Family) -> bool| {
        let fit = markers.iter().filter(|(_, family)| wanted(family) && !overlaps_itself(family));
        let (id, family) = fit.max_by_key(|(_, family)| family.row.time_ns)?;
        Some((Anchor::Marker(*id), family.ranges))
    };
    let named = longest(&|family| {
        let text = family.row.text.to_lowercase();
        // One or two that fill the trace show that whatever repeats in them is a layer.
        let fills = family.row.time_ns.is_some_and(|ns| ns >= duration_ns / 10 * 9);
        (family.ranges >= MIN_NAMED_STEPS || fills)
            && text
                .split(|c: char| !c.is_alphabetic())
                .any(|word| STEP_WORDS.contains(&word) || word.ends_with("step"))
    });
    match (by_kernel(sites), named) {
        // Where both agree, the kernel is on the GPU's time, which the host may run ahead of.
        (Some(kernel), Some(marker)) if kernel.1.abs_diff(marker.1) > 2 + marker.1 / 10 => named,
        (kernel, _) => kernel.or(named).or_else(|| longest(&|family| family.ranges >= MIN_STEPS)),
    }
}

fn overlaps_itself(family: &Family) -> bool {
    family.row.time_ns.is_some_and(|time| time > family.extent.1 - family.extent.0)
}

/// A model's layers repeat too, and so does the logging of every tenth step. The step is the
/// slowest rhythm that a fair number of kernels keep.
fn by_kernel(sites: &[(usize, &Site)]) -> Option<(Anchor, u64)> {
    let dispatches = sites.iter().map(|(_, site)| site.cadence.count).sum();
    let cadences = sites.iter().map(|(id, site)| (*id, &site.cadence));
    let mut periodic: Vec<_> = cadences.filter(|(_, c)| c.is_periodic(dispatches)).collect();
    periodic.sort_by_key(|(_, cadence)| cadence.count);
    // A trace that starts or ends inside a step has some kernels once more than others.
    let rhythms: Vec<_> = periodic.chunk_by(|a, b| b.1.count - a.1.count <= 1).collect();
    let most = rhythms.iter().map(|kernels| kernels.len()).max()?;
    let rhythm = rhythms.iter().find(|kernels| kernels.len() * 5 >= most)?;
    let (id, first) = rhythm.iter().min_by_key(|(_, cadence)| cadence.first)?;
    Some((Anchor::Site(*id), first.count))
}
