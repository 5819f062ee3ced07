//! What the BPF programs report besides calls and packets: forks, execs, deaths, exits, opens and
//! code loads on the control ring, and counts of what they could not send.

use hsatrace_trace::{Loss, Record, gaps::LossKind};
use rustc_hash::FxHashMap;
use tracer_common::{
    aql,
    maps::{CountKey, LossCount, Lost},
    wire::{Header, NewProgram},
};

use super::{Bpf, Event};
use crate::{
    catalog::Tier,
    correlate::{BUFFER_FULL, Dispatches, Gpus, Span, counts::Counts},
    discover::{AnyExit, Origin, ProcessTable},
    host::clock::now_ns,
    process::{Dump, c_text},
};

const EXITS_LOST: &str = "the buffer was full, so these calls are entry-only; raise --buffer-size";
const RETURNS_LOST: &str = "more threads were in the driver at once than a kretprobe can follow";
const QUEUE_LOST: &str = "a queue could not be read at its doorbell";
const CONTROL_LOST: &str =
    "processes started, ended or loaded code faster than they could be followed";

#[derive(Default)]
pub struct Pending {
    /// By thread: the time and the bytes so far of the copy of a code object's file.
    copies: FxHashMap<u32, (u64, Vec<u8>)>,
    /// Threads that have exited, and may still have calls on the other ring.
    pub ended_threads: Vec<Header>,
    /// The pid and time of each open of `/dev/kfd`.
    pub opens: Vec<(u32, u64)>,
    /// When the other ring had no room for some stacks.
    pub lost_stacks: Option<Span>,
}

impl Pending {
    fn take(&mut self, header: &Header, event: Event, table: &mut ProcessTable) -> Option<()> {
        let Header { time_ns, process: number, tid: pid, count: uid, .. } = *header;
        // The chunks of a load that was lost have an earlier time.
        let mut copy = || self.copies.remove(&pid).filter(|it| it.0 == time_ns).map(|it| it.1);
        match event {
            Event::Fork(&NewProgram { from: parent, .. }) => {
                table.add(pid, number, Origin::Fork { parent, time_ns }, time_ns)
            }
            Event::Exec(new) => {
                let (old, by_leader, span) = (new.from, new.by_leader != 0, Span::at(time_ns));
                table.add(pid, number, Origin::Exec { old, by_leader, span }, time_ns);
            }
            Event::ProcessEnd(end) => {
                table.tracees.get_mut(&number)?.is_oom_victim = Some(end.is_oom_victim != 0);
                table.exited(number, time_ns, Some(end.status.into()));
            }
            Event::Region(address, bytes) => dump(table, number)?.add(address, bytes)?,
            Event::QueueCopy(&queue) => dump(table, number)?.queues.push((time_ns, queue)),
            Event::Death(&death) => {
                let dump = dump(table, number)?;
                (dump.time_ns, dump.death) = (time_ns, death);
            }
            Event::AnyExit(&exit) => {
                table.any_exit(AnyExit { pid, uid, time_ns, exit, is_open_reported: false })
            }
            Event::KfdOpen => self.opens.push((pid, time_ns)),
            Event::ThreadEnd => self.ended_threads.push(*header),
            Event::Chunk(bytes) => {
                let mut copy = copy().unwrap_or_default();
                copy.extend(bytes);
                self.copies.insert(pid, (time_ns, copy));
            }
            Event::Load(load) => {
                let copy = copy().unwrap_or_default();
                let namer = &mut table.tracees.get_mut(&number)?.correlator.dispatches.namer;
                namer.loaded(time_ns, load.base, c_text(&load.uri), copy);
            }
            _ => {}
        }
        None
    }
}

fn dump(table: &mut ProcessTable, number: u32) -> Option<&mut Dump> {
    table.tracees.get_mut(&number)?.dump(now_ns())
}

impl Bpf {
    pub fn take_control(&mut self, table: &mut ProcessTable) {
        self.rings.drain_control(|header, event| _ = self.pending.take(header, event, table));
    }

    pub fn take_losses(&mut self, table: &mut ProcessTable, gpus: &Gpus) {
        for (key, LossCount { count, first_ns, last_ns }) in self.maps.new_losses() {
            let span = Span { start_ns: first_ns, end_ns: last_ns };
            let mut calls = table.tracees.get_mut(&key.process).map(|it| &mut it.correlator.calls);
            // The kind, count and cause of each record that it calls for.
            let mut losses = Vec::new();
            match Lost::ALL[usize::from(key.what)] {
                Lost::Entry => {
                    let functions = self.functions.all();
                    let known = functions.get(usize::from(key.function)).zip(calls);
                    if known.as_ref().is_none_or(|(probed, _)| probed.is_recorded) {
                        losses.push((LossKind::Call, Some(count), BUFFER_FULL));
                    }
                    let lost = known.and_then(|it| it.1.effects.note_lost_calls(it.0, count, span));
                    losses.extend(lost.map(|(kind, count)| (kind, count, BUFFER_FULL)));
                }
                what @ (Lost::Exit | Lost::IoctlReturn) => {
                    calls.iter_mut().for_each(|calls| calls.note_lost_exits(span));
                    let cause = if what == Lost::Exit { EXITS_LOST } else { RETURNS_LOST };
                    losses.push((LossKind::CallEnd, Some(count), cause));
                }
                Lost::Packet => self.recover_queues(key.process, last_ns, table, gpus),
                Lost::Stack => {
                    self.pending.lost_stacks = Some(span.join(self.pending.lost_stacks));
                    losses.push((LossKind::Stack, Some(count), BUFFER_FULL));
                }
                Lost::Queue => losses.push((LossKind::Dispatch, None, QUEUE_LOST)),
                Lost::Control => {
                    self.take_control(table);
                    table.resynchronize(&self.maps.targets.all(), first_ns, now_ns());
                    losses.push((LossKind::Process, None, CONTROL_LOST));
                }
            }
            let (start_ns, end_ns) = (Some(first_ns).filter(|&ns| ns > 0), Some(last_ns));
            for (kind, count, cause) in losses {
                let loss = Loss { start_ns, end_ns, count, ..kind.because(cause) };
                match table.tracees.get_mut(&key.process) {
                    Some(tracee) => tracee.lose(loss),
                    None => table.out.push(Record::Loss(loss)),
                }
            }
        }
    }

    /// Doorbells of the program with this number, or with 0 of any, were lost. The map still has
    /// every queue that was rung, and the gaps in their indexes count the packets.
    fn recover_queues(&self, of: u32, until_ns: u64, table: &mut ProcessTable, gpus: &Gpus) {
        let queues = self.maps.queues();
        for (&number, tracee) in table.tracees.iter_mut().filter(|it| of == 0 || *it.0 == of) {
            let (dispatches, out) = (&mut tracee.correlator.dispatches, &mut tracee.out);
            dispatches.note_lost_doorbells(until_ns);
            for (key, state) in queues.iter().filter(|it| it.0.process == u64::from(number)) {
                if dispatches.is_new(key.id) {
                    let gpu = gpus.get(aql::doorbell_gpu(state.doorbell_mapping_offset));
                    let waiting = state.cursor..state.cursor;
                    dispatches.add_probed(key.id, state, gpu, waiting, until_ns, out);
                }
                if let Some(queue) = dispatches.queues.get_mut(&key.id) {
                    queue.tracker.walked(0, state.lost_barriers, state.lost_others);
                }
            }
        }
    }

    /// The calls that were counted in BPF.
    pub fn counts(&self) -> Counts {
        let (functions, mut counts) = (self.functions.all(), Counts::default());
        for (CountKey { function, bucket }, count) in self.maps.counts() {
            if let Some(probed) = functions.get(usize::from(function)).filter(|it| it.is_recorded) {
                let traps = Some((probed.traps, Tier::of(&probed.spec)));
                counts.add(&probed.spec.function, bucket, count).traps = traps;
            }
        }
        counts
    }

    /// Makes the doorbell probe begin afresh in a program, after a time in which it was off.
    pub fn restart_walks(&mut self, number: u32, dispatches: &mut Dispatches) {
        for (&id, queue) in &mut dispatches.queues {
            self.maps.take_queue(number, id);
            queue.tracker.watch_from(queue.written());
        }
    }
}
