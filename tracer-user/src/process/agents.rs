//! What ROCr's handles stand for. They point to private objects, so each guess at a layout must
//! prove itself.

use std::{fs, sync::Arc};

use hsatrace_trace::AgentType;
use rustc_hash::FxHashMap;

use super::{Memory, Target};
use crate::{
    correlate::{CopySignal, Handles, Place},
    host::{
        self,
        clock::now_ns,
        timeout::{Source, read_with_timeout},
    },
};

/// An agent's second word is this, XORed with that word's address.
const AGENT_CHECK: u64 = 0xF6BC_25EB_17E6_F917;
/// Which words hold an agent's own handle, and its node and type, in ROCm 5.2, 6.3 and 7.0.
const LAYOUTS: [[usize; 2]; 3] = [[2, 3], [3, 4], [2, 6]];
const SIGNAL_CHECK: u64 = 0x71FC_CA6A_3D5D_5276;
const MAX_KNOWN: usize = 1024;
const MAX_DESCRIPTORS: usize = 1 << 16;

pub struct Runtime {
    target: Arc<Target>,
    /// By ROCr's node id.
    nodes: Option<Vec<Place>>,
    /// What handles stood for, which serves once the runtime or the process has gone.
    known: FxHashMap<u64, Place>,
}

impl Runtime {
    pub fn new(target: Arc<Target>) -> Self {
        Self { target, nodes: None, known: FxHashMap::default() }
    }

    fn read_agent(&mut self, handle: u64) -> Option<Place> {
        let words: [u64; 7] = self.target.read(handle)?;
        (words[1] == handle.wrapping_add(8) ^ AGENT_CHECK).then_some(())?;
        if self.nodes.is_none() {
            self.nodes = nodes(&self.target);
        }
        LAYOUTS.iter().filter(|[own, _]| words[*own] == handle).find_map(|&[_, node]| {
            let place = *self.nodes.as_ref()?.get(words[node] as u32 as usize)?;
            (words[node] >> 32 == u64::from(place == Place::Host)).then_some(place)
        })
    }

    fn remember(&mut self, handle: u64, place: Option<Place>) -> Option<Place> {
        if let Some(place) = place.filter(|_| self.known.len() < MAX_KNOWN) {
            self.known.insert(handle, place);
        }
        place.or_else(|| self.known.get(&handle).copied())
    }
}

impl Handles for Runtime {
    fn agent(&mut self, handle: u64) -> Option<Place> {
        let place = self.read_agent(handle);
        self.remember(handle, place)
    }

    /// A pool's owner is among its first words.
    fn pool(&mut self, handle: u64) -> Option<Place> {
        let words = self.target.read::<[u64; 5]>(handle);
        let place =
            words.and_then(|words| words[2..].iter().find_map(|&word| self.read_agent(word)));
        self.remember(handle, place)
    }

    fn signal(&mut self, handle: u64) -> Option<CopySignal> {
        let words = self.target.read::<[u64; 13]>(handle).filter(|words| words[0] == 1)?;
        let stamps = if words[10] == SIGNAL_CHECK { [words[8], words[12]] } else { [0; 2] };
        Some(CopySignal { value: words[1] as i64, stamps, time_ns: now_ns() })
    }
}

/// ROCr numbers the CPUs, and those GPUs whose render nodes it could open.
fn nodes(target: &Target) -> Option<Vec<Place>> {
    let descriptors = fs::read_dir(target.path("fd")).ok()?.take(MAX_DESCRIPTORS).flatten();
    let minor = |entry: fs::DirEntry| {
        let path = fs::read_link(entry.path()).ok()?;
        path.file_name()?.to_str()?.strip_prefix("renderD")?.parse::<u32>().ok()
    };
    let minors: Vec<_> = descriptors.filter_map(minor).collect();
    let root = target.path("root");
    let agents =
        read_with_timeout(Source::Process(target.pid), move || host::agents(&root)).ok()?.ok()?;
    let places = agents.iter().filter_map(|agent| match agent.agent_type {
        AgentType::Gpu => minors.contains(&agent.render_minor?).then_some(Place::Gpu(agent.gpu_id)),
        _ => Some(Place::Host),
    });
    Some(places.collect())
}
