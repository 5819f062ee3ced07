//! Feeds one process's queues from the doorbell probe and from its scout's searches.

use std::sync::Arc;

use hsatrace_trace::{Loss, Owner, Record};
use tracer_common::{aql, maps::QueueState, wire::Rung};

use super::machine::Machine;
use crate::{
    correlate::{Doorbell, Pace, Producer, Sighting, TickConverter},
    host::{
        clock::now_ns,
        dispatch_log::{DispatchLog, Stamp},
    },
    poll::{Backlog, Followed, Poller, SampleTime, has_kernel},
    probe::Tables,
    process::{Target, maps, queues::Found},
};

pub struct Queues {
    owner: Owner,
    /// The process's number in the kernel's maps.
    number: u32,
    pub poller: Poller,
    /// Whether to open the driver's dispatch log, and the logs of the GPUs that were tried.
    pub wants_log: bool,
    logs: Vec<(u32, Option<DispatchLog>)>,
    logged: Vec<(u32, Stamp)>,
}

impl Queues {
    pub fn new(owner: Owner, number: u32, target: Option<Arc<Target>>, since_ns: u64) -> Self {
        Self {
            owner,
            number,
            poller: Poller::new(owner, target, since_ns),
            wants_log: false,
            logs: Vec::new(),
            logged: Vec::new(),
        }
    }

    fn is_new_to_us(&self, id: u64) -> bool {
        !self.poller.queues.contains_key(&id) && !self.poller.ids.has_ended(id)
    }

    /// A search found these. `is_late` if the session has been said to be attached already.
    /// Gives whether any is new.
    pub fn found(
        &mut self,
        found: &[Found],
        is_first_search: bool,
        is_late: bool,
        machine: &Machine,
        out: &mut Vec<Record>,
    ) -> bool {
        let known = self.poller.queues.len();
        if is_first_search {
            let ids = &mut self.poller.ids;
            ids.first_new =
                found.iter().map(|queue| queue.head.id + 1).fold(ids.first_new, u64::max);
        }
        for &Found { address, head, gpu_id, doorbell } in found {
            if !self.is_new_to_us(head.id) {
                continue;
            }
            if head.is_profiled() {
                machine.expect_stamps(gpu_id);
            }
            let first = if is_first_search { head.read_index.min(head.write_index) } else { 0 };
            let is_watched = !is_first_search && self.poller.sees_doorbells && head.read_index == 0;
            let queue =
                Followed::new(address, head.ring, head.size, doorbell, machine.gpu(Some(gpu_id)));
            self.add(
                head.id,
                queue,
                first,
                if is_watched { 0 } else { head.write_index },
                machine,
                out,
            );
            if first > 0 && is_late {
                let (owner, queue, cause) = (
                    Some(self.owner),
                    Some(head.id),
                    "the queue was found after the attach".into(),
                );
                out.push(Record::Loss(Loss {
                    owner,
                    queue,
                    end_ns: Some(now_ns()),
                    what: "dispatch".into(),
                    cause,
                    ..Loss::default()
                }));
            }
        }
        self.poller.queues.len() > known
    }

    fn add(
        &mut self,
        id: u64,
        queue: Followed,
        first: u64,
        watched_from: u64,
        machine: &Machine,
        out: &mut Vec<Record>,
    ) {
        let agent = machine.agent(queue.gpu_id).zip(queue.gpu_id);
        let untried = agent
            .filter(|(_, gpu_id)| self.wants_log && !self.logs.iter().any(|log| log.0 == *gpu_id));
        if let Some(((agent, gpu_id), target)) = untried.zip(self.poller.target.as_ref()) {
            let log = DispatchLog::open(&target.path("root"), agent, target.pid);
            let log = log.inspect_err(|error| {
                log::warn!(
                    "pid {}: kernels on GPU {gpu_id} are timed without the dispatch log: {error:#}",
                    target.pid
                )
            });
            self.logs.push((gpu_id, log.ok()));
        }
        self.poller.add(id, queue, first, watched_from, out);
        if let Some(tracker) = self.poller.work.queue(id).filter(|_| self.wants_log) {
            tracker.expect_log();
        }
    }

    /// Follows a queue that only the doorbell probe has seen. `first_seen` is the first packet that
    /// it gave, with the write index then.
    #[cold]
    fn add_probed(
        &mut self,
        id: u64,
        state: &QueueState,
        first_seen: (u64, u64),
        machine: &Machine,
        out: &mut Vec<Record>,
    ) {
        let in_maps = || {
            maps::find(&maps::read(self.poller.target.as_ref()?).ok()?, state.doorbell)?
                .doorbell_gpu()
        };
        let gpu = machine.gpu(aql::doorbell_gpu(state.doorbell_mapping_offset).or_else(in_maps));
        let queue =
            Followed::new(state.address, state.ring, state.size as u32, state.doorbell, gpu);
        // One that has taken more packets than it could have in our time is older than our watch.
        let is_old = id < self.poller.ids.first_new
            || !Followed::could_reach(first_seen.0, self.poller.ids.since_ns, now_ns());
        let (first, watched_from) = (
            if is_old { first_seen.0 } else { 0 },
            if first_seen.0 == 0 { 0 } else { first_seen.1 },
        );
        self.add(id, queue, first, watched_from, machine, out);
    }

    #[inline]
    pub fn rung(&mut self, rung: &Rung, tables: &Tables, machine: &Machine, out: &mut Vec<Record>) {
        let (id, time_ns, has) =
            (rung.queue, rung.header.time_ns, |flag: u8| rung.header.flags & flag != 0);
        if self.is_new_to_us(id)
            && let Some(state) = tables.queue(self.number, id)
        {
            self.add_probed(id, &state, (rung.index, rung.write_index), machine, out);
        }
        let Poller { queues, work, names, code, target, .. } = &mut self.poller;
        let Some((queue, tracker)) = queues.get_mut(&id).zip(work.queue(id)) else { return };
        if !queue.believes(rung.write_index, rung.read_index, time_ns) {
            return;
        }
        queue.tell_progress(tracker, time_ns);
        tracker.read_by(rung.read_index, time_ns);
        let packet = (!has(Rung::NO_BODY)).then_some(rung.packet);

        let kernel = packet
            .filter(|packet| has_kernel(packet) && tracker.lacks_name(rung.index))
            .and_then(|packet| {
                names.advance(time_ns, out);
                names.kernel(packet.kernel_object, time_ns, queue.gpu(), out).or_else(|| {
                    code.check(
                        target.as_ref()?,
                        names,
                        [packet.kernel_object].into_iter(),
                        0,
                        false,
                        time_ns,
                    );
                    names.advance(time_ns, out);
                    names.kernel(packet.kernel_object, time_ns, queue.gpu(), out)
                })
            });
        queue.has_named_kernels |= kernel.is_some();
        let producer = Producer {
            tid: rung.header.tid,
            correlation: Some(rung.correlation).filter(|&call| call != 0),
            stream: has(Rung::STREAM).then_some(rung.stream),
        };
        let doorbell = Doorbell {
            producer,
            write_index: rung.write_index,
            is_own: has(Rung::OWN),
            is_walked: has(Rung::WALKED),
            is_held_up: has(Rung::HELD_UP),
        };
        let stamps = (queue.is_profiled || has(Rung::STAMPS))
            .then_some(has(Rung::STAMPS).then_some(rung.stamps));
        work.see(
            id,
            Sighting { index: rung.index, packet, kernel, time_ns, doorbell: Some(doorbell) },
            stamps,
            machine,
        );
    }

    /// Says whether doorbells and code loads are probed from now on.
    pub fn set_probed(&mut self, sees_doorbells: bool, sees_loads: bool, tables: &Tables) {
        let poller = &mut self.poller;
        poller.sees_doorbells = sees_doorbells;
        poller.code.set_hook(sees_loads.then(|| tables.last_unload_ns(self.number)));
        if let Some(target) = &poller.target {
            poller.code.read_all(target, &mut poller.names);
        }
    }

    /// Makes the doorbell probe begin afresh, after a time in which it was off.
    pub fn restart_walks(&mut self, tables: &mut Tables) {
        for (&id, queue) in &self.poller.queues {
            tables.forget_queue(self.number, id);
            self.poller
                .work
                .queue(id)
                .into_iter()
                .for_each(|tracker| tracker.watch_from(queue.written()));
        }
    }

    /// The probe on `hsa_queue_destroy` read its last indexes.
    pub fn destroyed(&mut self, [id, write_index, read_index]: [u64; 3], time_ns: u64) {
        let Some((queue, tracker)) =
            self.poller.queues.get_mut(&id).zip(self.poller.work.queue(id))
        else {
            return;
        };
        if queue.believes(write_index, read_index, time_ns) {
            queue.tell_progress(tracker, time_ns);
            tracker.read_by(read_index, time_ns);
            queue.is_end_seen = true;
        }
    }

    /// The buffer was full. The kernel's map still knows of every queue that was rung.
    pub fn lost_doorbells(
        &mut self,
        until_ns: u64,
        tables: &Tables,
        machine: &Machine,
        out: &mut Vec<Record>,
    ) {
        self.poller.work.note_lost_doorbells(until_ns);
        for (key, state) in tables.queues() {
            if key.process != u64::from(self.number) {
                continue;
            }
            if self.is_new_to_us(key.id) {
                self.add_probed(key.id, &state, (state.cursor, state.cursor), machine, out);
            }
            if let Some(tracker) = self.poller.work.queue(key.id) {
                tracker.walked(0, [state.lost_barriers, state.lost_others]);
            }
        }
    }

    /// The first half of a poll.
    pub fn look(&mut self, sample: Option<SampleTime>, out: &mut Vec<Record>) -> Backlog {
        for (gpu_id, log) in &mut self.logs {
            log.iter_mut().for_each(|log| log.drain(|stamp| self.logged.push((*gpu_id, stamp))));
        }
        self.poller.look(sample, out)
    }

    /// The second half of a poll. Gives whether a queue has gone.
    pub fn catch_up(
        &mut self,
        now_ns: u64,
        machine: &Machine,
        mut tables: Option<&mut Tables>,
        out: &mut Vec<Record>,
    ) -> bool {
        self.poller.catch_up(machine, out);
        self.apply_logs(machine);
        let gone = self.poller.gone();
        gone.iter().for_each(|&id| self.end_queue(id, false, now_ns, tables.as_deref_mut(), out));
        !gone.is_empty()
    }

    /// Applies the stamps that the look took. Their packets have all been seen by now.
    fn apply_logs(&mut self, machine: &Machine) {
        let Poller { queues, work, .. } = &mut self.poller;
        for (gpu_id, stamp) in self.logged.drain(..) {
            let is_its_queue = |queue: &Followed| {
                queue.gpu_id == Some(gpu_id)
                    && (queue.doorbell & 4095) >> 2 == u64::from(stamp.doorbell & 1023)
            };
            let tracker = queues
                .iter()
                .find(|(_, queue)| is_its_queue(queue))
                .and_then(|(&id, _)| work.queue(id));
            if let Some((tracker, time_ns)) = tracker.zip(machine.to_host_ns(gpu_id, stamp.ticks)) {
                tracker.logged(stamp.index_low, stamp.is_end, time_ns);
            }
        }
    }

    fn end_queue(
        &mut self,
        id: u64,
        is_detach: bool,
        now_ns: u64,
        tables: Option<&mut Tables>,
        out: &mut Vec<Record>,
    ) {
        if let Some(tables) = tables {
            let is_sound = self.poller.queues.get(&id).is_some_and(|queue| !queue.is_broken);
            if let Some((tracker, state)) =
                self.poller.work.queue(id).zip(tables.queue(self.number, id)).filter(|_| is_sound)
            {
                // While the process runs, its cursor goes on past the end of the trace.
                tracker.walked(
                    if is_detach { 0 } else { state.cursor },
                    [state.lost_barriers, state.lost_others],
                );
            }
            tables.forget_queue(self.number, id);
        }
        self.poller.end_queue(id, is_detach, now_ns, out);
    }

    pub fn settle(&mut self, now_ns: u64, announce_ns: u64, out: &mut Vec<Record>) {
        let pace = Pace { now_ns, announce_ns, expects_doorbells: self.poller.sees_doorbells };
        self.poller.work.settle(pace, out);
    }

    /// Once a second.
    pub fn tidy(&mut self, now_ns: u64, machine: &Machine, out: &mut Vec<Record>) {
        let poller = &mut self.poller;
        // A long kernel's start needs a reading of the clock from about then.
        let busy = poller.queues.values().filter(|queue| queue.is_profiled && queue.has_work());
        busy.filter_map(|queue| queue.gpu_id).for_each(|gpu_id| machine.expect_stamps(gpu_id));
        if let Some(target) = &poller.target {
            poller.code.prune(target, &mut poller.names);
        }
        poller.report_missed_queues(now_ns, false, out);
    }

    pub fn end(
        &mut self,
        is_detach: bool,
        now_ns: u64,
        machine: &Machine,
        mut tables: Option<&mut Tables>,
        out: &mut Vec<Record>,
    ) {
        self.apply_logs(machine);
        while let Some(&id) = self.poller.queues.keys().next() {
            self.end_queue(id, is_detach, now_ns, tables.as_deref_mut(), out);
        }
        self.poller.report_missed_queues(now_ns, true, out);
        self.poller.names.finish(out);
    }
}
