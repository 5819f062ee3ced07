//! Notices hangs, deaths and the driver's faults, and reports each in the logs, the metrics, an
//! event and a snapshot.

use std::collections::BTreeSet;

use hsatrace_analysis::{
    UNNAMED,
    activity::{Hang, Head},
};
use hsatrace_trace::{
    Death, Exit, GpuEvent, Incident, Owner,
    text::{cut, duration},
};
use serde_json::{Value, json};

use super::{
    account::Account,
    audit::{Entry, IncidentEntry},
    directory::INCIDENTS,
    fate::kernel_text,
    incidents::{Charge, Class},
    sinks::{Sinks, send_start_event},
};
use crate::host::{
    clock::{now_ns, rfc3339},
    identity::{marked, workload},
};

/// As long as the alert in `deploy/alerts.yml` waits.
const LASTING_NS: u64 = 300_000_000_000;
/// By this long after a fault, the process has died, or the record of its kernel has come.
const KERNEL_NS: u64 = 1_000_000_000;
/// A hang's event waits no longer than this for its line.
const LINE_NS: u64 = 3_000_000_000;
/// How many of a process's incidents its line of the audit log has: the latest.
const MAX_IN_ENTRY: usize = 16;
/// The fields of a process's line that say whose an event is.
const OWNER_FIELDS: &str = "id pid uid user label container pod namespace pod_verified job job_verified \
                     job_step job_array job_het rank gpu_ids";

pub struct Alarm {
    /// The name of its event.
    event: &'static str,
    incident: Incident,
    /// Its name in the folder of incidents.
    file: Option<String>,
    has_had_event: bool,
}

impl Sinks {
    /// A signal's `exit` may be yet to come.
    pub(super) fn note_end(&mut self, exit: &Exit, death: Option<&Death>) {
        let account = self.accounts.running.get_mut(&exit.owner.process);
        let Some(account) = account.filter(|it| !it.fate.is_told) else { return };
        account.fate.is_told = true;
        let is_of_gpu =
            |it: &Incident| it.cause != "crash" || account.has_had_queues || death.is_some();
        let incident = account.fate.incident(exit, death, &self.vram).filter(is_of_gpu);
        incident.is_some().then(|| send_start_event(account, &self.exporter));
        for mut alarm in
            Vec::from_iter(self.waiting.extract_if(.., |it| it.incident.owner == Some(exit.owner)))
        {
            self.find_kernel(&mut alarm);
            if let Some(end) = incident.as_ref().filter(|it| it.cause == alarm.event) {
                alarm.incident.kernel = end.kernel.clone().or(alarm.incident.kernel);
                alarm.incident.line = end.line.clone();
            }
            self.announce(&alarm);
        }
        let Some(mut incident) = incident else { return };
        // A process that exits after its fault leaves no dump, and polls have shown the kernel.
        let earlier = self.entry(incident.owner).into_iter().flat_map(|it| &it.incidents);
        let kernel =
            earlier.filter(|it| it.cause == incident.cause).find_map(|it| it.kernel.clone());
        if let (None, Some(kernel)) = (&incident.kernel, kernel) {
            incident.text += &format!("; {} was running", cut(&kernel, 200));
            incident.kernel = Some(kernel);
        }
        let event = if exit.signal.is_some() { "crash" } else { "failure" };
        self.metrics.lock().crashes += u64::from(exit.signal.is_some());
        let mut alarm = self.alarm(event, incident);
        self.save(&mut alarm, Class::Failure);
        self.announce(&alarm);
    }

    pub(super) fn note_gpu_event(&mut self, event: &GpuEvent) {
        if event.details.get("phase").is_some_and(|phase| phase == "end") {
            return;
        }
        let GpuEvent { owner, gpu_id, time_ns, .. } = *event;
        *self.metrics.lock().gpu_events.entry((gpu_id, event.event.clone())).or_default() += 1;
        let Some(cause) = ["fault", "reset"].into_iter().find(|&cause| event.event == cause) else {
            return;
        };
        let whose = owner.map(|owner| format!("pid {}: ", owner.pid)).unwrap_or_default();
        let (text, gpu_id) = (format!("{whose}GPU {gpu_id} reported a {cause}"), Some(gpu_id));
        let incident =
            Incident { owner, time_ns, cause: cause.into(), gpu_id, text, ..Incident::default() };
        let mut alarm = self.alarm(cause, incident);
        let is_alive = owner
            .and_then(|it| self.accounts.running.get(&it.process))
            .is_some_and(|it| !it.fate.is_told);
        let end = self
            .entry(owner)
            .and_then(|it| it.incidents.last())
            .filter(|it| !is_alive && it.cause != "hang");
        if let Some(end) = end {
            // Its end has been told, and that file holds this event too.
            return self.send_event(&alarm, &IncidentEntry { cause: cause.into(), ..end.clone() });
        }
        self.save(&mut alarm, Class::Failure);
        let is_first =
            self.waiting.iter().all(|it| (it.event, it.incident.owner) != (cause, owner));
        if is_alive && is_first { self.waiting.push(alarm) } else { self.announce(&alarm) }
    }

    pub(super) fn find_hangs(&mut self, now_ns: u64) {
        let (limit_ns, mut hangs) = (self.settings.watch.hang_after.as_nanos() as u64, Vec::new());
        // The queues of a process that dumps its core may have stopped.
        for (&process, account) in self.accounts.running.iter_mut().filter(|it| !it.1.fate.is_told)
        {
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
            let mut alarm = self.alarm("hang", hang_incident(account, gpu_id, hang, now_ns));
            if class == Class::Stall {
                self.metrics.lock().count_hang(account, gpu_id, now_ns);
            }
            self.save(&mut alarm, class);
            let account = self.accounts.running.get_mut(&process);
            if let Some(gpu) = account.and_then(|account| account.gpus.get_mut(&gpu_id)) {
                gpu.is_hang_unsaved = class == Class::Stall && alarm.file.is_none();
            }
            self.list(&alarm);
            self.waiting.push(Alarm { has_had_event: class == Class::LastingStall, ..alarm });
        }
    }

    /// Announces the hangs that have got their lines, and the faults that have got their kernels.
    pub(super) fn announce_due(&mut self, now_ns: u64) {
        for mut alarm in std::mem::take(&mut self.waiting) {
            self.find_kernel(&mut alarm);
            let Incident { owner, time_ns, line, .. } = &mut alarm.incident;
            let (owner, age_ns) = (owner.unwrap_or_default(), now_ns.saturating_sub(*time_ns));
            let is_due = if alarm.event == "hang" {
                let found = self.verdicts.line(owner.pid).filter(|_| alarm.file.is_some());
                *line = found.clone().flatten();
                found.is_some() || alarm.file.is_none() || age_ns > LINE_NS
            } else {
                age_ns > KERNEL_NS
            };
            if is_due {
                if let Some(name) = &alarm.file {
                    self.incidents.amend(name, &alarm.incident);
                }
                self.announce(&alarm);
            } else {
                self.waiting.push(alarm);
            }
        }
    }

    /// Gives a fault the kernel that its process's queues have stopped at.
    fn find_kernel(&self, Alarm { event, incident, .. }: &mut Alarm) {
        let account = incident.owner.and_then(|it| self.accounts.running.get(&it.process));
        if let Some((account, gpu_id)) = account.zip(incident.gpu_id).filter(|_| *event == "fault")
        {
            incident.kernel = account.tracker.stopped_at(gpu_id, incident.time_ns).map(kernel_text);
        }
    }

    fn entry(&self, owner: Option<Owner>) -> Option<&Entry> {
        self.accounts.entry(owner?.process)
    }

    fn alarm(&self, event: &'static str, incident: Incident) -> Alarm {
        let (time, user) =
            (rfc3339(incident.time_ns), self.entry(incident.owner).and_then(Entry::user));
        Alarm {
            event,
            incident: Incident { time, user, ..incident },
            file: None,
            has_had_event: false,
        }
    }

    /// Gives it a file, unless the rate limit refuses one.
    fn save(&mut self, Alarm { incident, file, .. }: &mut Alarm, class: Class) {
        let process = self.entry(incident.owner).map(|entry| &entry.process);
        let (uid, workload) = (process.and_then(|it| it.uid), process.and_then(workload));
        let charge = Charge { class, uid, workload, time_ns: now_ns() };
        *file = self.incidents.report(incident, charge, &self.settings.recorder).map(String::from);
        let Some(name) = file else {
            self.metrics.lock().count_snapshot("limited");
            return log::info!("{} (no snapshot: snapshots_per_hour is used up)", incident.text);
        };
        log::info!("{}", incident.text);
        if let Some(hung) = incident.owner.filter(|_| class < Class::Failure) {
            // A job's ranks have one user. The verdict tells that user's jobs apart.
            let processes = self.accounts.running.values().map(|account| &account.entry.process);
            self.verdicts.ask(name, hung.pid, processes.filter(|it| it.uid == uid));
        }
    }

    fn announce(&mut self, alarm: &Alarm) {
        let listed = self.list(alarm);
        if !alarm.has_had_event {
            self.send_event(alarm, &listed);
        }
    }

    /// Puts it in its process's line of the audit log and in the metrics, in place of an earlier
    /// account of it.
    fn list(&mut self, Alarm { incident, file, .. }: &Alarm) -> IncidentEntry {
        let Incident { owner, time, cause, kernel, line, .. } = incident.clone();
        let file = file.as_ref().map(|name| format!("{INCIDENTS}/{name}"));
        let listed = IncidentEntry { time, cause, kernel, line, file };
        let account = owner.and_then(|owner| self.accounts.running.get(&owner.process));
        let partition = account.and_then(|it| it.partition.as_ref());
        self.metrics.lock().list_incident(incident, &listed, self.entry(owner), partition);
        if let Some(account) = owner.and_then(|owner| self.accounts.running.get_mut(&owner.process))
        {
            let all = &mut account.entry.incidents;
            all.retain(|old| (&old.cause, &old.file) != (&listed.cause, &listed.file));
            all.drain(..all.len().saturating_sub(MAX_IN_ENTRY - 1));
            all.push(listed.clone());
            account.save_at_ns = 0;
        }
        listed
    }

    fn send_event(&self, alarm: &Alarm, listed: &IncidentEntry) {
        let Incident { owner, gpu_id, time, text, .. } = &alarm.incident;
        self.exporter.send(alarm.event, Some(time), || {
            let (entry, listed) = (json!(self.entry(*owner)), json!(listed));
            let whose = OWNER_FIELDS.split(' ').map(|field| (field, entry[field].clone()));
            let what =
                ["cause", "kernel", "line", "file"].map(|field| (field, listed[field].clone()));
            let mut about: Value = whose.chain(what).collect();
            about["pid"] = json!(owner.map(|owner| owner.pid));
            (about["gpu_id"], about["text"]) = (json!(gpu_id), json!(text));
            // A reset is of no one process, and ends the work of all on its GPU.
            if let (None, Some(gpu_id)) = (owner, gpu_id) {
                let entries = self.accounts.running.values().map(|account| &account.entry);
                let users = entries.filter(|entry| entry.gpu_ids.contains(gpu_id));
                let names = users.filter_map(|entry| workload(&entry.process).map(marked));
                about["workloads"] = json!(names.collect::<BTreeSet<_>>());
            }
            about
        });
    }
}

fn hang_incident(account: &Account, gpu_id: u32, hang: Hang, time_ns: u64) -> Incident {
    let owner = account.entry.process.owner;
    let (oldest, kernel) = match account.tracker.head(hang.queue, hang.index) {
        (Head::Barrier, _) => ("a barrier".into(), None),
        (_, UNNAMED) => ("unknown".into(), None),
        (_, kernel) => (cut(kernel, 200), Some(kernel_text(kernel))),
    };
    let stall = format!("no packet has retired on GPU {gpu_id} for {}", duration(hang.length_ns));
    let (text, cause) = (format!("pid {}: {stall}; oldest is {oldest}", owner.pid), "hang".into());
    Incident {
        owner: Some(owner),
        time_ns,
        cause,
        gpu_id: Some(gpu_id),
        text,
        kernel,
        ..Default::default()
    }
}
