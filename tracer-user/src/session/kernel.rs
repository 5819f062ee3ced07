//! Hands what the BPF programs send to the processes that it is about.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_common::{
    maps::CountKey,
    wire::{Header, Rung, kind},
};

use super::{collector::Collector, counts::Counts, roster::Origin, traced::FileIdentity};
use crate::{
    catalog::{Marker, Role},
    probe::{Event, Functions, Hooks, Probed, Rings, Tables, Tier},
    process::c_text,
};

/// How many records are taken from the ring before those that are settled are passed on.
const SLICE: usize = 512;

pub struct Kernel {
    pub rings: Rings,
    pub tables: Tables,
    pub hooks: Hooks,
    pub table: Arc<Functions>,
    /// A copy of that table, which takes no lock to read.
    functions: Vec<Arc<Probed>>,
    /// The files that have been some process's `/dev/kfd`.
    pub kfd_files: Vec<FileIdentity>,
    /// By thread: the copy of a code object's file that is arriving.
    copies: FxHashMap<u32, Vec<u8>>,
    /// The process, thread and time of threads that have exited.
    ended_threads: Vec<(u32, u32, u64)>,
    /// The record that ended the last drain, being from after its horizon: in words, which keeps
    /// it aligned, and with its size in bytes.
    late: Option<(Vec<u64>, usize)>,
}

impl Kernel {
    pub fn new(rings: Rings, tables: Tables, hooks: Hooks, table: Arc<Functions>) -> Self {
        let (functions, kfd_files, ended_threads) = (table.all(), Vec::new(), Vec::new());
        Self {
            rings,
            tables,
            hooks,
            table,
            functions,
            kfd_files,
            copies: FxHashMap::default(),
            ended_threads,
            late: None,
        }
    }

    /// The calls that were counted in the kernel.
    pub fn counts(&self) -> Counts {
        let (functions, mut counts) = (self.table.all(), Counts::default());
        for (CountKey { function, bucket }, count) in self.tables.counts() {
            if let Some(probed) =
                functions.get(usize::from(function)).filter(|probed| probed.is_recorded)
            {
                counts.add(&probed.spec.function, bucket, count).traps =
                    Some((probed.traps, Tier::of(&probed.spec)));
            }
        }
        counts
    }
}

impl Collector {
    /// Whether any program sends calls or packets.
    pub fn drains_events(&self) -> bool {
        self.roster.brief().attacher.is_some()
            || self.kernel.as_ref().is_some_and(|kernel| kernel.hooks.ioctls.is_some())
    }

    /// Deals with forks, execs, exits and code loads.
    pub fn take_rare(&mut self) {
        let records =
            self.kernel.as_mut().map(|kernel| kernel.rings.drain_rare()).unwrap_or_default();
        for (header, event) in
            records.iter().filter_map(|words| Event::parse(bytemuck::cast_slice(words)))
        {
            let Some(kernel) = &mut self.kernel else { return };
            let Header { time_ns, process: number, tid, .. } = *header;
            match (header.kind, event) {
                (kind::FORK, Event::Words([pid, parent, _])) => {
                    self.roster.adopt_numbered(
                        pid as u32,
                        number,
                        Origin::Fork { parent: parent as u32, time_ns },
                        &kernel.tables,
                    );
                }
                (kind::EXEC, Event::Words([pid, old, by_leader])) => {
                    let origin = Origin::Exec {
                        old: old as u32,
                        by_leader: by_leader != 0,
                        span_ns: [time_ns; 2],
                    };
                    self.roster.adopt_numbered(pid as u32, number, origin, &kernel.tables);
                }
                (kind::PROCESS_END, Event::Words([pid, status, _])) => {
                    self.roster.exited(pid as u32, number, time_ns, Some(status as i32))
                }
                (kind::KFD_OPEN, Event::Words([pid, ..])) => self.note_open(pid as u32, time_ns),
                (kind::OBITUARY, Event::Words(words)) => self.note_obituary(header, words),
                (kind::THREAD_END, _) => kernel.ended_threads.push((number, tid, time_ns)),
                (_, Event::Piece(bytes)) => kernel.copies.entry(tid).or_default().extend(bytes),
                (_, Event::Load(load)) => {
                    let copy = kernel.copies.remove(&tid).unwrap_or_default();
                    let Some(traced) = self.roster.traced.get_mut(&number) else { continue };
                    let poller = &mut traced.queues.poller;
                    poller
                        .code
                        .last_unload_ns
                        .get_or_insert_with(|| kernel.tables.last_unload_ns(number));
                    poller.code.loaded(
                        poller.target.as_deref(),
                        &mut poller.names,
                        time_ns,
                        load.base,
                        c_text(&load.uri),
                        &copy,
                    );
                }
                _ => {}
            }
        }
    }

    /// Takes every call and packet from before `horizon_ns`. Gives false if one of them is still
    /// being written. With `is_last`, it waits longer for that.
    pub fn drain(&mut self, horizon_ns: u64, is_last: bool) -> bool {
        let mut retries = 0;
        self.take_rare();
        // One that is still being written holds up those behind it.
        for _ in 0..100 {
            if self.kernel.as_ref().is_none_or(|kernel| !kernel.rings.has_rare()) {
                break;
            }
            std::thread::yield_now();
            self.take_rare();
        }
        self.take_losses();
        loop {
            let (reached_ns, is_empty) = self.drain_slice(horizon_ns);
            let Some(kernel) = &mut self.kernel else { return true };
            if reached_ns > horizon_ns || is_empty && kernel.rings.is_empty() {
                break;
            } else if is_empty {
                retries += 1;
                if retries > if is_last { 10_000 } else { 2 } {
                    return false;
                }
                std::thread::yield_now();
            } else {
                self.settle(reached_ns);
            }
        }
        self.take_losses();
        let ended = self.kernel.iter_mut().flat_map(|kernel| {
            kernel.ended_threads.extract_if(.., |thread| thread.2 <= horizon_ns)
        });
        for (number, tid, _) in ended {
            if let Some(traced) = self.roster.traced.get_mut(&number) {
                traced.calls.end_thread(tid, &mut self.out);
                self.costs.end_thread(&mut traced.load, tid);
            }
        }
        true
    }

    /// Gives the time of the last record taken, and whether the ring gave no more.
    fn drain_slice(&mut self, horizon_ns: u64) -> (u64, bool) {
        let Self { kernel: Some(kernel), roster, machine, regions, stacks, out, .. } = self else {
            return (horizon_ns, true);
        };
        let Kernel { rings, tables, table, functions, kfd_files, late, .. } = kernel;
        let last_late = late.take();
        let (mut reached_ns, mut room) = (0, SLICE);
        let mut take = |header: &Header, event: Event| {
            let Some(traced) = roster.traced.get_mut(&header.process) else { return };
            traced.announce(out);
            match (header.kind, event) {
                (_, Event::Rung(rung)) => {
                    traced.load.overhead.count(
                        header.tid,
                        Tier::Doorbells,
                        [u64::from(header.flags & Rung::OWN != 0), 0],
                    );
                    traced.calls.effects.copies.rung(rung);
                    traced.queues.rung(rung, tables, machine, out)
                }
                (_, Event::Entry(entry, slots, input)) => {
                    let id = usize::from(header.function);
                    if id >= functions.len() {
                        *functions = table.all();
                    }
                    let is_ioctl = id <= usize::from(u8::MAX);
                    let file = FileIdentity::from_words(slots).filter(|_| is_ioctl);
                    if let Some(function) = functions
                        .get(id)
                        .filter(|_| file.is_none_or(|file| traced.is_kfd(file, kfd_files)))
                    {
                        if let Some(regions) = regions
                            && let Role::Marker(what @ (Marker::Pause | Marker::Resume)) =
                                function.spec.role
                            && let Some(&thread) = slots.first()
                        {
                            regions.switch(
                                &traced.record,
                                thread,
                                what == Marker::Resume,
                                header.time_ns,
                                out,
                            );
                        }
                        if let Some(stacks) = stacks {
                            stacks.entered(traced, function, entry, slots);
                        }
                        traced.enter(
                            function,
                            entry,
                            if is_ioctl { &[] } else { slots },
                            input,
                            out,
                        );
                    }
                }
                (_, Event::Exit(exit, output)) => traced.calls.exit(
                    header.tid,
                    exit.correlation,
                    header.time_ns,
                    exit.result,
                    output,
                    out,
                ),
                (kind::STACK, Event::Words(registers)) => {
                    stacks.iter_mut().for_each(|stacks| stacks.begin(header, registers))
                }
                (_, Event::Piece(bytes)) => {
                    stacks.iter_mut().for_each(|stacks| stacks.piece(header.tid, bytes))
                }
                (kind::THREAD, Event::Words(name)) => traced.name_thread(header.tid, name, out),
                (kind::SIGNAL_END, Event::Words([signal, start, end])) => {
                    traced.queues.poller.work.end_signal(signal, [start, end], machine)
                }
                (kind::QUEUE_END, Event::Words(indexes)) => {
                    traced.queues.destroyed(indexes, header.time_ns)
                }
                _ => {}
            }
        };
        // A record from after the horizon may need a fork or a load that has not been taken yet.
        let mut take_unless_late = |bytes: &[u8]| {
            let Some((header, event)) = Event::parse(bytes) else { return true };
            (reached_ns, room) = (header.time_ns, room - 1);
            match reached_ns > horizon_ns {
                true => *late = Some((bytemuck::pod_collect_to_vec(bytes), bytes.len())),
                false => take(header, event),
            }
            room > 0 && reached_ns <= horizon_ns
        };
        let is_empty = last_late
            .is_none_or(|(words, size)| take_unless_late(&bytemuck::cast_slice(&words)[..size]))
            && rings.drain(take_unless_late);
        (reached_ns, is_empty)
    }
}
