//! What ROCr's handles stand for. They point to private objects, so each guess at a layout must
//! prove itself.

use std::fs;

use hsatrace_trace::AgentType;
use tracer_common::aql::Stamps;

use super::{Memory, Target};
use crate::host::{self, clock::now_ns};

/// An agent's second word is this, XORed with that word's address.
const AGENT_CHECK: u64 = 0xF6BC_25EB_17E6_F917;
/// Those of ROCm 5.2, 6.3 and 7.0.
const LAYOUTS: [Layout; 3] =
    [Layout { handle: 2, node: 3 }, Layout { handle: 3, node: 4 }, Layout { handle: 2, node: 6 }];
const SIGNAL_CHECK: u64 = 0x71FC_CA6A_3D5D_5276;
const MAX_DESCRIPTORS: usize = 1 << 16;

/// Which words of an agent hold its own handle, and its node and type.
struct Layout {
    handle: usize,
    node: usize,
}

/// Whose memory something is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Host,
    /// With its `gpu_id`.
    Gpu(Option<u32>),
}

impl Place {
    pub fn gpu_id(self) -> Option<u32> {
        match self {
            Self::Host => None,
            Self::Gpu(gpu_id) => gpu_id,
        }
    }
}

/// A copy's signal, and a time after it was read.
#[derive(Clone, Copy, Debug)]
pub struct CopySignal {
    pub value: i64,
    /// The copy engine's.
    pub stamps: Stamps,
    pub time_ns: u64,
}

/// The place of an agent or a pool. A pool's owner is among its first words.
pub fn place(target: &Target, handle: u64) -> Option<Place> {
    let owners =
        || target.read::<[u64; 5]>(handle)?[2..].iter().find_map(|&word| agent(target, word));
    agent(target, handle).or_else(owners)
}

fn agent(target: &Target, handle: u64) -> Option<Place> {
    let words: [u64; 7] = target.read(handle)?;
    (words[1] == handle.wrapping_add(8) ^ AGENT_CHECK).then_some(())?;
    let nodes = nodes(target)?;
    LAYOUTS.iter().filter(|layout| words[layout.handle] == handle).find_map(|layout| {
        let place = *nodes.get(words[layout.node] as u32 as usize)?;
        (words[layout.node] >> 32 == u64::from(place == Place::Host)).then_some(place)
    })
}

pub fn copy_signal(memory: &impl Memory, handle: u64) -> Option<CopySignal> {
    let words = memory.read::<[u64; 13]>(handle).filter(|words| words[0] == 1)?;
    let stamps = (words[10] == SIGNAL_CHECK).then(|| Stamps { start: words[8], end: words[12] });
    Some(CopySignal {
        value: words[1] as i64,
        stamps: stamps.unwrap_or_default(),
        time_ns: now_ns(),
    })
}

/// ROCr numbers the CPUs, and those GPUs whose render nodes it could open.
pub fn nodes(target: &Target) -> Option<Vec<Place>> {
    let descriptors = fs::read_dir(target.path("fd")).ok()?.take(MAX_DESCRIPTORS).flatten();
    let minor = |entry: fs::DirEntry| {
        let path = fs::read_link(entry.path()).ok()?;
        path.file_name()?.to_str()?.strip_prefix("renderD")?.parse::<u32>().ok()
    };
    let minors: Vec<_> = descriptors.filter_map(minor).collect();
    let agents = host::agents(&target.path("root")).ok()?;
    let places = agents.iter().filter_map(|agent| match agent.agent_type {
        AgentType::Gpu => minors.contains(&agent.render_minor?).then_some(Place::Gpu(agent.gpu_id)),
        _ => Some(Place::Host),
    });
    Some(places.collect())
}
