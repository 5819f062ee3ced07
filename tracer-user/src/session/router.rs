//! Hands the calls and packets on the BPF ring to the programs that they are of.

use std::sync::Arc;

use hsatrace_trace::{Record, Thread, gaps::LossKind};
use rustc_hash::FxHashMap;
use tracer_common::{
    aql,
    wire::{Entry, Header, PacketEvent},
};

use super::sink::Output;
use crate::{
    catalog::{Marker, Probed, Role, Tier, Traps},
    correlate::{Correlator, Entered, Gpus},
    discover::{ProcessTable, Tracee},
    host::processes,
    poll::{Answer, Question},
    probe::{Bpf, Event, Maps},
    process::{c_text, device::FileIdentity},
};

/// How many events are taken before what is settled is passed on.
const SLICE: usize = 512;
const MAX_PLACES: usize = 1024;

/// Why a drain stopped.
pub enum Stop {
    /// The ring has no more, or its next event is still being written.
    Empty,
    Horizon,
    /// A slice has been taken, up to this time.
    Slice(u64),
    /// The next event, of the program with this number, needs an answer.
    Ask(u32, Question),
}

/// What is known of a program's `/dev/kfd`.
#[derive(Clone, Copy, Default)]
struct Kfd {
    own: Option<FileIdentity>,
    /// The last file that was asked about. A console's ioctls have the same letter.
    checked: Option<FileIdentity>,
}

#[derive(Default)]
pub struct Router {
    /// A copy of the table of functions, which takes no lock to read.
    functions: Vec<Arc<Probed>>,
    /// By number.
    kfd: FxHashMap<u32, Kfd>,
    /// The files that have been some program's `/dev/kfd`, for one that is gone before we can look.
    kfd_files: Vec<FileIdentity>,
    /// Whether the next event's question has been asked, and the GPU that was the answer.
    is_asked: bool,
    doorbell_gpu: Option<u32>,
}

/// Where events go.
pub struct Destination<'a> {
    pub table: &'a mut ProcessTable,
    pub output: &'a mut Output,
    pub gpus: &'a Gpus,
}

impl Router {
    pub fn new() -> Self {
        let own = FileIdentity::of_kfd(std::process::id(), "/".as_ref());
        Self { kfd_files: Vec::from_iter(own), ..Self::default() }
    }

    pub fn note_kfd(&mut self, number: u32, file: FileIdentity) {
        self.kfd.entry(number).or_default().own = Some(file);
        self.kfd_files.extend((!self.kfd_files.contains(&file)).then_some(file));
    }

    pub fn forget(&mut self, number: u32) {
        self.kfd.remove(&number);
    }

    /// Takes the answer to the last question, if there is one.
    pub fn answer(&mut self, answer: Option<Answer>, tracee: &mut Tracee) {
        let number = tracee.program.number;
        self.is_asked = true;
        match answer {
            Some(Answer::Kfd { asked, kfd }) => {
                self.kfd.entry(number).or_default().checked = Some(asked);
                kfd.inspect(|&file| self.note_kfd(number, file));
            }
            Some(Answer::Places(places)) => {
                let known = &mut tracee.correlator.calls.effects.places;
                known.extend(places.into_iter().take(MAX_PLACES.saturating_sub(known.len())));
            }
            Some(Answer::DoorbellGpu(gpu_id)) => self.doorbell_gpu = Some(gpu_id),
            None => {}
        }
    }

    /// Takes events up to `horizon_ns`. A later one may need a fork or a load that is not known yet.
    pub fn drain(&mut self, bpf: &mut Bpf, horizon_ns: u64, mut to: Destination) -> Stop {
        let (mut stop, mut room, mut reached_ns) = (Stop::Empty, SLICE, 0);
        bpf.rings.drain(|header, event| {
            if usize::from(header.function) >= self.functions.len() {
                self.functions = bpf.functions.all();
            }
            if header.time_ns > horizon_ns {
                stop = Stop::Horizon;
            } else if room == 0 {
                stop = Stop::Slice(reached_ns);
            } else if let Some(question) = self.take(header, event, &bpf.maps, &mut to) {
                stop = Stop::Ask(header.process, question);
            } else {
                (self.is_asked, room, reached_ns) = (false, room - 1, header.time_ns);
                return true;
            }
            false
        });
        stop
    }

    /// Takes an event, or gives what must be known first.
    #[inline]
    fn take(
        &mut self,
        header: &Header,
        event: Event,
        maps: &Maps,
        to: &mut Destination,
    ) -> Option<Question> {
        let Header { process: number, tid, time_ns, .. } = *header;
        let tracee = to.table.tracees.get_mut(&number)?;
        let (Correlator { calls, dispatches, shedding }, out) =
            (&mut tracee.correlator, &mut tracee.out);
        match event {
            Event::Packet(event) => {
                if dispatches.is_new(event.queue)
                    && let Some(state) = maps.queue(number, event.queue)
                {
                    let gpu_id = aql::doorbell_gpu(state.doorbell_mapping_offset)
                        .or(self.doorbell_gpu.take());
                    if gpu_id.is_none() && !self.is_asked {
                        return Some(Question::DoorbellGpu(state.doorbell));
                    }
                    let (gpu, waiting) = (to.gpus.get(gpu_id), event.index..event.write_index);
                    dispatches.add_probed(event.queue, &state, gpu, waiting, time_ns, out);
                }
                let traps =
                    Traps { emulated: (header.flags & PacketEvent::OWN != 0).into(), stepped: 0 };
                shedding.overhead.count(tid, Tier::Doorbells, traps);
                calls.effects.copies.take_doorbell(event);
                dispatches.take_doorbell(
                    event,
                    calls.start_of(tid, event.correlation),
                    to.gpus,
                    out,
                );
            }
            Event::Entry(entry, slots, input) => {
                return self.enter(entry, slots, input, tracee, to.output);
            }
            Event::Exit(exit, output) => {
                calls.exit(tid, exit.correlation, time_ns, exit.result, output, out)
            }
            Event::ThreadName(name) => {
                let (owner, name) = (tracee.record.owner, Some(c_text(bytemuck::bytes_of(name))));
                out.push(Record::Thread(Thread { owner, tid, name }));
            }
            Event::SignalEnd(end) => dispatches.signal_destroyed(end.address, end.stamps, to.gpus),
            Event::QueueEnd(end) => dispatches.queue_destroyed(end, time_ns),
            Event::Stack(start) => to.output.stacks.as_mut()?.begin(header, start),
            Event::Chunk(bytes) => to.output.stacks.as_mut()?.chunk(tid, bytes),
            Event::Python(start, frames) => to.output.stacks.as_mut()?.python(tid, start, frames),
            Event::Launch(launch) => to.output.stacks.as_mut()?.launched(tracee, header, launch),
            _ => {}
        }
        None
    }

    #[inline]
    fn enter(
        &mut self,
        entry: &Entry,
        mut slots: &[u64],
        input: &[u8],
        tracee: &mut Tracee,
        output: &mut Output,
    ) -> Option<Question> {
        let Header { time_ns: start_ns, process: number, tid, flags, function, .. } = entry.header;
        // An ioctl's words are not its arguments, but its file.
        if function <= u8::MAX.into()
            && let Some(file) = FileIdentity::from_words(std::mem::take(&mut slots))
        {
            let Kfd { own, checked } = self.kfd.get(&number).copied().unwrap_or_default();
            let is_known = own == Some(file) || checked == Some(file);
            if !is_known && !self.is_asked {
                return Some(Question::Kfd(file));
            } else if !own.map_or_else(|| self.kfd_files.contains(&file), |own| own == file) {
                let cause = "the file of an ioctl could not be told from /dev/kfd in time";
                if !is_known {
                    tracee.lose(LossKind::Call.because(cause));
                }
                return None;
            }
        }
        let call = Entered {
            function: self.functions.get(usize::from(function))?.clone(),
            tid,
            start_ns,
            correlation: entry.correlation,
            parent: Some(entry.parent).filter(|&parent| parent != 0),
            slots: smallvec::SmallVec::from_slice(slots),
            input: input.to_vec(),
            is_announced: false,
        };
        let (function, effects) = (&call.function, &tracee.correlator.calls.effects);
        let unknown = effects.unknown_places(&call);
        if !unknown.is_empty() && !self.is_asked {
            return Some(Question::Places(unknown));
        }
        if let Some(regions) = &mut output.regions
            && let Role::Marker(what @ (Marker::Pause | Marker::Resume)) = function.spec.role
            && let Some(Ok(thread)) = slots.first().map(|&it| u32::try_from(it))
            && let tid = processes::our_tid(&tracee.record, thread)
            && (thread == 0 || tid.is_some())
        {
            regions.switch(tracee.owner(), tid, what == Marker::Resume, start_ns, &mut tracee.out);
        }
        output.stacks.iter_mut().for_each(|stacks| stacks.entered(tracee, function, entry, slots));
        tracee.correlator.shedding.overhead.count(tid, Tier::of(&function.spec), function.traps);
        tracee.correlator.calls.enter(call, flags & Entry::ENTRY_ONLY == 0, &mut tracee.out);
        None
    }
}
