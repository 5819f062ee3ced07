//! Notices hangs, crashes and the driver's faults, and reports each in the log, in an event and
//! by a snapshot.

use std::collections::BTreeSet;

use hsatrace_analysis::{
    UNNAMED,
    activity::{Hang, Head},
};
use hsatrace_trace::{
    Exit, GpuEvent, Owner,
    text::{cut, duration, signal_name},
};
use serde_json::{Value, json};

use super::{
    account::Account,
    incidents::{CRASHES, Class, Incident},
    sinks::Sinks,
};
use crate::host::{
    clock::{now_ns, rfc3339},
    identity::{marked, workload},
};

/// As long as the alert in `deploy/alerts.yml` waits.
const LASTING_NS: u64 = 300_000_000_000;
/// The fields of a process's line that say whose an event is.
const OWNER_FIELDS: &str = "id pid uid user label container pod namespace pod_verified job job_verified \
                     job_step job_array job_het rank gpu_ids";

struct Alarm {
    /// `hang`, `crash`, `fault` or `reset`.
    cause: &'static str,
    class: Class,
    owner: Option<Owner>,
    gpu_id: Option<u32>,
    time_ns: u64,
    text: String,
}

impl Sinks {
    pub(super) fn note_death(&mut self, account: &Account, exit: &Exit) {
        // Linux's out-of-memory killer is as sudden as a fault.
        let is_crash = |signal: &i32| {
            account.has_had_queues && CRASHES.contains(signal)
                || account.had_work_in_flight && *signal == libc::SIGKILL
        };
        if let Some(signal) = exit.signal.filter(is_crash) {
            self.metrics.lock().crashes += 1;
            let text = format!("pid {} died of {}", exit.owner.pid, signal_name(signal));
            let (class, owner, time_ns) = (Class::Failure, Some(exit.owner), exit.time_ns);
            self.raise(&Alarm { cause: "crash", class, owner, gpu_id: None, time_ns, text });
        }
    }

    pub(super) fn note_gpu_event(&mut self, event: &GpuEvent) {
        if event.details.get("phase").is_some_and(|phase| phase == "end") {
            return;
        }
        let GpuEvent { owner, gpu_id, time_ns, .. } = *event;
        *self.metrics.lock().gpu_events.entry((gpu_id, event.event.clone())).or_default() += 1;
        if let Some(cause) = ["fault", "reset"].into_iter().find(|&cause| event.event == cause) {
            let whose = owner.map(|owner| format!("pid {}: ", owner.pid)).unwrap_or_default();
            let text = format!("{whose}GPU {gpu_id} reported a {cause}");
            let (class, gpu_id) = (Class::Failure, Some(gpu_id));
            self.raise(&Alarm { cause, class, owner, gpu_id, time_ns, text });
        }
    }

    pub(super) fn find_hangs(&mut self, now_ns: u64) {
        let (limit_ns, mut hangs) = (self.settings.watch.hang_after.as_nanos() as u64, Vec::new());
        for (&process, account) in &mut self.accounts.running {
            for (&gpu_id, gpu) in &mut account.gpus {
                let hang = account.tracker.hang(gpu_id, now_ns, limit_ns);
                match (hang, std::mem::replace(&mut gpu.is_hung, hang.is_some())) {
                    (Some(hang), false) => {
                        account.entry.hangs += 1;
                        hangs.push((process, gpu_id, hang, Class::Stall));
                    }
                    (Some(hang), true) if gpu.is_hang_unsaved && hang.length_ns >= LASTING_NS => {
                        hangs.push((process, gpu_id, hang, Class::LastingStall));
                    }
                    _ => {}
                }
            }
        }
        for (process, gpu_id, hang, class) in hangs {
            let account = &self.accounts.running[&process];
            let alarm = hang_alarm(account, gpu_id, hang, class, now_ns);
            let is_unsaved = if class == Class::Stall {
                self.metrics.lock().count_hang(account, gpu_id, now_ns);
                !self.raise(&alarm)
            } else {
                self.ask_for_snapshot(&alarm);
                false
            };
            let account = self.accounts.running.get_mut(&process);
            if let Some(gpu) = account.and_then(|account| account.gpus.get_mut(&gpu_id)) {
                gpu.is_hang_unsaved = is_unsaved;
            }
        }
    }

    /// Sends the alarm's event, and returns whether a snapshot will be saved.
    fn raise(&mut self, alarm: &Alarm) -> bool {
        self.exporter.send(alarm.cause, Some(&rfc3339(alarm.time_ns)), || self.attributes(alarm));
        self.ask_for_snapshot(alarm)
    }

    fn attributes(&self, alarm: &Alarm) -> Value {
        let entry = json!(alarm.owner.and_then(|owner| self.accounts.entry(owner.process)));
        let whose = OWNER_FIELDS.split(' ').map(|field| (field, entry[field].clone()));
        let mut about: Value = whose.collect();
        about["pid"] = json!(alarm.owner.map(|owner| owner.pid));
        (about["gpu_id"], about["text"]) = (json!(alarm.gpu_id), json!(alarm.text));
        // A reset is of no one process, and ends the work of all on its GPU.
        if let (None, Some(gpu_id)) = (alarm.owner, alarm.gpu_id) {
            let entries = self.accounts.running.values().map(|account| &account.entry);
            let users = entries.filter(|entry| entry.gpu_ids.contains(&gpu_id));
            let names = users.filter_map(|entry| workload(&entry.process).map(marked));
            about["workloads"] = json!(names.collect::<BTreeSet<_>>());
        }
        about
    }

    fn ask_for_snapshot(&mut self, alarm: &Alarm) -> bool {
        let entry = alarm.owner.and_then(|owner| self.accounts.entry(owner.process));
        let incident = Incident {
            cause: alarm.cause,
            class: alarm.class,
            pid: alarm.owner.map(|owner| owner.pid),
            uid: entry.and_then(|entry| entry.process.uid),
            workload: entry.and_then(|entry| workload(&entry.process)),
            time_ns: now_ns(),
        };
        let (hung, uid) = (incident.pid.filter(|_| alarm.class < Class::Failure), incident.uid);
        let is_saved = self.incidents.report(incident, &self.settings.recorder);
        if let Some(hung) = hung.filter(|_| is_saved) {
            // A job's ranks have one user. The verdict tells that user's jobs apart.
            let processes = self.accounts.running.values().map(|account| &account.entry.process);
            self.verdicts.ask(hung, processes.filter(|it| it.uid == uid));
        }
        if is_saved {
            log::info!("{}", alarm.text);
        } else {
            self.metrics.lock().count_snapshot("limited");
            log::info!("{} (no snapshot: snapshots_per_hour is used up)", alarm.text);
        }
        is_saved
    }
}

fn hang_alarm(account: &Account, gpu_id: u32, hang: Hang, class: Class, time_ns: u64) -> Alarm {
    let owner = account.entry.process.owner;
    let oldest = match account.tracker.head(hang.queue, hang.index) {
        (Head::Barrier, _) => "a barrier".into(),
        (_, UNNAMED) => "unknown".into(),
        (_, kernel) => cut(kernel, 200),
    };
    let stall = format!("no packet has retired on GPU {gpu_id} for {}", duration(hang.length_ns));
    let text = format!("pid {}: {stall}; oldest is {oldest}", owner.pid);
    Alarm { cause: "hang", class, owner: Some(owner), gpu_id: Some(gpu_id), time_ns, text }
}
