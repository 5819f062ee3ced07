//! The collector's thread: it polls, drains the rings, and hands records to the session.

use std::{
    num::NonZeroU64,
    os::fd::AsFd,
    sync::mpsc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use hsatrace_trace::{Coverage, End, Exit, Record};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    thread::set_current_timer_slack,
};
use smallvec::SmallVec;

use super::{
    Config, Outcome, Trace,
    driver::Driver,
    inbox::Inbox,
    kernel::Kernel,
    machine::Machine,
    openers::Openers,
    outlet::Outlet,
    pace::Pacer,
    roster::Roster,
    scout::Order,
    shedding::{Costs, REVIEW_NS},
    stacks::Stacks,
    traced::Traced,
};
use crate::{
    correlate::MILLISECOND,
    host::clock::{self, now_ns},
    probe::Mmaps,
};

/// Records are handed over when there are this many, or they have waited this long.
const BATCH_RECORDS: usize = 1024;
const BATCH_NS: u64 = 20 * MILLISECOND;
/// Every program that starts maps code several times, and what is always on takes those together.
const MMAPS_REST_NS: u64 = 25 * MILLISECOND;
const TIDY_NS: u64 = 1000 * MILLISECOND;
const CLOCK_NS: u64 = 10_000 * MILLISECOND;
const LAST_SEARCH_NS: u64 = 1000 * MILLISECOND;
/// How long the end waits for probes to be removed, where that is slow.
const QUICK_DETACH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Poll {
    /// While packets keep coming, it may only look, and leave them to a later poll.
    Usual,
    Whole,
    Last,
}

pub struct Collector {
    pub config: Config,
    pub inbox: Inbox,
    pub roster: Roster,
    pub machine: Machine,
    /// `None` without probes.
    pub kernel: Option<Kernel>,
    pub mmaps: Option<Mmaps>,
    pub stacks: Option<Stacks>,
    /// For targets that are chosen by a selector.
    pub finder: Option<mpsc::SyncSender<(u32, u64)>>,
    /// With `--selected-regions`.
    pub regions: Option<super::regions::Regions>,
    pub openers: Openers,
    pub driver: Driver,
    pub out: Vec<Record>,
    pub outlet: Outlet,
    pub pacer: Pacer,
    pub costs: Costs,
    pub start_ns: u64,
    /// Whether the session has been said to be attached.
    pub is_attached: bool,
    pub stop: Option<&'static str>,
    pub wants_flush: bool,
}

impl Collector {
    pub fn run(mut self) -> Outcome {
        // With slack, our timer fires with the target's own, and samples fall just before its launches.
        let _ = set_current_timer_slack(Some(NonZeroU64::MIN));
        let stop_ns = self.config.duration.map_or(u64::MAX, |duration| {
            now_ns().saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX))
        });
        // By these records the daemon knows that we are not held up.
        let clocks_ns = if self.config.policy.is_some() { TIDY_NS } else { CLOCK_NS };
        let (mut deliver_ns, mut tidy_ns, mut clock_ns) =
            (0, now_ns() + TIDY_NS, now_ns() + clocks_ns);
        let reason = loop {
            // A poll that is near delivers too, which saves a wake-up.
            let waiting_ns = if self.out.is_empty() { u64::MAX } else { deliver_ns + BATCH_NS };
            self.wait(self.pacer.next_poll_ns.min(stop_ns).min(waiting_ns));
            let now = now_ns();
            if let Some(reason) = self.stop.or((now >= stop_ns).then_some("duration")) {
                break reason;
            }
            if self.wants_flush || !self.roster.endings.is_empty() {
                self.step(Poll::Whole);
            } else if now >= self.pacer.next_poll_ns {
                self.step(Poll::Usual);
            }
            if now >= self.costs.reviewed_ns + REVIEW_NS {
                self.review_costs(now);
            }
            if now >= tidy_ns {
                for traced in self.roster.traced.values_mut() {
                    traced.queues.tidy(now, &self.machine, &mut self.out);
                    traced.follow_title(&mut self.out);
                }
                self.tidy_openers(false);
                tidy_ns = now + TIDY_NS;
            }
            if now >= clock_ns {
                self.out.push(Record::Clock(clock::pair()));
                clock_ns = now + clocks_ns;
            }
            if now >= deliver_ns || self.wants_flush || self.out.len() >= BATCH_RECORDS {
                self.deliver();
                deliver_ns = now + BATCH_NS;
            }
            if std::mem::take(&mut self.wants_flush) {
                self.outlet.flush();
            }
            if self.roster.traced.is_empty() && self.finder.is_none() {
                break "targets-exited";
            }
        };
        self.finish(reason)
    }

    /// Sleeps until then, or until something rare happens, and deals with that.
    pub fn wait(&mut self, until_ns: u64) {
        let rings = self.kernel.as_ref().map(|kernel| kernel.rings.as_fd());
        let rest_ns = Some(self.openers.mmaps_rest_ns).filter(|&ns| ns > 0 && ns > now_ns());
        let until_ns = until_ns.min(rest_ns.unwrap_or(u64::MAX));
        let (mmaps, opens) =
            (self.mmaps.as_ref().filter(|_| rest_ns.is_none()), self.driver.fanotify.as_ref());
        let sources =
            [Some(self.inbox.as_fd()), rings, mmaps.map(AsFd::as_fd), opens.map(AsFd::as_fd)];
        // Without BPF, each process's own descriptor tells of its exit.
        let targets: SmallVec<[_; 8]> = self
            .roster
            .live()
            .filter(|_| rings.is_none())
            .filter_map(|(number, traced)| Some((number, traced.target()?.clone())))
            .collect();
        let descriptors =
            sources.into_iter().flatten().chain(targets.iter().map(|(_, target)| target.as_fd()));
        let mut descriptors: SmallVec<[_; 16]> = descriptors
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
            .collect();
        let timeout = Timespec::try_from(Duration::from_nanos(until_ns.saturating_sub(now_ns())))
            .unwrap_or_default();
        if poll(&mut descriptors, Some(&timeout)).unwrap_or(0) == 0 {
            return;
        }
        let mut is_ready = descriptors.into_iter().map(|it| !it.revents().is_empty());
        let [_, _, has_mapped, has_opened] =
            sources.map(|source| source.is_some() && is_ready.next() == Some(true));
        let exited: Vec<_> =
            targets.iter().zip(is_ready).filter(|(_, is_ready)| *is_ready).collect();
        self.take_rare();
        if has_mapped && self.config.policy.is_some() {
            self.openers.mmaps_rest_ns = now_ns() + MMAPS_REST_NS;
        }
        if has_opened {
            self.take_opens();
        }
        if has_mapped {
            self.take_mappings();
        }
        for ((number, target), _) in exited {
            let number = self.roster.number_of(target.pid).unwrap_or(*number);
            self.roster.exited(target.pid, number, now_ns(), target.wait_status());
        }
        // After the exits, since a message may be of a pid's next process.
        for message in self.inbox.take() {
            self.receive(message);
        }
    }

    /// One poll, with all that the ring held before it. Gives the time up to which it has looked.
    fn step(&mut self, poll: Poll) -> u64 {
        let began_ns = now_ns();
        let sample = self.pacer.sample_at(began_ns);
        if sample.is_some() {
            self.note_stall(began_ns);
            self.pacer.last_sample_ns = began_ns;
        }
        let looks = self.roster.traced.values_mut().map(|it| it.look(sample, &mut self.out));
        let backlog = looks.max().unwrap_or_default();
        let horizon_ns = now_ns();
        if poll != Poll::Usual || !self.pacer.may_defer(backlog, horizon_ns) {
            self.pacer.caught_up(backlog, began_ns);
            if self.drain(horizon_ns, poll == Poll::Last) {
                self.catch_up(horizon_ns);
            }
        }
        self.pacer.plan(began_ns, self.roster.traced.values().map(|traced| &traced.queues.poller));
        horizon_ns
    }

    fn note_stall(&mut self, now_ns: u64) {
        if !self.pacer.has_stalled(now_ns) {
            return;
        }
        self.roster
            .traced
            .values_mut()
            .for_each(|traced| traced.queues.poller.interrupt_samples(&mut self.out));
        for (time_ns, covered, cause) in [
            (self.pacer.last_sample_ns, false, "the tracer was held up"),
            (now_ns, true, "the tracer ran again"),
        ] {
            self.out.push(Record::Coverage(Coverage {
                owner: None,
                time_ns,
                what: "queue_sample".into(),
                covered,
                cause: cause.into(),
            }));
        }
    }

    fn catch_up(&mut self, horizon_ns: u64) {
        let mut searchers = Vec::new();
        for traced in self.roster.traced.values_mut() {
            let tables = self.kernel.as_mut().map(|kernel| &mut kernel.tables);
            if traced.queues.catch_up(horizon_ns, &self.machine, tables, &mut self.out) {
                searchers.push(traced.owner().pid);
            }
            traced.poll_effects(horizon_ns, &self.machine, &mut self.out);
        }
        searchers.into_iter().for_each(|pid| self.roster.order(pid, Order::SearchSoon));
        self.settle(horizon_ns);
        if !self.roster.endings.is_empty() && self.probes_everything() {
            self.take_mappings();
        }
        let is_over = |(number, exit): &mut (u32, Exit)| {
            let unwinding = self.stacks.as_mut().zip(self.roster.traced.get(number));
            exit.time_ns <= horizon_ns
                && !unwinding.is_some_and(|(stacks, traced)| stacks.is_busy(traced))
        };
        let ended: Vec<_> = self.roster.endings.extract_if(.., is_over).collect();
        ended
            .into_iter()
            .for_each(|(number, exit)| self.end_process(number, Some(exit), horizon_ns));
    }

    pub fn settle(&mut self, now_ns: u64) {
        let announce_ns = now_ns.saturating_sub(self.config.announce_after.as_nanos() as u64);
        self.roster
            .traced
            .values_mut()
            .for_each(|traced| traced.settle(now_ns, announce_ns, &mut self.out));
        if self.out.len() >= BATCH_RECORDS {
            self.deliver();
        }
    }

    fn end_process(&mut self, number: u32, exit: Option<Exit>, now_ns: u64) {
        let Some(mut traced) = self.roster.traced.remove(&number) else { return };
        self.costs.end_process(&mut traced.load);
        let (ended, mut tables) =
            (traced.candidate(), self.kernel.as_mut().map(|kernel| &mut kernel.tables));
        traced.end(exit, now_ns, &self.machine, tables.as_deref_mut(), &mut self.out);
        if let Some(tables) = tables {
            tables.forget_process(ended.owner.pid, number);
        }
        self.leave_root_of(ended, now_ns);
    }

    fn deliver(&mut self) {
        if let Some(stacks) = &mut self.stacks {
            stacks.complete(&mut self.out);
        }
        if let Some(regions) = &mut self.regions {
            regions.select(&mut self.out);
        }
        if !self.outlet.give(&mut self.out) {
            self.stop.get_or_insert("requested");
        }
    }

    /// Only a search tells of an unprobed queue, and the last one may be a while ago.
    fn search_once_more(&mut self) {
        let is_polled = |traced: &&mut Traced| {
            !traced.queues.poller.sees_doorbells && !traced.record.libraries.is_empty()
        };
        let mut pids = Vec::new();
        if self.config.has(Trace::Dispatch) {
            for traced in self.roster.traced.values_mut().filter(is_polled) {
                traced.is_ready = false;
                pids.push(traced.owner().pid);
            }
        }
        pids.iter().for_each(|&pid| self.roster.order(pid, Order::LastSearch));
        let is_awaited = |traced: &Traced| !traced.is_ready && pids.contains(&traced.owner().pid);
        let limit_ns = now_ns() + LAST_SEARCH_NS;
        while now_ns() < limit_ns && self.roster.live().any(|(_, traced)| is_awaited(traced)) {
            self.wait(self.pacer.next_poll_ns.min(limit_ns));
            self.step(Poll::Whole);
        }
        for traced in self.roster.traced.values_mut().filter(|traced| is_awaited(traced)) {
            let cause = "the last search for new queues did not finish";
            traced.cover(&["queue"], false, limit_ns - LAST_SEARCH_NS, cause, &mut self.out);
        }
    }

    fn finish(mut self, reason: &str) -> Outcome {
        self.search_once_more();
        self.tidy_openers(true);
        // A signal is read one poll after its packet is seen to have retired.
        self.step(Poll::Whole);
        let end_ns = self.step(Poll::Last);
        let counts = self.kernel.as_ref().map(Kernel::counts).unwrap_or_default();
        let scouts = self.roster.dismiss();
        self.stacks.iter_mut().for_each(Stacks::wait);
        let mut numbers: Vec<_> = self
            .roster
            .traced
            .iter()
            .map(|(&number, traced)| (traced.owner().process, number))
            .collect();
        numbers.sort_unstable();
        for (_, number) in numbers {
            let exit = self
                .roster
                .endings
                .iter()
                .find(|ending| ending.0 == number)
                .map(|ending| ending.1.clone());
            self.end_process(number, exit, end_ns);
        }
        let estimate = self.costs.estimate.or(self
            .costs
            .trap_ns()
            .and_then(|trap_ns| counts.estimate(trap_ns, end_ns - self.start_ns)));
        self.leave_gpus();
        self.out.extend([
            Record::Clock(clock::pair()),
            Record::End(End { time_ns: end_ns, reason: reason.into() }),
        ]);
        self.deliver();
        let has_probes = self.kernel.is_some();
        drop(self);
        if has_probes {
            await_detach(scouts);
        }
        Outcome { counts, estimate }
    }
}

/// A scout can be stuck on a file that never answers. The kernel removes its probes when we exit.
fn await_detach(scouts: Vec<JoinHandle<()>>) {
    let began = Instant::now();
    while !scouts.iter().all(JoinHandle::is_finished) && began.elapsed() < QUICK_DETACH {
        std::thread::sleep(Duration::from_millis(1));
    }
}
