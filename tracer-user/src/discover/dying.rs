//! Puts together the `death` record of a program that a signal kills.

use std::sync::Arc;

use hsatrace_trace::{Address, Death, Exit, Loss, Record, gaps::LossKind};
use tracer_common::wire::Delivery;

use super::{LAST_EVENTS_NS, Tracee};
use crate::{
    correlate::NAME_TIMEOUT_NS,
    process::Dump,
    stack::{LastStacks, first_delivery},
};

const SI_KERNEL: i32 = 0x80;

#[derive(Default)]
pub enum Dying {
    #[default]
    Not,
    /// Its dump is arriving. It is whole once it has a time.
    Dumping(Box<Dump>),
    /// The record lacks its queues. With true, it lacks its stacks too.
    Examining(Box<Death>, bool),
    Told,
}

impl Tracee {
    /// The dump that is arriving, unless one has already.
    pub fn dump(&mut self, now_ns: u64) -> Option<&mut Dump> {
        if let Dying::Not = self.dying {
            self.dying = Dying::Dumping(Box::default());
            self.correlator.dispatches.expect_dump(now_ns);
        }
        let Dying::Dumping(dump) = &mut self.dying else { return None };
        (dump.time_ns == 0).then_some(dump)
    }

    /// A whole dump from before `horizon_ns`. [`Self::examined`] must follow.
    pub fn take_dump(&mut self, horizon_ns: u64) -> Option<Arc<Dump>> {
        let Dying::Dumping(dump) = &mut self.dying else { return None };
        let mut dump = (1..=horizon_ns).contains(&dump.time_ns).then(|| std::mem::take(dump))?;
        let (owner, fatal, time_ns) = (self.owner(), dump.death.fatal, dump.time_ns);
        dump.ns_pid = self.record.ns_pid.unwrap_or(owner.pid);
        if dump.death.is_cut != 0 {
            let (start_ns, end_ns) = (Some(time_ns), Some(time_ns));
            let cause = "time or room ran out as a dying process was copied";
            self.lose(Loss { start_ns, end_ns, ..LossKind::Stack.because(cause) });
        }
        let mut death = Death { owner, time_ns, signal: fatal.signal as i32, ..Death::default() };
        let Delivery { signal, code, datum, registers, tid, time_ns: first_ns, .. } =
            first_delivery(&dump);
        let is_handled = first_ns != fatal.time_ns;
        if registers.sp != 0 && (is_handled || !dump.is_from_another_thread()) {
            let is_own = datum as u32 == dump.ns_pid;
            death.handler_ns = is_handled.then(|| fatal.time_ns.saturating_sub(first_ns));
            // A terminal sends SIGQUIT through the kernel.
            death.from_outside = Some(code <= 0 && !is_own || signal == libc::SIGQUIT as u32);
            let has_address = (1..SI_KERNEL).contains(&code) && signal != libc::SIGSYS as u32;
            (death.address, death.tid) = (has_address.then_some(Address(datum)), Some(tid));
            death.cut = true;
        }
        self.dying = Dying::Examining(Box::new(death), true);
        let dump = Arc::from(dump);
        self.program.target().map(|target| target.dump.set(Arc::clone(&dump)));
        Some(dump)
    }

    pub fn examined(&mut self, stacks: Option<LastStacks>) {
        if let Dying::Examining(death, lacks_stacks) = &mut self.dying {
            *lacks_stacks = false;
            let stacks = stacks.filter(|_| death.tid.is_some());
            let Some(LastStacks { frames, cut, main_frames }) = stacks else { return };
            (death.frames, death.cut, death.main_frames) = (frames, cut, main_frames);
        }
    }

    pub(super) fn is_being_examined(&self) -> bool {
        matches!(self.dying, Dying::Examining(_, true))
    }

    /// Emits the record of a crash without waiting for the exit, which a core dump can put off for
    /// minutes.
    pub(super) fn tell_crash(&mut self, now_ns: u64) {
        let Dying::Examining(death, lacks_stacks) = &self.dying else { return };
        let is_whole = !lacks_stacks
            && !self.correlator.dispatches.awaits_heads()
            && now_ns > death.time_ns + LAST_EVENTS_NS;
        if death.tid.is_some() && (is_whole || now_ns > death.time_ns + NAME_TIMEOUT_NS) {
            self.tell_death();
        }
    }

    /// Emits the record, if a signal has killed a user of the GPU and that has not been told.
    pub(super) fn tell_death(&mut self) {
        let mut death = match (std::mem::replace(&mut self.dying, Dying::Told), &self.exit) {
            (Dying::Examining(death, _), _) => death,
            (Dying::Not | Dying::Dumping(_), &Some(Exit { time_ns, signal: Some(signal), .. })) => {
                Box::new(Death { owner: self.owner(), time_ns, signal, ..Death::default() })
            }
            _ => return,
        };
        let is_by_sigkill = death.signal == libc::SIGKILL;
        death.oom_killed = if is_by_sigkill { self.is_oom_victim } else { Some(false) };
        death.queues = self.correlator.dispatches.last_looks();
        if self.has_rocm() || !death.queues.is_empty() {
            self.out.push(Record::Death(death));
        }
    }
}
