//! `profile`: a thread that places and removes the probe on one program's doorbells, so that it
//! costs the program under 1% at any rate of launches.

mod budget;
mod hunt;

use std::{
    io,
    sync::{Arc, mpsc},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use budget::{Budget, Plan, Tick};
use hunt::{Hunter, Sight};
use parking_lot::Mutex;
use tracer_common::maps::Window;

use super::queues;
use crate::{
    host::{clock::now_ns, spawn},
    probe::{Attacher, Attachment, Link, TargetMaps},
    process::{Program, Target},
};

const TICK: Duration = Duration::from_millis(4);
/// The mean time from one window to the next. To place a probe, Linux briefly locks the mappings of
/// every process that has the library, so it is not done oftener.
const CYCLE: Duration = Duration::from_millis(60);
/// Removing a probe ends with a wait of tens of milliseconds, which this many may be in at once.
const MAX_CLOSING: usize = 3;

/// Dropping it removes the probe.
pub struct Windows {
    stop: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

pub struct Sampling {
    pub program: Arc<Program>,
    pub target: Arc<Target>,
    pub attacher: Arc<Attacher>,
    pub attachment: Attachment,
    pub maps: TargetMaps,
    /// The most that any program has paid, as a percentage of one thread's time.
    pub worst_percent: Arc<Mutex<Option<f64>>>,
}

/// The probe, and what BPF has been told.
#[derive(Default)]
struct Probe {
    link: Option<Link>,
    window: Window,
    count: u64,
    closing: Vec<JoinHandle<()>>,
}

impl Windows {
    /// The first window is open when this returns.
    pub fn start(sampling: Sampling) -> io::Result<Self> {
        let (mut probe, (stop, stopped)) = (Probe::default(), mpsc::channel());
        probe.open(&sampling, Plan::EVERYTHING, None)?;
        let thread = spawn("windows", move || {
            if let Err(error) = sampling.run(&mut probe, &stopped)
                && !sampling.target.has_lost_memory()
            {
                log::warn!("pid {}: no more launches can be sampled: {error}", sampling.target.pid);
            }
            probe.close();
            probe.closing.into_iter().for_each(|thread| _ = thread.join());
        })?;
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Probe {
    fn open(&mut self, of: &Sampling, plan: Plan, wanted: Option<u64>) -> io::Result<()> {
        let window = Window {
            since_ns: if self.link.is_some() { self.window.since_ns } else { now_ns() },
            wanted: wanted.unwrap_or(0),
            one_in: plan.one_in,
            weight: (1000.0 / plan.duty) as u32,
        };
        if std::mem::replace(&mut self.window, window) != window {
            of.maps.set_window(of.program.number, window)?;
        }
        if self.link.is_none() {
            self.count += 1;
            self.link = Some(of.attacher.open_window(&of.attachment, self.count)?);
        }
        Ok(())
    }

    fn close(&mut self) {
        let Some(link) = self.link.take() else { return };
        // If there is no thread to be had, the link is dropped here.
        self.closing.extend(spawn("closer", move || drop(link)));
        if self.closing.len() > MAX_CLOSING {
            let _ = self.closing.remove(0).join();
        }
    }
}

impl Sampling {
    fn run(&self, probe: &mut Probe, stopped: &mpsc::Receiver<()>) -> io::Result<()> {
        let (mut budget, mut hunter, mut plan) =
            (Budget::default(), Hunter::default(), Plan::EVERYTHING);
        // Whether it is the turn of a window, and until when that holds.
        let (mut is_on, mut until) = (true, Instant::now());
        let (mut ticked, mut counted) = (Instant::now(), 0);
        let result = loop {
            let wait = until.saturating_duration_since(Instant::now()).min(TICK);
            if stopped.recv_timeout(wait) == Err(mpsc::RecvTimeoutError::Disconnected) {
                break Ok(());
            }
            let Some(spent) = self.maps.spent(self.program.number) else { break Ok(()) };
            let now = Instant::now();
            if now - ticked >= TICK {
                budget.add(Tick {
                    ns: (now - std::mem::replace(&mut ticked, now)).as_nanos() as f64,
                    packets: hunter.see(&self.sights()) as f64,
                    is_open: probe.link.is_some(),
                    is_new: std::mem::replace(&mut counted, probe.count) != probe.count,
                    spent,
                    trap_ns: self.attacher.doorbell_ns(&self.attachment),
                });
            }
            let is_turn = now >= until;
            if is_turn {
                // A window and the pause before it have one plan.
                plan = if is_on { budget.plan() } else { plan };
                is_on = !is_on || plan.duty == 1.0;
            }
            let may_hunt = budget.allows_hunting() && plan != Plan::EVERYTHING;
            let wanted = may_hunt
                .then(|| hunter.wanted(|queue, index| self.is_sampled(queue, index)))
                .flatten();
            if wanted.is_none() && (!is_on || budget.is_overdrawn()) {
                probe.close();
            } else if let Err(error) = probe.open(self, plan, wanted) {
                break Err(error);
            }
            if is_turn {
                // Pauses of random length keep the windows from falling into step with the program.
                let share = if is_on {
                    plan.duty
                } else {
                    (1.0 - plan.duty) * (0.25 + 1.5 * fastrand::f64())
                };
                until = Instant::now() + CYCLE.mul_f64(share);
            }
        };
        let mut worst = self.worst_percent.lock();
        *worst = Some(budget.percent().max(worst.unwrap_or(0.0)));
        result
    }

    fn sights(&self) -> Vec<Sight> {
        let sight = |it: queues::Reading| {
            let front = it.front(&*self.target).filter(|(_, packet)| packet.has_kernel());
            let front = front.map(|(index, packet)| (index, packet.kernel_object));
            Sight { queue: it.head.id, write_index: it.head.write_index, front }
        };
        queues::read(&self.program, &self.target).into_iter().map(sight).collect()
    }

    fn is_sampled(&self, queue: u64, index: u64) -> bool {
        self.program.sampled.lock().iter().any(|it| it.0 == queue && it.1.contains(&index))
    }
}
