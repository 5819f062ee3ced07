//! Hands each record to the audit log, the metrics and the flight recorder, and acts on what they
//! show.

use std::path::Path;

use hsatrace_analysis::failure::{self, Vram};
use hsatrace_trace::{
    AgentType, Coverage, Exit, Record,
    gaps::{CoverageKind, LossKind},
};
use serde_json::json;

use super::{
    account::Account,
    accounts::{Accounts, read_vram},
    alarms::Alarm,
    audit::{self, Entry, Gap, LastRun, Line, Store},
    directory::{Directory, INCIDENTS, SPOOL},
    disk::{Disk, Job, Writer},
    incidents::{Incidents, Pending},
    metrics::Metrics,
    otlp::Exporter,
    recorder::{Recorder, Snapshot},
    settings::Settings,
    verdicts::Verdicts,
};
use crate::host::clock::{boot_time, now_ns, rfc3339};

const SECOND: u64 = 1_000_000_000;
/// A running process's file is written again after this share of its age, within these limits.
const SAVE_SHARE: u64 = 10;
const MIN_SAVE_NS: u64 = SECOND / 2;
const MAX_SAVE_NS: u64 = 30 * SECOND;
/// A process's start event waits this long for its GPU to be known.
const START_EVENT_NS: u64 = 3 * SECOND;
/// By this long after a sample, the record of its packet has come, so its busy time is known.
const BUSY_LAG_NS: u64 = SECOND / 2;
/// How long the processes of an earlier run have to be found again.
const RESUME_NS: u64 = 30 * SECOND;

pub struct Sinks {
    pub(super) settings: Settings,
    pub(super) accounts: Accounts,
    pub(super) recorder: Recorder,
    pub(super) incidents: Incidents,
    pub(super) verdicts: Verdicts,
    /// Those whose events wait for a kernel or a line.
    pub(super) waiting: Vec<Alarm>,
    pub(super) vram: Vram,
    pub metrics: Metrics,
    disk: Disk,
    pub(super) exporter: Exporter,
    /// Held until this run is watching.
    last_run: LastRun,
    pub is_stopping: bool,
}

impl Sinks {
    pub fn open(top: &Path, settings: Settings) -> anyhow::Result<Self> {
        let (store, last_run) = Store::open(top, settings.audit.clone())?;
        let (incidents, metrics) = (Directory::create(top, INCIDENTS)?, Metrics::default());
        let writer =
            Writer { store, incidents, settings: settings.clone(), metrics: metrics.clone() };
        let mut sinks = Self {
            disk: Disk::start(writer)?,
            settings: Settings::default(),
            accounts: Accounts::default(),
            recorder: Recorder::default(),
            incidents: Incidents::default(),
            verdicts: Verdicts::default(),
            waiting: Vec::new(),
            vram: Vram::default(),
            exporter: Exporter::start(Directory::create(top, SPOOL)?, metrics.clone())?,
            metrics,
            last_run,
            is_stopping: false,
        };
        sinks.configure(settings);
        Ok(sinks)
    }

    /// Closes the gap since the last run, now that the session is watching.
    pub fn begin(&mut self, now_ns: u64) {
        let LastRun { unfinished, gap } = std::mem::take(&mut self.last_run);
        if let Some(gap) = gap {
            self.write_gap(Gap { end_time: Some(rfc3339(now_ns)), ..gap });
        }
        self.disk.send(Job::Watching);
        self.accounts.attached_ns = now_ns;
        self.accounts.resume(unfinished).into_iter().for_each(|entry| self.write_end(entry));
        let mut state = self.metrics.lock();
        state.host = crate::host::host_name().unwrap_or_default();
        state.last_poll_ns = now_ns;
    }

    pub fn configure(&mut self, settings: Settings) {
        self.exporter.set_endpoint(&settings.otlp.endpoint);
        let mut state = self.metrics.lock();
        (state.is_config_stale, state.hides_kernels) = (false, !settings.metrics.kernel_names);
        drop(state);
        self.disk.send(Job::Settings(settings.clone()));
        self.settings = settings;
    }

    pub fn add(&mut self, mut record: Record) {
        match &mut record {
            Record::Session(session) => return self.accounts.session = (**session).clone(),
            Record::End(_) => return,
            // The next run finds an unfinished packet again, and it must not count twice.
            Record::Dispatch(dispatch) if self.is_stopping && dispatch.packet.end_ns.is_none() => {
                if let Some(account) = self.accounts.running.get_mut(&dispatch.packet.owner.process)
                {
                    // The process may end before the next run.
                    account.entry.likely_complete = false;
                }
                return self.recorder.add(record);
            }
            Record::Process(process) if !self.settings.audit.arguments => {
                // A process that sets its own title has its arguments in the first word.
                let first = |text: &String| text.split_whitespace().next().map(String::from);
                process.command = process.command.first().and_then(first).into_iter().collect();
                process.label = process.label.as_ref().and_then(first);
            }
            Record::Coverage(coverage)
                if let Some(owner) = coverage.owner
                    && CoverageKind::of(coverage) == CoverageKind::GpuUse =>
            {
                return self.opened(owner.process, coverage.time_ns);
            }
            Record::Coverage(coverage @ Coverage { owner: None, .. }) => {
                let mut state = self.metrics.lock();
                match CoverageKind::of(coverage) {
                    CoverageKind::GpuUse => state.is_seeing_opens = coverage.covered,
                    CoverageKind::GpuEvent => state.is_watching_events = coverage.covered,
                    _ => {}
                }
            }
            Record::Clock(clock) => self.note_collector_time(clock.time_ns),
            Record::Agent(agent) if agent.agent_type == AgentType::Gpu => self.add_gpu(agent),
            Record::GpuSample(sample) => {
                _ = self.metrics.lock().gauges.insert(sample.gpu_id, sample.clone())
            }
            Record::VramSample(sample) => _ = self.vram.add(sample),
            Record::Death(death) => self.note_end(&failure::exit_of(death), Some(death)),
            Record::GpuEvent(event) => self.note_gpu_event(event),
            Record::Loss(loss) => {
                self.metrics.lock().gaps.add_loss(loss);
                if LossKind::of(loss) == LossKind::Process {
                    let [start, end] = [loss.start_ns, loss.end_ns].map(|ns| ns.map(rfc3339));
                    self.write_gap(audit::gap(start, end, &loss.cause));
                }
            }
            Record::Exit(exit) => self.ended(exit),
            _ => {}
        }
        if let Some(owner) = record.owner() {
            self.accounts.add(owner.process, &record);
            // A brief process is gone by the next tick.
            if let Record::Queue(_) = record
                && let Some(account) = self.accounts.running.get_mut(&owner.process)
            {
                read_vram(account);
            }
        }
        self.recorder.add(record);
    }

    fn add_gpu(&mut self, agent: &hsatrace_trace::Agent) {
        self.vram.agent(agent);
        let mut state = self.metrics.lock();
        // After a change of the topology, its nodes come again, in order.
        if state.gpus.iter().any(|known| known.node == agent.node) {
            state.gpus.retain(|known| known.node < agent.node);
            state.gauges.clear();
        }
        // An alert on a counter's increase cannot see its first value.
        for key in ["fault", "reset"].into_iter().filter_map(|it| Some((agent.gpu_id?, it.into())))
        {
            state.gpu_events.entry(key).or_default();
        }
        state.gpus.push(agent.clone());
    }

    fn note_collector_time(&mut self, time_ns: u64) {
        let mut state = self.metrics.lock();
        let (last_ns, was_held_up) = (state.last_poll_ns, state.is_held_up(time_ns));
        state.last_poll_ns = time_ns.max(last_ns);
        drop(state);
        if was_held_up {
            let [start, end] = [last_ns, time_ns].map(|ns| Some(rfc3339(ns)));
            self.write_gap(audit::gap(start, end, "the daemon was held up"));
        }
    }

    fn write_gap(&self, gap: Gap) {
        let time = gap.start_time.clone().or(gap.end_time.clone());
        self.write("gap", time, Line::Gap(gap));
    }

    fn write_end(&self, entry: Entry) {
        self.write("process.end", Some(entry.last_seen_time.clone()), Line::Process(entry.into()));
    }

    fn write(&self, event: &str, time: Option<String>, line: Line) {
        self.exporter.send(event, time.as_deref(), || json!(line));
        self.disk.send(Job::Line(line));
    }

    fn opened(&mut self, number: u32, time_ns: u64) {
        let Some(account) = self.accounts.open(number, time_ns) else { return };
        self.disk.send(Job::Line(Line::Process(Box::new(account.entry.clone()))));
        self.metrics.lock().processes_opened += 1;
    }

    fn ended(&mut self, exit: &Exit) {
        self.accounts.disown_ranks();
        self.note_end(exit, None);
        let Some(mut account) = self.accounts.close(exit.owner.process) else { return };
        account.advance(u64::MAX);
        self.metrics.lock().count(&account, now_ns());
        send_start_event(&mut account, &self.exporter);
        account.end(exit, boot_time());
        self.write_end(account.entry);
    }

    /// The periodic work: hangs, metrics, and the files of running processes.
    pub fn tick(&mut self, now_ns: u64) {
        self.accounts.running.values_mut().for_each(read_vram);
        self.accounts.disown_ranks();
        self.find_hangs(now_ns);
        self.announce_due(now_ns);
        self.save_running(now_ns, false);
        if now_ns > self.accounts.attached_ns + RESUME_NS {
            self.accounts.abandon_resumable().into_iter().for_each(|entry| self.write_end(entry));
        }
        self.save_incident(now_ns);
        self.recorder.tick(now_ns, &self.settings.recorder);
        self.metrics.lock().recorder_bytes = self.recorder.bytes();
    }

    fn save_running(&mut self, now_ns: u64, is_last: bool) {
        let until_ns = if is_last { u64::MAX } else { now_ns.saturating_sub(BUSY_LAG_NS) };
        self.accounts.running.values_mut().for_each(|account| account.advance(until_ns));
        self.metrics.lock().tick(self.accounts.running.values(), now_ns);
        let boot_time = boot_time();
        for account in self.accounts.running.values_mut() {
            account.flush(now_ns, boot_time);
            let is_due = now_ns > account.opened_ns + START_EVENT_NS;
            if is_last || is_due || !account.entry.gpu_ids.is_empty() {
                send_start_event(account, &self.exporter);
            }
            if is_last || now_ns >= account.save_at_ns {
                let rest_ns = now_ns.saturating_sub(account.opened_ns) / SAVE_SHARE;
                account.save_at_ns = now_ns + rest_ns.clamp(MIN_SAVE_NS, MAX_SAVE_NS);
                self.disk.send(Job::Line(Line::Process(Box::new(account.entry.clone()))));
            }
        }
    }

    pub fn snapshot(&mut self, reason: &str) -> Snapshot {
        self.recorder.snapshot(&self.accounts.session, reason)
    }

    fn save_incident(&mut self, now_ns: u64) {
        for file in self.incidents.take_due(now_ns, &self.settings.recorder) {
            let Pending { name, incidents, .. } = file;
            let snapshot = self.snapshot(incidents.first().map_or("", |first| &first.cause));
            self.verdicts.add_file(name, incidents, snapshot);
        }
        for (name, snapshot) in self.verdicts.take_ready(now_ns == u64::MAX) {
            self.disk.send(Job::Incident(name, snapshot));
        }
    }

    pub fn finish(mut self) {
        self.announce_due(u64::MAX);
        self.save_running(now_ns(), true);
        self.save_incident(u64::MAX);
        self.disk.finish();
        self.exporter.finish();
    }
}

/// Sends the event of a process's start, unless that has been done.
pub(super) fn send_start_event(account: &mut Account, exporter: &Exporter) {
    if !std::mem::replace(&mut account.has_start_event, true) {
        let line = || json!(Line::Process(account.entry.clone().into()));
        exporter.send("process.start", Some(&account.entry.open_time), line);
    }
}
