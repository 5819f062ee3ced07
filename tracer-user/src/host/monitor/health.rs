//! The thread that reads the GPUs' gauges and events, and notices a change of their topology.

use std::{
    os::fd::BorrowedFd,
    path::Path,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use hsatrace_trace::{
    Agent, Loss, Record,
    gaps::{CoverageKind, LossKind},
};

use super::{
    Event, Options, Subject, Urgency,
    requests::{Receiver, Wake},
    vram::Accounts,
};
use crate::host::{self, clock::now_ns, gauges, smi, topology, usage};

/// The driver keeps only a few events, so they are read often.
const EVENTS_EVERY: Duration = Duration::from_millis(50);
const GAUGES_EVERY: Duration = Duration::from_secs(1);

pub struct Watch<'a> {
    pub root: &'a Path,
    pub gpus: Vec<Agent>,
    /// That of the topology which `gpus` are of.
    pub generation: Option<u64>,
    pub options: &'a Options,
}

impl Watch<'_> {
    /// Sends to `opened` once the devices are open. It returns when `requests` is closed, or with true
    /// when GPUs have been partitioned, added or removed.
    pub fn run(self, opened: mpsc::Sender<()>, requests: &Receiver) -> bool {
        // Our streams keep such a GPU from being partitioned, so they are open only while another
        // process does that anyway.
        let may_be_partitioned =
            self.gpus.iter().any(|gpu| topology::can_be_partitioned(self.root, gpu));
        let (mut events, mut is_listening, mut gauges_at) = (None, None, Instant::now());
        let (mut opened, mut last_cause, mut accounts) = (Some(&opened), None, Accounts::default());
        let mut wake = Wake::Timeout;
        loop {
            let may_listen =
                self.options.wants_health && (!may_be_partitioned || usage::is_in_use(self.root));
            let are_gauges_due = Instant::now() >= gauges_at;
            if (are_gauges_due || is_listening != Some(may_listen))
                && topology::generation(self.root).is_some_and(|now| Some(now) != self.generation)
            {
                return true;
            }
            let is_retried =
                self.options.is_lasting && are_gauges_due && may_listen && events.is_none();
            if self.options.wants_health && (is_listening != Some(may_listen) || is_retried) {
                events = self.listen(may_listen, may_be_partitioned, &mut last_cause);
            }
            is_listening = Some(may_listen);
            if are_gauges_due {
                gauges_at = Instant::now() + GAUGES_EVERY * self.options.slower;
                if self.options.wants_health && !self.send_gauges() && opened.is_some() {
                    self.cover(CoverageKind::GpuSample, false, "the driver has no gauges in sysfs");
                }
                self.options.wants_health.then(|| accounts.want(Urgency::Soon));
            }
            accounts.read_if_due(self.root, &self.gpus, self.options);
            opened.take().inspect(|opened| _ = opened.send(()));
            let rest = if self.options.wants_health { EVENTS_EVERY } else { GAUGES_EVERY };
            // A process soon ends after its fault. A storm of them is read at the usual pace.
            let awaited = events.iter().filter(|_| !matches!(wake, Wake::Event));
            let faults = Vec::from_iter(awaited.flat_map(smi::Events::fault_streams));
            wake = self.rest(rest * self.options.slower, requests, &faults, &mut accounts);
            events.iter_mut().for_each(|events| self.send_events(events));
            if let Wake::Closed = wake {
                if self.options.is_lasting {
                    self.cover(CoverageKind::GpuEvent, false, "the devices were closed");
                }
                return false;
            }
        }
    }

    /// Reads only the accounts until the time is over, a request is urgent or one of `faults` can be
    /// read.
    fn rest(
        &self,
        time: Duration,
        requests: &Receiver,
        faults: &[BorrowedFd],
        accounts: &mut Accounts,
    ) -> Wake {
        let end = Instant::now() + time;
        loop {
            let until = accounts.due_at().map_or(end, |at| at.min(end));
            let wake = requests.wait(faults, until.saturating_duration_since(Instant::now()));
            match wake {
                Wake::Event | Wake::Closed => return wake,
                Wake::Request(urgency) if self.options.wants_health => accounts.want(urgency),
                _ => {}
            }
            accounts.read_if_due(self.root, &self.gpus, self.options);
            if matches!(wake, Wake::Request(Urgency::Now)) || Instant::now() >= end {
                return wake;
            }
        }
    }

    fn cover(&self, what: CoverageKind, covered: bool, cause: &str) {
        log::debug!("{cause}");
        let coverage = what.record(None, now_ns(), covered, cause);
        (self.options.send)(Event::Record(Record::Coverage(coverage)));
    }

    fn listen(
        &self,
        may_listen: bool,
        may_be_partitioned: bool,
        last_cause: &mut Option<String>,
    ) -> Option<smi::Events> {
        let events =
            may_listen.then(|| smi::Events::open(self.root, &self.gpus, may_be_partitioned));
        let covered =
            matches!(events, Some(Ok(_))) && host::has_privileges() && host::has_host_pids();
        let cause = match &events {
            None => "no process uses a GPU, so they are left free to be partitioned".into(),
            Some(Err(error)) => format!("the driver's stream of events cannot be opened: {error}"),
            Some(_) if covered => "a process uses a GPU".into(),
            Some(_) => {
                "a process's faults, evictions and migrations need root, and the host's pids".into()
            }
        };
        let before = last_cause.replace(cause.clone());
        if before.as_ref() != Some(&cause)
            && (before.is_some() || !covered || self.options.is_lasting)
        {
            if self.options.is_lasting && may_listen && !covered {
                log::warn!("GPU faults and resets are not seen: {cause}");
            }
            self.cover(CoverageKind::GpuEvent, covered, &cause);
        }
        events?.ok()
    }

    /// Gives whether any GPU has them.
    fn send_gauges(&self) -> bool {
        let mut has_any = false;
        for sample in self.gpus.iter().filter_map(|gpu| gauges::sample(self.root, gpu)) {
            (self.options.send)(Event::Record(Record::GpuSample(sample)));
            has_any = true;
        }
        has_any
    }

    fn send_events(&self, events: &mut smi::Events) {
        let mut clients: Option<Arc<[_]>> = None;
        for (task, event) in events.read() {
            let subject = match task {
                None => Subject::Nobody,
                // In a pid namespace, the driver's number for a process may be ours for another.
                Some(_) if !host::has_host_pids() => continue,
                Some(smi::Task::OnHost(pid)) => Subject::HostPid(pid),
                Some(smi::Task::Numbered(pid)) => {
                    let list = || Arc::from(usage::clients(self.root));
                    Subject::AnyPid(pid, clients.get_or_insert_with(list).clone())
                }
            };
            (self.options.send)(Event::Gpu(subject, event));
        }
        for gpu_id in events.take_overflowed() {
            let cause = format!("the driver's buffer for GPU {gpu_id} was full");
            let loss = Loss { end_ns: Some(now_ns()), ..LossKind::GpuEvent.because(cause) };
            (self.options.send)(Event::Record(Record::Loss(loss)));
        }
    }
}
