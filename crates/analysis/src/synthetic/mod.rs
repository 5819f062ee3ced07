//! Traces of a made-up training job, as the collector would give them, for tests and benchmarks.

mod rank;

use std::iter;

use hsatrace_trace::{End, FORMAT_VERSION, Record, Session};

use self::rank::Rank;

const START_NS: u64 = 63_857_000_000_000;
const LAYERS: usize = 8;

/// The symbols of the job's kernels.
pub const KERNELS: [&str; 7] =
    ["embed", "gemm", "attn_fwd", "add_bias", "ncclDevKernel_Generic_1", "adam_step", "softmax"];
const EMBED: usize = 0;
const GEMM: usize = 1;
const ATTENTION: usize = 2;
const TINY: usize = 3;
const COLLECTIVE: usize = 4;
const OPTIMIZER: usize = 5;
const SOFTMAX: usize = 6;

/// What the collector could see.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum View {
    /// Calls, and every dispatch with the GPU's stamps.
    Measured,
    /// Calls, bounded dispatches and queue samples. Only collectives are measured.
    #[default]
    Probed,
    /// Bounded dispatches and queue samples, as under `--no-probes`.
    Polled,
}

/// Something wrong with the job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// `attn_fwd` takes half as long again.
    SlowKernel,
    /// The collective takes five times as long.
    SlowCollective,
    /// Each step waits 8 ms for its input, in the marker `load_batch`.
    HostStall,
    /// This rank's kernels take 30% longer.
    SlowGpu(u32),
    /// This rank's input is 5 ms late in each step.
    LateHost(u32),
    /// Each step allocates a buffer and frees it.
    Allocation,
    /// Each step allocates 2 MiB and keeps it.
    Leak,
    /// Each layer waits for the GPU, and then works on the host.
    Sync,
    /// Each step waits 3 ms for a copy to the GPU.
    Copy,
    /// Every kernel is shorter than its launch.
    TinyKernels,
    /// Each layer also runs `softmax`.
    NewKernel,
}

/// A data-parallel job. A healthy step takes about 14 ms, with 99 dispatches a rank.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// Decides the jitter.
    pub seed: u64,
    /// Each is a process with a GPU of its own.
    pub ranks: u32,
    /// What its records show.
    pub view: View,
    /// What is wrong with it.
    pub fault: Option<Fault>,
}

impl Default for Job {
    fn default() -> Self {
        Self { seed: 0, ranks: 1, view: View::default(), fault: None }
    }
}

impl Job {
    /// A whole trace of this many steps.
    pub fn steps(self, steps: u64) -> impl Iterator<Item = Record> {
        self.until(move |step, _| step >= steps)
    }

    /// A whole trace of this many records, and the rest of the last step.
    pub fn records(self, records: u64) -> impl Iterator<Item = Record> {
        self.until(move |_, so_far| so_far >= records)
    }

    fn until(self, is_done: impl Fn(u64, u64) -> bool) -> impl Iterator<Item = Record> {
        let session = Session {
            format_version: FORMAT_VERSION,
            tool_version: "synthetic".into(),
            id: format!("00000000-0000-4000-8000-{:012x}", self.seed as u32),
            host: Some("node1".into()),
            start_ns: START_NS,
            start_time: Some("2026-01-01T00:00:00Z".into()),
            ..Session::default()
        };
        let mut ranks: Vec<_> = (0..self.ranks).map(|rank| Rank::new(self, rank)).collect();
        let (mut step, mut records, mut ended) = (0, 0, false);
        let steps = iter::from_fn(move || {
            if is_done(step, records) {
                let time_ns = ranks.iter().map(|rank| rank.host_ns).max().unwrap_or(START_NS);
                let end = Record::End(End { time_ns, reason: "duration".into() });
                return (!std::mem::replace(&mut ended, true)).then(|| vec![end]);
            }
            let all_ready = ranks.iter_mut().map(|rank| self.compute(rank)).max()?;
            let mut batch = Vec::new();
            for rank in &mut ranks {
                self.update(rank, all_ready);
                rank.end_step(step, &mut batch);
            }
            (step, records) = (step + 1, records + batch.len() as u64);
            Some(batch)
        });
        iter::once(Record::Session(session.into())).chain(steps.flatten())
    }

    fn has(self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn microseconds(self, kernel: usize, rank: &Rank) -> f64 {
        let usual = [100.0, 900.0, 600.0, 5.0, 1000.0, 400.0, 300.0][kernel];
        match (self.fault, kernel) {
            (Some(Fault::TinyKernels), _) => 1.5,
            (Some(Fault::SlowKernel), ATTENTION) => usual * 1.5,
            (Some(Fault::SlowCollective), COLLECTIVE) => usual * 5.0,
            (Some(Fault::SlowGpu(slow)), _) if slow == rank.rank && kernel != COLLECTIVE => {
                usual * 1.3
            }
            _ => usual,
        }
    }

    /// The step up to its collective. Gives the time when the GPU is ready for that.
    fn compute(self, rank: &mut Rank) -> u64 {
        let late = if self.has(Fault::LateHost(rank.rank)) { 5000.0 } else { 0.0 };
        rank.load(if self.has(Fault::HostStall) { 8000.0 } else { 100.0 + late });
        if self.has(Fault::Copy) {
            rank.copy(64 << 20, 3000.0);
        }
        if self.has(Fault::Allocation) || self.has(Fault::Leak) {
            rank.allocate(2 << 20, self.has(Fault::Allocation));
        }
        let launch = |rank: &mut Rank, kernel| rank.launch(kernel, self.microseconds(kernel, rank));
        launch(rank, EMBED);
        for _ in 0..LAYERS {
            let softmax = self.has(Fault::NewKernel).then_some(SOFTMAX);
            for kernel in [GEMM, ATTENTION].into_iter().chain(softmax).chain([TINY; 10]) {
                launch(rank, kernel);
            }
            if self.has(Fault::Sync) {
                rank.synchronize();
                rank.think(500.0);
            }
        }
        rank.gpu_ns.max(rank.host_ns)
    }

    fn update(self, rank: &mut Rank, all_ready: u64) {
        rank.all_reduce(100_000_000, all_ready, self.microseconds(COLLECTIVE, rank));
        rank.launch(OPTIMIZER, self.microseconds(OPTIMIZER, rank));
        rank.synchronize();
    }
}
