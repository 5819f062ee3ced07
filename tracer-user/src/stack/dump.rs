//! The stacks of a process that has died, from what BPF copied of it.

use hsatrace_trace::Frame;
use tracer_common::wire::{Death, Delivery, StackStart};

use super::{MAX_FRAMES, Profiler, Registers, native::Guess};
use crate::process::{Dump, Memory};

#[derive(Default)]
pub struct LastStacks {
    /// The dying thread's, and whether some are missing.
    pub frames: Vec<Frame>,
    pub cut: bool,
    /// The main thread's Python frames, if that is another.
    pub main_frames: Vec<Frame>,
}

/// The delivery that began the crash. A handler such as Python's `faulthandler` prints something,
/// and then raises a signal itself.
pub fn first_delivery(dump: &Dump) -> Delivery {
    let Death { fatal, handled, .. } = dump.death;
    // While a handler runs, its stack holds the registers to go back to.
    let [then, now] =
        [handled, fatal].map(|it| [it.registers.sp, it.registers.ip].map(u64::to_le_bytes));
    let stack = dump.bytes_from(fatal.registers.sp & !7).unwrap_or_default();
    let is_in_handler = stack.as_chunks().0.windows(2).any(|words| words == then);
    // The signal is blocked in its handler, so it comes on the return, or to another thread.
    let is_passed_on =
        then == now || dump.is_from_another_thread() && handled.signal == fatal.signal;
    if handled.signal != 0 && (is_in_handler || is_passed_on) { handled } else { fatal }
}

impl Profiler<'_> {
    pub fn of_dump(&mut self, dump: &Dump) -> LastStacks {
        let Delivery { registers: StackStart { ip, sp, bp }, datum, tid, .. } =
            first_delivery(dump);
        let mut registers = Registers { ip, sp, bp: Some(bp), is_return_address: false };
        // A call through a bad pointer faults at its target, with the return address on top.
        if let Some(caller) =
            dump.read(sp).filter(|_| datum == ip && self.unwinder.find(ip).is_none())
        {
            registers = Registers { ip: caller, sp: sp + 8, is_return_address: true, ..registers };
        }
        let walk = self.unwinder.follow(registers, dump, MAX_FRAMES, Guess::Never);
        let Death { fatal, handled, states, .. } = dump.death;
        let state_of = |tid| {
            [fatal.tid, handled.tid]
                .iter()
                .position(|&it| it == tid)
                .map_or(states[2], |place| states[place])
        };
        let main = Some(self.target.pid).filter(|&pid| pid != tid).map_or(0, state_of);
        let [own, main] = [state_of(tid), main].map(|state| {
            self.python.as_ref().map(|python| python.dumped(dump, state)).unwrap_or_default()
        });
        let joined = self.join(&walk, &own);
        let (frames, cut) = self.frames(&joined);
        // That thread may have run on while it was copied.
        let main_calls = main.calls.iter().filter(|_| !main.is_broken);
        LastStacks { frames, cut, main_frames: main_calls.map(|it| it.call.frame()).collect() }
    }
}
