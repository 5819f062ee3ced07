//! `profile`: a thread that places and removes the probe on one program's doorbells, so that it
//! keeps to its budget at any rate of launches.

mod budget;
mod hunt;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc,
    },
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
/// every process that has the library, so it is not done oftener. Past two programs, they share that.
const CYCLE: Duration = Duration::from_millis(200);
/// Removing a probe ends with a wait of tens of milliseconds, which this many may be in at once.
const MAX_CLOSING: usize = 3;

/// A process may have a wheel's ROCr beside the system's.
const MAX_LIBRARIES: usize = 4;

/// How many programs are being sampled.
static PROGRAMS: AtomicU32 = AtomicU32::new(0);

/// Dropping it removes the probe.
pub struct Windows {
    attachments: Arc<Mutex<Vec<Attachment>>>,
    stop: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

pub struct Sampling {
    pub program: Arc<Program>,
    pub target: Arc<Target>,
    pub attacher: Arc<Attacher>,
    pub attachments: Arc<Mutex<Vec<Attachment>>>,
    pub maps: TargetMaps,
    /// The most that any program has paid, as a percentage of one thread's time.
    pub worst_percent: Arc<Mutex<Option<f64>>>,
}

/// The probe, and what BPF has been told.
#[derive(Default)]
struct Probe {
    /// One for each library, while a window is open.
    links: Vec<Link>,
    window: Window,
    count: u64,
    closing: Vec<JoinHandle<()>>,
}

impl Windows {
    /// The first window is open when this returns.
    pub fn start(sampling: Sampling) -> io::Result<Self> {
        let (mut probe, (stop, stopped)) = (Probe::default(), mpsc::channel());
        probe.open(&sampling, Plan::EVERYTHING, None)?;
        let attachments = sampling.attachments.clone();
        let thread = spawn("windows", move || {
            PROGRAMS.fetch_add(1, Relaxed);
            let result = sampling.run(&mut probe, &stopped);
            PROGRAMS.fetch_sub(1, Relaxed);
            if let Err(error) = result
                && !sampling.target.has_lost_memory()
            {
                log::warn!("pid {}: no more launches can be sampled: {error}", sampling.target.pid);
            }
            probe.close();
            probe.closing.into_iter().for_each(|thread| _ = thread.join());
        })?;
        Ok(Self { attachments, stop: Some(stop), thread: Some(thread) })
    }

    /// Samples the doorbells of one more library.
    pub fn add(&self, attachment: Attachment) -> io::Result<()> {
        let mut all = self.attachments.lock();
        if all.len() == MAX_LIBRARIES {
            return Err(io::Error::other("the process has too many copies of ROCr"));
        }
        all.push(attachment);
        Ok(())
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
            since_ns: if self.links.is_empty() { now_ns() } else { self.window.since_ns },
            wanted: wanted.unwrap_or(0),
            one_in: plan.one_in,
            weight: (1000.0 / plan.duty) as u32,
        };
        if std::mem::replace(&mut self.window, window) != window {
            of.maps.set_window(of.program.number, window)?;
        }
        self.count += u64::from(self.links.is_empty());
        for attachment in &of.attachments.lock()[self.links.len()..] {
            self.links.push(of.attacher.open_window(attachment, self.count)?);
        }
        Ok(())
    }

    fn close(&mut self) {
        let links = std::mem::take(&mut self.links);
        if links.is_empty() {
            return;
        }
        // If there is no thread to be had, they are dropped here.
        self.closing.extend(spawn("closer", move || drop(links)));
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
                    is_open: !probe.links.is_empty(),
                    is_new: std::mem::replace(&mut counted, probe.count) != probe.count,
                    spent,
                    trap_ns: self.attacher.doorbell_ns(&self.attachments.lock()[0]),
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
                until = Instant::now() + CYCLE.mul_f64(share) * PROGRAMS.load(Relaxed).div_ceil(2);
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
