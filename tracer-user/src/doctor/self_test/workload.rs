//! The process that the self-test traces. It says what it did, and what the runtime told it.
//!
//! It sets up, prints a line, and waits for one. Then it works, prints another, and waits for the
//! end of its input.

use std::{collections::BTreeMap, io, process};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tracer_common::aql::{Packet, PacketKind};

use super::{
    code_object::{self, Isa, LONG},
    passing::{Passing, Passings, Times},
    queue::{Queue, Sent, WORKGROUP},
    runtime::Runtime,
};
use crate::process::{Memory, Target, c_text, maps, queues};

/// Starts each of its lines, since the runtime may print too.
pub const PREFIX: &str = "self-test: ";
/// A short and a long kernel that are loaded before the attach, and two more after it.
const EARLY: [&str; 2] = ["hsatrace_early_short", "hsatrace_early_long"];
const LATE: [&str; 2] = ["_ZN8hsatrace4lateILi1EEEvv", "_ZN8hsatrace4lateILi2EEEvv"];
const BURST: u32 = 32;
/// How many long kernels are to be caught running on each queue, and in how many tries.
const WATCHED: usize = 6;
const MAX_TRIES: u32 = 100;
pub const LONG_BURST: usize = 12;
/// Bursts are sent until `WATCHED` of them have been caught ending, which a busy machine may miss.
const MAX_BURSTS: usize = 20;

pub fn is_most_of_burst(heads: usize) -> bool {
    heads * 2 > LONG_BURST
}

#[derive(Serialize, Deserialize)]
pub enum Line {
    Ready { has_ring_in_vram: bool },
    Done(Account),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Account {
    pub gpus: Vec<Gpu>,
    /// How often each function was called after `Ready`.
    pub calls: BTreeMap<String, u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Gpu {
    pub isa: String,
    /// The PCI domain and KFD's `location_id`.
    pub location: [u64; 2],
    /// None if we have no code for its instruction set.
    pub launches: Vec<Launch>,
    /// Long kernels that were sent singly.
    pub singles: Passings,
    /// How many of those had ended, and were not passed by the read index until another came.
    pub index_stalled: usize,
    /// How many kernels of a burst without signals were seen to head the queue, and how far the read
    /// index was behind them at most.
    pub burst_heads: usize,
    pub burst_lag: u64,
    /// The last kernels of the bursts.
    pub burst_ends: Passings,
    /// Slots that the read index has passed, and how many of them are as hsatrace expects.
    pub retired: usize,
    pub headers_reset: usize,
    pub bodies_kept: usize,
    /// The PM4 packets that could be seen from outside after one load.
    pub load_packets: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub queue: u64,
    pub index: u64,
    pub symbol: String,
    pub grid: u32,
    /// From `hsa_amd_profiling_get_dispatch_time`, if it had a signal.
    pub times: Option<Times>,
}

pub fn run() -> Result<()> {
    let say = |line: &Line| serde_json::to_string(line).map(|json| println!("{PREFIX}{json}"));
    let listen = || io::stdin().read_line(&mut String::new());
    let work = || {
        let runtime = Runtime::load()?;
        // SAFETY: it takes no arguments.
        unsafe { runtime.call("hsa_init", &[]) }?;
        let rigs = runtime.agents()?.into_iter().map(|agent| Rig::new(&runtime, agent));
        let rigs: Vec<_> = rigs.filter_map(Result::transpose).collect::<Result<_>>()?;
        let queues = rigs.iter().flat_map(|rig| &rig.early).map(|(_, queue, _)| queue.is_in_vram());
        let has_ring_in_vram = queues.collect::<Result<Vec<_>>>()?.contains(&true);
        say(&Line::Ready { has_ring_in_vram })?;
        ensure!(listen()? > 0, "the self-test has gone");
        runtime.calls.take();
        let gpus = rigs.into_iter().map(Rig::work).collect::<Result<_>>()?;
        Ok(Account { gpus, calls: runtime.calls.take() })
    };
    say(&work().map_or_else(|error| Line::Failed(format!("{error:#}")), Line::Done))?;
    listen()?;
    Ok(())
}

struct Rig<'a> {
    runtime: &'a Runtime,
    agent: u64,
    early: Option<(Isa, Queue<'a>, Vec<u64>)>,
    gpu: Gpu,
}

impl<'a> Rig<'a> {
    /// `None` if the agent is no GPU.
    fn new(runtime: &'a Runtime, agent: u64) -> Result<Option<Self>> {
        const NAME: u64 = 0;
        const DEVICE: u64 = 17;
        const LOCATION: u64 = 0xa006;
        const DOMAIN: u64 = 0xa00f;
        let number = |attribute| anyhow::Ok(u64::from(runtime.attribute(agent, attribute)?[0]));
        if number(DEVICE)? != 1 {
            return Ok(None);
        }
        let isa = c_text(bytemuck::bytes_of(&runtime.attribute(agent, NAME)?));
        let gpu = Gpu { isa, location: [number(DOMAIN)?, number(LOCATION)?], ..Gpu::default() };
        let mut rig = Self { runtime, agent, early: None, gpu };
        if let Some(isa) = Isa::named(&rig.gpu.isa) {
            rig.early = Some((isa, Queue::new(runtime, agent)?, rig.load(isa, EARLY)?));
        }
        Ok(Some(rig))
    }

    fn load(&self, isa: Isa, names: [&str; 2]) -> Result<Vec<u64>> {
        let image = code_object::build(isa, &[(names[0], 1), (names[1], LONG)]);
        self.runtime.load_kernels(self.agent, image.leak(), &names)
    }

    fn work(mut self) -> Result<Gpu> {
        let Some((isa, queue, kernels)) = self.early.take() else { return Ok(self.gpu) };
        self.exercise(&queue, &kernels, EARLY)?;
        self.watch_bursts(&queue, &kernels, EARLY)?;
        let (before, kernels) = (pm4_packets()?, self.load(isa, LATE)?);
        self.gpu.load_packets = pm4_packets()?.saturating_sub(before);
        self.exercise(&Queue::new(self.runtime, self.agent)?, &kernels, LATE)?;
        Ok(self.gpu)
    }

    /// A burst of short kernels with no signals, as HIP sends them, and then long ones singly.
    fn exercise(&mut self, queue: &Queue, kernels: &[u64], names: [&str; 2]) -> Result<()> {
        let mut all = Vec::new();
        let enough = self.gpu.singles.total() + WATCHED;
        for number in 0..BURST + MAX_TRIES {
            let is_long = number >= BURST;
            let (which, grid) =
                (usize::from(is_long), if is_long { 1 } else { number + 1 } * WORKGROUP);
            let sent = queue.send(kernels[which], grid, is_long)?;
            let times = sent.signal.map(|signal| self.watch(queue, &sent, signal)).transpose()?;
            let (index, symbol) = (sent.index, names[which].to_owned());
            self.gpu.launches.push(Launch { queue: queue.id(), index, symbol, grid, times });
            all.push(sent);
            if self.gpu.singles.total() >= enough {
                break;
            }
        }
        let read_index = queue.read_index()?;
        for sent in all.iter().filter(|sent| sent.index < read_index) {
            self.gpu.retired += 1;
            self.gpu.headers_reset += usize::from(queue.is_header_reset(sent));
            self.gpu.bodies_kept += usize::from(queue.is_body_kept(sent));
        }
        Ok(())
    }

    /// Long kernels with no signals, each of which must head the queue while it runs.
    fn watch_bursts(&mut self, queue: &Queue, kernels: &[u64], names: [&str; 2]) -> Result<()> {
        let times = self.gpu.launches.iter().flat_map(|it| it.times);
        let long_ns = times.map(|it| it.end_ns.saturating_sub(it.start_ns)).min().unwrap_or(0);
        for _ in 0..MAX_BURSTS {
            let burst = (0..LONG_BURST).map(|_| queue.send(kernels[1], WORKGROUP, false));
            let burst = burst.collect::<Result<Vec<_>>>()?;
            let launch = |&Sent { index, .. }: &Sent, name: &str| Launch {
                queue: queue.id(),
                index,
                symbol: name.into(),
                grid: WORKGROUP,
                times: None,
            };
            self.gpu.launches.extend(burst.iter().map(|sent| launch(sent, names[1])));
            // One more kernel has a signal, and its start is when the burst ended.
            let next = queue.send(kernels[0], WORKGROUP, true)?;
            self.gpu.launches.push(launch(&next, names[0]));
            let seen = queue.watch_burst(&burst)?;
            let end_ns = queue.wait(next.signal.unwrap_or(0), || Ok(()))?.start_ns;
            self.gpu.burst_heads = self.gpu.burst_heads.max(seen.heads);
            self.gpu.burst_lag = self.gpu.burst_lag.max(seen.lag);
            // Otherwise `next` may have been sent after the end.
            if is_most_of_burst(seen.heads) {
                let times = Times { start_ns: end_ns.saturating_sub(long_ns), end_ns };
                self.gpu.burst_ends.add(seen.last, times);
            }
            if self.gpu.burst_ends.total() >= WATCHED {
                break;
            }
        }
        Ok(())
    }

    /// Compares the moves of the read index with the GPU's own stamps, and returns those.
    fn watch(&mut self, queue: &Queue, sent: &Sent, signal: u64) -> Result<Times> {
        let mut passing = Passing::default();
        let times = queue.wait(signal, || queue.has_passed(sent, &mut passing).map(drop))?;
        self.gpu.singles.add(passing, times);
        self.gpu.index_stalled += usize::from(!queue.passes(sent)?);
        Ok(times)
    }
}

/// How many are in this process's rings, ROCr's own among them, read as the poller reads them.
fn pm4_packets() -> Result<usize> {
    let target = Target::open(process::id())?;
    let heads = queues::all(&target, &maps::read(&target)?).into_iter().map(|queue| queue.head);
    let slots = heads
        .flat_map(|head| (head.first_intact()..head.end_of_slots()).map(move |at| head.slot(at)));
    let packets = slots.filter_map(|slot| target.read::<Packet>(slot));
    Ok(packets.filter(|packet| packet.kind() == PacketKind::Pm4).count())
}
