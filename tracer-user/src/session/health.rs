//! The thread that reads the GPUs' gauges and events, and notices a change of their topology.

use std::{
    path::PathBuf,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use hsatrace_trace::{Agent, Coverage, Loss, Record};

use super::{
    event_owner::Named,
    inbox::{Message, Sender},
};
use crate::host::{self, clock::now_ns, gauges, smi, topology, usage};

/// The driver keeps only a few events, so they are read often.
const EVENTS_EVERY: Duration = Duration::from_millis(50);
const GAUGES_EVERY: Duration = Duration::from_secs(1);

pub struct Watch {
    pub root: PathBuf,
    pub gpus: Vec<Agent>,
    /// That of the topology which `gpus` are of.
    pub generation: Option<u64>,
    pub wants_health: bool,
    /// How many times less often than usual everything is read.
    pub slower: u32,
    /// Whether to try the events again until they can be read, and to tell of every change.
    pub is_lasting: bool,
    pub inbox: Sender,
}

impl Watch {
    /// Sends to `opened` once the devices are open, and returns when `ended` is closed.
    pub fn run(self, opened: &mpsc::Sender<()>, ended: &mpsc::Receiver<()>) {
        // Our streams keep such a GPU from being partitioned, so they are open only while another
        // process does that anyway.
        let may_be_partitioned =
            self.gpus.iter().any(|gpu| topology::can_be_partitioned(&self.root, gpu));
        let (mut events, mut is_listening, mut gauges_at) = (None, None, Instant::now());
        let (mut opened, mut told) = (Some(opened), None);
        loop {
            let may_listen =
                self.wants_health && (!may_be_partitioned || usage::is_in_use(&self.root));
            let are_gauges_due = Instant::now() >= gauges_at;
            if (are_gauges_due || is_listening != Some(may_listen))
                && topology::generation(&self.root).is_some_and(|now| Some(now) != self.generation)
            {
                self.inbox.send(Message::NewTopology);
                return;
            }
            let is_retried = self.is_lasting && are_gauges_due && may_listen && events.is_none();
            if self.wants_health && (is_listening != Some(may_listen) || is_retried) {
                events = self.listen(may_listen, may_be_partitioned, &mut told);
            }
            is_listening = Some(may_listen);
            if are_gauges_due {
                gauges_at = Instant::now() + GAUGES_EVERY * self.slower;
                if self.wants_health && !self.pass_on_gauges() && opened.is_some() {
                    self.cover("gpu_sample", false, "the driver has no gauges in sysfs".into());
                }
            }
            opened.take().inspect(|opened| _ = opened.send(()));
            let rest = if self.wants_health { EVENTS_EVERY } else { GAUGES_EVERY };
            let has_ended =
                ended.recv_timeout(rest * self.slower) != Err(mpsc::RecvTimeoutError::Timeout);
            events.iter_mut().for_each(|events| self.pass_on_events(events));
            if has_ended {
                if self.is_lasting {
                    self.cover("gpu_event", false, "the devices were closed".into());
                }
                return;
            }
        }
    }

    fn cover(&self, what: &str, covered: bool, cause: String) {
        log::debug!("{cause}");
        let coverage =
            Coverage { owner: None, time_ns: now_ns(), what: what.into(), covered, cause };
        self.inbox.send(Message::Record(Record::Coverage(coverage)));
    }

    fn listen(
        &self,
        may_listen: bool,
        may_be_partitioned: bool,
        told: &mut Option<String>,
    ) -> Option<smi::Events> {
        let events =
            may_listen.then(|| smi::Events::open(&self.root, &self.gpus, may_be_partitioned));
        let (covered, cause) = match &events {
            None => {
                (false, "no process uses a GPU, so they are left free to be partitioned".into())
            }
            Some(Err(error)) => {
                (false, format!("the driver's stream of events cannot be opened: {error}"))
            }
            Some(_) if crate::host::has_privileges() && host::has_host_pids() => {
                (true, "a process uses a GPU".into())
            }
            Some(_) => (
                false,
                "a process's faults, evictions and migrations need root, and the host's pids"
                    .into(),
            ),
        };
        let before = told.replace(cause.clone());
        if before.as_ref() != Some(&cause) && (before.is_some() || !covered || self.is_lasting) {
            if self.is_lasting && may_listen && !covered {
                log::warn!("GPU faults and resets are not seen: {cause}");
            }
            self.cover("gpu_event", covered, cause);
        }
        events?.ok()
    }

    /// Gives whether any GPU has them.
    fn pass_on_gauges(&self) -> bool {
        let mut has_any = false;
        for sample in self.gpus.iter().filter_map(|gpu| gauges::sample(&self.root, gpu)) {
            self.inbox.send(Message::Record(Record::GpuSample(sample)));
            has_any = true;
        }
        has_any
    }

    fn pass_on_events(&self, events: &mut smi::Events) {
        let mut clients: Option<Arc<[_]>> = None;
        for (task, event) in events.read() {
            let named = match task {
                None => Named::Nobody,
                // In a pid namespace, the driver's number for a process may be ours for another.
                Some(_) if !host::has_host_pids() => continue,
                Some(smi::Task::OnHost(pid)) => Named::HostPid(pid),
                Some(smi::Task::Numbered(pid)) => {
                    let list = || Arc::from(usage::clients(&self.root));
                    Named::AnyPid(pid, clients.get_or_insert_with(list).clone())
                }
            };
            self.inbox.send(Message::GpuEvent(named, event));
        }
        for gpu_id in events.take_overflowed() {
            let cause = format!("the driver's buffer for GPU {gpu_id} was full");
            let loss =
                Loss { end_ns: Some(now_ns()), what: "gpu_event".into(), cause, ..Loss::default() };
            self.inbox.send(Message::Record(Record::Loss(loss)));
        }
    }
}
