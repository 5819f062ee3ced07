//! What the driver and the limits say of a process.

use std::collections::{BTreeMap, BTreeSet};

use hsatrace_trace::{
    Library,
    text::{bytes, count, duration},
};
use serde::{Deserialize, Serialize};

use super::{Observation, State, words::who};
use crate::host::{descriptors, usage};

/// A process that fails to open a few at once stops just short of its limit.
const SPARE_DESCRIPTORS: u64 = 4;
/// ROCr keeps less than this in GTT by choice.
const MUCH_GTT_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    /// The length of the evictions of its queues that ended during the watch.
    pub evicted_ns: Option<u64>,
    pub vram_bytes: Option<u64>,
    pub gtt_bytes: Option<u64>,
    /// What it asked for in VRAM, and the driver has moved out.
    pub evicted_bytes: Option<u64>,
    pub descriptors: Option<u64>,
    pub descriptor_limit: Option<u64>,
}

impl Resources {
    /// `evicted_ms` is what the driver said as the watch began.
    pub fn read(pid: u32, evicted_ms: Option<u64>) -> Self {
        let descriptors::Totals { open, limit, gpu_memory } = descriptors::totals(pid);
        let evicted =
            usage::evicted_ms(pid).zip(evicted_ms).map(|(now, then)| now.saturating_sub(then));
        Self {
            evicted_ns: evicted.map(|ms| ms.saturating_mul(1_000_000)),
            vram_bytes: gpu_memory.map(|memory| memory.vram),
            gtt_bytes: gpu_memory.map(|memory| memory.gtt),
            evicted_bytes: gpu_memory.map(|memory| memory.evicted),
            descriptors: open,
            descriptor_limit: limit,
        }
    }

    /// What is amiss, by kind.
    fn troubles(&self) -> [Option<String>; 3] {
        let evicted = self
            .evicted_ns
            .filter(|&ns| ns > 0)
            .map(|ns| format!("the driver had its queues off the GPU for {}", duration(ns)));
        let moved = self.evicted_bytes.filter(|&moved| moved > 0);
        let moved = moved.map(|moved| format!("the driver has moved {} out of VRAM", bytes(moved)));
        let both = self.gtt_bytes.zip(self.vram_bytes);
        let in_gtt =
            both.filter(|&(gtt, vram)| gtt > vram.max(MUCH_GTT_BYTES)).map(|(gtt, vram)| {
                format!(
                    "it has {} in the host's memory (GTT), and {} in VRAM",
                    bytes(gtt),
                    bytes(vram)
                )
            });
        let both = self.descriptors.zip(self.descriptor_limit);
        let full = both.filter(|it| it.0.saturating_add(SPARE_DESCRIPTORS) >= it.1).map(
            |(open, limit)| {
                format!(
                    "it has {} descriptors open, of {} (`ulimit -n`)",
                    count(open),
                    count(limit)
                )
            },
        );
        [evicted, moved.or(in_gtt), full]
    }
}

/// A sentence for each fact that bears on the hang of this job.
pub fn remarks(job: &[&Observation]) -> Vec<String> {
    let mut involved = job.to_vec();
    involved.retain(|seen| seen.suspect || matches!(seen.state, State::Waiting | State::Unknown));
    involved.sort_by_key(|seen| !seen.suspect);
    let of_kind = |kind: usize| {
        let trouble = |seen: &Observation| seen.resources.troubles()[kind].take();
        let having =
            Vec::from_iter(involved.iter().copied().filter(|seen| trouble(seen).is_some()));
        let (first, others) = having.split_first()?;
        let others =
            (!others.is_empty()).then(|| format!(" (also {})", who(others.iter().copied())));
        Some(format!("Of {}{}: {}.", who([*first]), others.unwrap_or_default(), trouble(first)?))
    };
    (0..3).filter_map(of_kind).chain(unlike_libraries(job)).collect()
}

fn unlike_libraries(job: &[&Observation]) -> Vec<String> {
    let mut by_name = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for &seen in job {
        let mut own = BTreeMap::<_, Vec<_>>::new();
        for library in &seen.process.libraries {
            let name = library.path.rsplit('/').next().and_then(|name| name.split(".so").next());
            own.entry(name.unwrap_or_default()).or_default().push(library);
        }
        for (name, copies) in own {
            // One build can be installed under several versions' names.
            let builds = BTreeSet::from_iter(
                copies.iter().map(|it| it.build_id.as_ref().or(it.version.as_ref())),
            );
            by_name.entry(name).or_default().entry(builds).or_default().push((seen, copies[0]));
        }
    }
    let has = |group: &[(&Observation, &Library)]| {
        let Library { version, build_id, .. } = group[0].1;
        let build =
            version.iter().cloned().chain(build_id.iter().map(|id| format!("build {id:.12}")));
        format!("{} ({})", who(group.iter().map(|it| it.0)), Vec::from_iter(build).join(", "))
    };
    let describe = |(name, builds): (&str, BTreeMap<_, Vec<_>>)| {
        let mut groups = Vec::from_iter(builds.into_values());
        groups.sort_by_key(Vec::len);
        let [fewest, .., most] = &groups[..] else { return None };
        Some(format!("The {name} of {} differs from that of {}.", has(fewest), has(most)))
    };
    by_name.into_iter().filter_map(describe).collect()
}
