//! Who has lately held each GPU's memory.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::Arc,
};

use hsatrace_trace::{
    Agent, Exit, Holder, VramSample,
    text::{bytes, cut, duration},
};

const MAX_GPUS: usize = 256;
const MAX_SAMPLES: usize = 64;
const MAX_HOLDERS: usize = 16;
/// A process frees its memory as it cleans up, so it is judged by the fullest of this last time.
const ENDING_NS: u64 = 2_000_000_000;
/// vLLM takes 90% on purpose.
const NEARLY_FULL: f64 = 0.95;

/// The last few samples of each GPU.
#[derive(Default)]
pub struct Vram(BTreeMap<u32, Gpu>);

#[derive(Default)]
struct Gpu {
    bytes: Option<u64>,
    first: Option<Arc<VramSample>>,
    latest: VecDeque<Arc<VramSample>>,
}

/// A GPU that was nearly full as one of its processes ended.
#[derive(Clone, Debug)]
pub struct Fullness {
    /// The GPU.
    pub gpu_id: u32,
    pid: u32,
    age_ns: u64,
    pub(crate) gpu_bytes: u64,
    used_bytes: u64,
    pub(crate) holders: Vec<Holder>,
}

impl Vram {
    fn gpu(&mut self, gpu_id: u32) -> Option<&mut Gpu> {
        (self.0.len() < MAX_GPUS || self.0.contains_key(&gpu_id))
            .then(|| self.0.entry(gpu_id).or_default())
    }

    /// Takes a GPU's size.
    pub fn agent(&mut self, agent: &Agent) {
        agent
            .gpu_id
            .and_then(|id| self.gpu(id))
            .into_iter()
            .for_each(|it| it.bytes = agent.vram_bytes);
    }

    /// Gives it back as it is kept, unless there is no room.
    pub fn add(&mut self, sample: &VramSample) -> Option<Arc<VramSample>> {
        let kept = |it: &Holder| Holder { name: it.name.as_ref().map(|name| cut(name, 16)), ..*it };
        let holders = sample.holders.iter().take(MAX_HOLDERS).map(kept).collect();
        let (gpu, sample) = (self.gpu(sample.gpu_id)?, Arc::new(VramSample { holders, ..*sample }));
        gpu.first.get_or_insert_with(|| sample.clone());
        gpu.latest.truncate(MAX_SAMPLES - 1);
        gpu.latest.push_front(sample.clone());
        Some(sample)
    }

    pub(crate) fn size(&self, gpu_id: u32) -> Option<u64> {
        self.0.get(&gpu_id)?.bytes
    }

    pub(crate) fn firsts(&self) -> impl Iterator<Item = &VramSample> {
        self.0.values().filter_map(|gpu| gpu.first.as_deref())
    }

    pub(crate) fn latest(&self) -> impl Iterator<Item = &Arc<VramSample>> {
        self.0.values().flat_map(|gpu| &gpu.latest)
    }

    /// The fullest of a process's GPUs as it ended, if it failed and that was nearly full.
    pub fn nearly_full(&self, exit: &Exit) -> Option<Fullness> {
        let (pid, end_ns) = super::is_failure(exit).then_some((exit.owner.pid, exit.time_ns))?;
        let of_gpu = |gpu: &Gpu| {
            // A sample holds until the next.
            let is_recent = |it: &&Arc<VramSample>| it.time_ns.saturating_add(ENDING_NS) > end_ns;
            let recent =
                gpu.latest.iter().take(gpu.latest.iter().take_while(is_recent).count() + 1);
            let own = recent.filter(|it| it.holders.iter().any(|holder| holder.pid == pid));
            let sample = own.min_by_key(|it| std::cmp::Reverse(it.bytes))?;
            Some(Fullness {
                gpu_id: sample.gpu_id,
                pid,
                age_ns: end_ns.saturating_sub(sample.time_ns),
                gpu_bytes: gpu.bytes.filter(|&bytes| bytes > 0)?,
                used_bytes: sample.bytes,
                holders: sample.holders.clone(),
            })
        };
        let fullest =
            self.0.values().filter_map(of_gpu).max_by(|a, b| a.share().total_cmp(&b.share()));
        fullest.filter(|it| it.share() >= NEARLY_FULL)
    }
}

impl Fullness {
    fn share(&self) -> f64 {
        self.used_bytes as f64 / self.gpu_bytes as f64
    }
}

/// Such as `pid 7 (python3) 12.0 GiB`, for the largest few.
pub(crate) fn listed<'a>(holders: impl Iterator<Item = &'a Holder>) -> String {
    let holder = |it: &Holder| {
        let name = it.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        format!("pid {}{name} {}", it.pid, bytes(it.bytes))
    };
    crate::words::some_of(holders.map(holder), 4, ", ")
}

/// A sentence without its full stop.
impl fmt::Display for Fullness {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (percent, size) = ((100.0 * self.share()).floor(), bytes(self.gpu_bytes));
        let when = match self.age_ns {
            0 => "as it ended".into(),
            ns => format!("{} before its end", duration(ns)),
        };
        let own = self.holders.iter().find(|it| it.pid == self.pid).map_or(0, |it| it.bytes);
        write!(
            f,
            "GPU {} was {percent}% full {when}, and it held {} of the {size}",
            self.gpu_id,
            bytes(own)
        )?;
        match &*listed(self.holders.iter().filter(|it| it.pid != self.pid)) {
            "" => Ok(()),
            others => write!(f, ", beside {others}"),
        }
    }
}
