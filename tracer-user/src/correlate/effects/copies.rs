//! One record for each copy that the program asked for, held until its time is known.

use std::collections::VecDeque;

use hsatrace_trace::{
    Address, Call, Direction, Dispatch, Domain, MemoryCopy, Record, Timing, Value,
};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::wire::PacketEvent;

use super::{
    Allocations, CopySignal, Place, Places, Span, number,
    pending::{Means, Part, Pending},
};
use crate::{
    catalog::{CopyArgs, Role},
    correlate::{CLOCK_ERROR_NS, Entered, PacketId, TickConverter},
};

/// Beyond this, the oldest copy is emitted as far as it is known.
const MAX_PENDING: usize = 4096;
const MAX_CAPTURES: usize = 256;
/// How many signals one poll may read.
const MAX_READS: usize = 32;
/// Handles up to this name another stream on each device or thread.
const LAST_IMPLICIT_STREAM: u64 = 2;

#[derive(Default)]
pub struct Copies {
    /// Copies whose calls have not returned, by correlation.
    open: FxHashMap<u64, Pending>,
    pending: VecDeque<Pending>,
    awaited_packets: FxHashSet<PacketId>,
    /// The signals as the last poll read them. They count once every earlier call has been seen.
    pub readings: Vec<(u64, Option<CopySignal>)>,
    /// The streams that are being captured into graphs, each with the thread that began that.
    captures: Vec<(u64, u32)>,
    lost_until_ns: u64,
}

impl Copies {
    fn parts(&mut self) -> impl Iterator<Item = &mut Part> {
        let all = self.pending.iter_mut().chain(self.open.values_mut());
        all.flat_map(|copy| &mut copy.parts).filter(|part| !part.is_closed)
    }

    fn parts_on(&mut self, signal: u64) -> impl Iterator<Item = &mut Part> {
        self.parts().filter(move |part| matches!(part.means, Means::Signal(on, _) if on == signal))
    }

    pub(super) fn note_lost(&mut self, until_ns: u64) {
        self.lost_until_ns = self.lost_until_ns.max(until_ns);
    }

    pub(super) fn entered(&mut self, call: &Entered) {
        let mut new = Pending::default();
        if let Role::Copy(CopyArgs { signal: Some(index), .. }) = call.function.spec.role
            && let Some(Value::Address(Address(signal))) = call.args().get(index)
        {
            for part in self.parts_on(*signal) {
                // A part that is still running may write its stamps after the new one does.
                new.has_unseen_parts |= part.ended_by_ns.is_none();
                (part.is_shared, part.is_closed) = (true, part.ended_by_ns.is_some());
            }
        }
        self.open.insert(call.correlation, new);
    }

    #[inline]
    pub fn take_doorbell(&mut self, event: &PacketEvent) {
        if !self.open.is_empty()
            && event.header.flags & PacketEvent::OWN != 0
            && let Some(copy) = self.open.get_mut(&event.correlation)
        {
            let packet = PacketId { queue: event.queue, index: event.index };
            if event.header.flags & PacketEvent::NO_BODY != 0 {
                copy.has_unseen_parts = true;
            } else if event.packet.has_kernel() {
                copy.add(Means::Packet(packet), Span::at(event.header.time_ns), false);
                if self.awaited_packets.len() < 4 * MAX_PENDING {
                    self.awaited_packets.insert(packet);
                }
            }
        }
    }

    pub(super) fn called(
        &mut self,
        entered: &Entered,
        call: &Call,
        around: &[Entered],
        allocations: &Allocations,
        known: &Places,
        out: &mut Vec<Record>,
    ) -> Option<()> {
        let (spec, mut copy) = (&entered.function.spec, self.open.remove(&call.correlation)?);
        let Role::Copy(args) = spec.role else { return None };
        let CopyArgs { dst, src, bytes, direction, signal, synchronous, is_batch, .. } = args;
        // ROCr's batches keep their signals in a list, which is not read.
        if call.end_ns.is_none() || is_batch {
            for outer in around {
                let entry = self.open.entry(outer.correlation);
                entry.and_modify(|whole| whole.has_unseen_parts = true);
            }
        }
        copy.returned_ns = call.end_ns.filter(|_| call.result == Some(0))?;
        let agents =
            [args.src_agent, args.dst_agent].map(|agent| known.get(&number(call, agent)?).copied());
        let outer = around.iter().find(|outer| self.open.contains_key(&outer.correlation));
        if let Some(signal) = number(call, signal) {
            let is_shared = std::mem::take(&mut copy.has_unseen_parts);
            let gpus = agents.map(|agent| agent?.gpu_id());
            let clock = gpus[0].xor(gpus[1]).or(gpus[0].filter(|_| gpus[0] == gpus[1]));
            let whole = outer.and_then(|outer| self.open.get_mut(&outer.correlation));
            let whole = whole.unwrap_or(&mut copy);
            let sent = Span { start_ns: call.start_ns, end_ns: call.end_ns? };
            whole.add(Means::Signal(signal, clock), sent, is_shared);
            // To have a kernel do the copy, HIP names the same GPU twice.
            if agents[0] != agents[1] {
                whole.add_transfer(agents, number(call, bytes));
            }
        }
        let is_runtimes_own = around.iter().any(|outer| {
            let spec = &outer.function.spec;
            spec.function.domain == Domain::Hip && spec.role != Role::GraphLaunch
        });
        let stream = spec.capture.stream.and_then(|slot| entered.slots.get(usize::from(slot)));
        let is_captured = !synchronous
            && call.function.domain == Domain::Hip
            && copy.parts.is_empty()
            && self.captures.iter().any(|(on, tid)| Some(on) == stream || *tid == call.tid);
        if outer.is_some() || is_runtimes_own || is_captured {
            return None;
        }

        // A batch has a source and a destination only if all its bytes went the same way.
        if is_batch && number(call, bytes) != Some(copy.alike_bytes) {
            copy.ends = [None; 2];
        }
        let declared = direction.of(&call.args).map(places).unwrap_or_default();
        let [from, to] = [(0, src), (1, dst)].map(|(end, address)| {
            let known = number(call, address).and_then(|at| allocations.place(at, call.start_ns));
            let clues = [known, copy.ends[end], declared[end], agents[end]];
            let mut clues = clues.into_iter().flatten();
            match clues.next()? {
                Place::Gpu(None) => Some(Place::Gpu(clues.find_map(Place::gpu_id))),
                place => Some(place),
            }
        });
        let direction = from.zip(to).map(|ends| match ends {
            (Place::Host, Place::Host) => Direction::HostToHost,
            (Place::Host, _) => Direction::HostToDevice,
            (_, Place::Host) => Direction::DeviceToHost,
            _ => Direction::DeviceToDevice,
        });
        let may_go_on = call.function.domain == Domain::Hip
            && direction.is_none_or(|direction| direction == Direction::DeviceToDevice);
        copy.ended_by_ns = call.end_ns.filter(|_| synchronous && !may_go_on);
        copy.record = MemoryCopy {
            owner: call.owner,
            tid: Some(call.tid),
            correlation: Some(call.correlation),
            stream: stream.copied().map(Address),
            bytes: number(call, bytes),
            direction,
            src_gpu_id: from.and_then(Place::gpu_id),
            dst_gpu_id: to.and_then(Place::gpu_id),
            submit_ns: Some(call.start_ns),
            ..MemoryCopy::default()
        };
        self.pending.push_back(copy);
        if self.pending.len() > MAX_PENDING {
            out.push(self.pending.pop_front()?.finish(self.lost_until_ns));
        }
        Some(())
    }

    /// A capture means that a stream's copies are not run, and a wait that they are over.
    pub(super) fn note_wait_or_capture(&mut self, role: Role, call: &Call) -> Option<()> {
        let (end_ns, result) = call.end_ns.zip(call.result)?;
        match role {
            Role::BeginCapture { stream } if result == 0 && self.captures.len() < MAX_CAPTURES => {
                self.captures.push((number(call, stream)?, call.tid))
            }
            Role::EndCapture { stream } => {
                self.captures.retain(|&(on, _)| Some(on) != number(call, stream))
            }
            Role::Synchronize { signal: Some(signal), .. } if result <= 0 => {
                let parts = self.parts_on(number(call, signal)?);
                for part in parts.filter(|part| part.sent.end_ns <= call.start_ns) {
                    part.ended_by_ns.get_or_insert(end_ns);
                }
            }
            Role::Synchronize { stream: Some(stream), .. } if result == 0 => {
                let stream = number(call, stream).filter(|&it| it > LAST_IMPLICIT_STREAM)?;
                let sent_before =
                    self.pending.iter_mut().filter(|it| it.returned_ns <= call.start_ns);
                for copy in sent_before.filter(|copy| copy.record.stream == Some(Address(stream))) {
                    copy.ended_by_ns.get_or_insert(end_ns);
                }
            }
            _ => {}
        }
        Some(())
    }

    /// Takes the times of the dispatches that are parts of copies.
    pub fn dispatched(&mut self, records: &[Record]) {
        if self.awaited_packets.is_empty() {
            return;
        }
        for record in records {
            let Record::Dispatch(Dispatch { packet, .. }) = record else { continue };
            let id = PacketId { queue: packet.queue, index: packet.index };
            if self.awaited_packets.remove(&id)
                && let Some(part) = self.parts().find(|part| part.means == Means::Packet(id))
            {
                let times = packet.start_ns.zip(packet.end_ns);
                let span = times.map(|(start_ns, end_ns)| Span { start_ns, end_ns });
                part.measured = span.filter(|_| packet.timing == Timing::Measured);
                let error_ns = part.measured.map_or(0, |_| CLOCK_ERROR_NS);
                (part.ended_by_ns, part.is_closed) = (packet.end_ns.map(|ns| ns + error_ns), true);
            }
        }
    }

    pub fn awaits_signals(&self) -> bool {
        !self.readings.is_empty()
    }

    /// Applies the last readings, and emits the copies that are settled. All calls before `now_ns`
    /// have been seen, and that is after those readings.
    pub fn settle(&mut self, now_ns: u64, clocks: &impl TickConverter, out: &mut Vec<Record>) {
        for (signal, reading) in std::mem::take(&mut self.readings) {
            self.parts_on(signal).for_each(|part| part.read(reading, clocks));
        }
        let lost_until_ns = self.lost_until_ns;
        self.pending.retain(|copy| {
            let is_settled = copy.is_settled(now_ns);
            out.extend(is_settled.then(|| copy.finish(lost_until_ns)));
            !is_settled
        });
        if self.pending.is_empty() && self.open.is_empty() {
            self.awaited_packets.clear();
        }
    }

    /// The signals to read now.
    pub fn due_signals(&mut self) -> Vec<u64> {
        let mut due = Vec::new();
        for part in self.parts() {
            if let Means::Signal(signal, _) = part.means
                && due.len() < MAX_READS
                && !due.contains(&signal)
            {
                due.push(signal);
            }
        }
        due
    }

    pub(super) fn end(&mut self, out: &mut Vec<Record>) {
        out.extend(self.pending.drain(..).map(|copy| copy.finish(self.lost_until_ns)));
    }
}

/// The source and the destination.
fn places(direction: Direction) -> [Option<Place>; 2] {
    let (host, device) = (Some(Place::Host), Some(Place::Gpu(None)));
    match direction {
        Direction::HostToHost => [host, host],
        Direction::HostToDevice => [host, device],
        Direction::DeviceToHost => [device, host],
        Direction::DeviceToDevice => [device, device],
    }
}
