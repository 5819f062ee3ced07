//! How each process that failed did so: its end, its fault and its failed allocations.

use std::{collections::BTreeMap, sync::Arc};

use hsatrace_trace::{
    Call, Death, Exit, ExitReason, Frame, GpuFault, Incident, LastLook, VramSample, text::cut,
};

use super::{context::kept, memory::Origin};
use crate::failure::{self, Fullness, Vram};

/// Those of an incident's own processes are kept beyond this.
const MAX_DEATHS: usize = 64;
const MAX_INCIDENTS: usize = 256;
const MAX_SHORTAGES: usize = 256;
const MAX_FRAMES: usize = 1024;
const MAX_QUEUES: usize = 256;
const MAX_NAME_CHARS: usize = 8192;

#[derive(Default)]
pub struct Fates {
    /// By process.
    pub all: BTreeMap<usize, Fate>,
    pub shortages: BTreeMap<usize, Shortage>,
    pub vram: Vram,
    /// The first is the one that the file is named for.
    pub incidents: Vec<Incident>,
    deaths: usize,
    /// The process, thread and GPU of the driver's last refusal. That comes before the call around it.
    refused: Option<(usize, u32, u32)>,
}

#[derive(Default)]
pub struct Fate {
    pub exit: Option<Exit>,
    pub death: Option<Box<Death>>,
    pub fullness: Option<Fullness>,
    /// Its first fault: as the runtime was told of it, and the GPU and time of the driver's event.
    pub fault: Option<GpuFault>,
    pub fault_event: Option<(u32, u64)>,
}

/// A process's last failed allocation.
pub struct Shortage {
    pub count: u64,
    pub time_ns: u64,
    pub bytes: Option<u64>,
    pub origin: Origin,
    pub gpu_id: Option<u32>,
    /// By GPU: the sample that is nearest in time.
    pub samples: BTreeMap<u32, Arc<VramSample>>,
}

impl Fate {
    /// The GPU of its fault, and a time by which that had happened.
    pub fn faulted(&self) -> Option<(Option<u32>, u64)> {
        let event = self.fault_event.map(|(gpu_id, time_ns)| (Some(gpu_id), time_ns));
        let told = event.into_iter().chain(self.fault.map(|it| (it.gpu_id, it.time_ns)));
        told.reduce(|a, b| (a.0.or(b.0), a.1.min(b.1)))
    }

    /// When a signal killed it, and which.
    pub fn killed(&self) -> Option<(u64, Option<i32>)> {
        let exit = self.exit.as_ref().filter(|it| it.reason == ExitReason::Signal);
        let death = self.death.as_ref().map(|it| (it.time_ns, Some(it.signal)));
        death.or(exit.map(|it| (it.time_ns, it.signal)))
    }
}

impl Shortage {
    fn consider(&mut self, sample: &Arc<VramSample>) {
        let best = self.samples.entry(sample.gpu_id).or_insert_with(|| sample.clone());
        if sample.time_ns.abs_diff(self.time_ns) < best.time_ns.abs_diff(self.time_ns) {
            *best = sample.clone();
        }
    }
}

impl Fates {
    pub fn of(&mut self, process: usize) -> &mut Fate {
        self.all.entry(process).or_default()
    }

    pub fn exit(&mut self, process: usize, exit: &Exit) {
        let fullness = self.vram.nearly_full(exit);
        let fate = self.of(process);
        (fate.exit, fate.fullness) = (Some(exit.clone()), fate.fullness.take().or(fullness));
    }

    pub fn death(&mut self, process: usize, death: &Death) -> Option<()> {
        let is_incident = self.incidents.iter().any(|it| it.owner == Some(death.owner));
        (self.deaths < MAX_DEATHS || is_incident).then(|| self.deaths += 1)?;
        let frame = |it: &Frame| {
            let [function, file] = [&it.function, &it.file].map(|text| text.as_deref().map(kept));
            Frame { function, file, ..*it }
        };
        let [frames, main_frames] = [&death.frames, &death.main_frames]
            .map(|it| it.iter().take(MAX_FRAMES).map(frame).collect());
        let look = |it: &LastLook| {
            let [symbol, kernel] = [&it.symbol, &it.kernel]
                .map(|name| name.as_ref().map(|name| cut(name, MAX_NAME_CHARS)));
            LastLook { symbol, kernel, ..*it }
        };
        let queues = death.queues.iter().take(MAX_QUEUES).map(look).collect();
        let fullness = self.vram.nearly_full(&failure::exit_of(death));
        let fate = self.of(process);
        fate.death = Some(Box::new(Death { frames, main_frames, queues, ..*death }));
        fate.fullness = fullness;
        Some(())
    }

    pub fn incident(&mut self, incident: &Incident) -> Option<()> {
        let long = |text: &String| cut(text, MAX_NAME_CHARS);
        let [time, cause] = [&incident.time, &incident.cause].map(|it| kept(it));
        let [user, kernel, line] =
            [&incident.user, &incident.kernel, &incident.line].map(|it| it.as_ref().map(long));
        let incident =
            Incident { time, cause, user, kernel, line, text: long(&incident.text), ..*incident };
        (self.incidents.len() < MAX_INCIDENTS).then(|| self.incidents.push(incident))
    }

    pub fn sample(&mut self, sample: &VramSample) -> Option<()> {
        let sample = self.vram.add(sample)?;
        self.shortages.values_mut().for_each(|shortage| shortage.consider(&sample));
        Some(())
    }

    /// Takes a call whose result is not 0.
    #[cold]
    pub fn failed(&mut self, process: usize, call: &Call, origin: Origin) -> Option<()> {
        if failure::is_refused_by_driver(call) {
            self.refused = call.unsigned_arg("gpu_id").map(|id| (process, call.tid, id as u32));
        }
        if !failure::is_out_of_memory(call) {
            return Some(());
        }
        let refused = self.refused.take_if(|it| (it.0, it.1) == (process, call.tid));
        let (time_ns, old) =
            (call.end_ns.unwrap_or(call.start_ns), self.shortages.remove(&process));
        (self.shortages.len() < MAX_SHORTAGES).then_some(())?;
        let count = old.as_ref().map_or(0, |it| it.count) + 1;
        let bytes = failure::asked_bytes(call);
        let (gpu_id, samples) = (refused.map(|it| it.2), BTreeMap::new());
        let new = Shortage { count, time_ns, bytes, origin, gpu_id, samples };
        let mut last = Shortage { count, ..old.filter(|it| it.time_ns > time_ns).unwrap_or(new) };
        self.vram.latest().for_each(|sample| last.consider(sample));
        self.shortages.insert(process, last);
        Some(())
    }
}
