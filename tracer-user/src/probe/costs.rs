//! What a session knows of its own cost.

use std::sync::{Arc, OnceLock};

use super::Attacher;
use crate::{
    catalog::Traps,
    correlate::{Estimate, Overhead, Span},
    discover::Tracee,
    host::{self, clock::now_ns},
};

const REVIEW_NS: u64 = 100_000_000;

#[derive(Default)]
pub struct Costs {
    /// Of one trap, once that has been measured.
    trap_ns: Arc<OnceLock<Traps<f64>>>,
    reviewed_ns: u64,
    /// The worst of the processes that have ended.
    pub estimate: Option<Estimate>,
}

impl Costs {
    /// Measures a trap, on a thread of its own.
    pub fn calibrate(&mut self, attacher: Arc<Attacher>) {
        self.reviewed_ns = now_ns();
        self.trap_ns = attacher.trap_ns.clone();
        let calibrate = move || {
            let done = |measured| _ = attacher.trap_ns.set(measured);
            if let Err(error) = attacher.calibrate(done) {
                log::warn!("the overhead cannot be estimated, nor limited: {error}");
            }
        };
        let _ = host::spawn("calibrate", calibrate);
    }

    pub fn trap_ns(&self) -> Option<Traps<f64>> {
        self.trap_ns.get().copied()
    }

    pub fn end_thread(&self, tracee: &mut Tracee, tid: u32) {
        let (window_ns, trap_ns) = (now_ns() - self.reviewed_ns, self.trap_ns());
        tracee.correlator.calls.end_thread(tid, &mut tracee.out);
        tracee.correlator.shedding.overhead.end_thread(tid, window_ns, trap_ns.unwrap_or_default());
    }

    /// The time since the last review, if the next is due.
    pub fn begin_review(&mut self, end_ns: u64) -> Option<(Span, Traps<f64>)> {
        let trap_ns = self.trap_ns().filter(|_| end_ns >= self.reviewed_ns + REVIEW_NS)?;
        Some((Span { start_ns: std::mem::replace(&mut self.reviewed_ns, end_ns), end_ns }, trap_ns))
    }

    pub fn end_process(&mut self, overhead: &mut Overhead) {
        self.trap_ns().map(|trap_ns| overhead.review(now_ns() - self.reviewed_ns, trap_ns));
        self.estimate = Estimate::worst(overhead.estimate().into_iter().chain(self.estimate));
    }
}
