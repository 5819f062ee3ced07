//! `doctor --self-test`: runs a workload on the installed ROCm, traces that one run both with
//! probes and by polling, and compares each trace with the workload's own account.

mod code_object;
mod judge;
mod passing;
mod queue;
mod runtime;
mod workload;

use std::{
    collections::BTreeSet,
    env,
    io::{BufRead, BufReader, Write},
    ops::ControlFlow,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use hsatrace_trace::Record;
pub use workload::run as be_workload;

use self::workload::{Account, Line, PREFIX};
use super::finding::Finding;
use crate::{Config, Handle, Session, Targets, Trace, session::targets};

const TIMEOUT: Duration = Duration::from_secs(100);
/// How long polling may take to find a queue, before the test goes on without it.
const SEARCH: Duration = Duration::from_secs(20);

pub fn run(has_probes: bool) -> Vec<Finding> {
    log::info!("running the self-test's kernels on each GPU");
    try_run(has_probes)
        .unwrap_or_else(|error| vec![Finding::refused("self-test", error).about("Self-test")])
}

fn try_run(has_probes: bool) -> Result<Vec<Finding>> {
    targets::check_machine()?;
    let mut workload = Workload::start(&[])?;
    workload.next_line()?;
    let mut findings = trace(workload, has_probes)?;
    let after_general = findings.partition_point(|it| it.subject == findings[0].subject);
    let ring = with_ring_in_vram(has_probes).unwrap_or_else(|e| Finding::refused("vram-ring", e));
    findings.insert(after_general, ring.about("Self-test"));
    Ok(findings)
}

/// HIP's rings are in VRAM on some GPUs, where the CPU reads them over the bus.
fn with_ring_in_vram(has_probes: bool) -> Result<Finding> {
    let mut workload = Workload::start(&[("HSA_ALLOCATE_QUEUE_DEV_MEM", "1")])?;
    let cause = match workload.next_line() {
        Ok(Line::Ready { has_ring_in_vram: true }) => {
            return Ok(judge::vram_ring(&trace(workload, has_probes)?));
        }
        Ok(_) => "this ROCr keeps its rings in host memory".into(),
        Err(error) => format!("the runtime cannot put a ring in VRAM here: {error}"),
    };
    Ok(Finding::untested("vram-ring", cause))
}

/// Traces and judges a workload that is ready.
fn trace(mut workload: Workload, has_probes: bool) -> Result<Vec<Finding>> {
    let pid = workload.child.id();
    let probed = has_probes.then(|| Tracer::start(pid, true)).transpose()?;
    let polled = Tracer::start(pid, false)?;
    writeln!(workload.child.stdin.as_ref().context("no pipe")?)?;
    let Line::Done(account) = workload.next_line()? else { bail!("the workload started twice") };
    let (probed, polled) = (probed.map(|tracer| tracer.stop(&account)), polled.stop(&account));
    Ok(judge::judge(&account, probed.as_deref(), &polled))
}

/// This program again, in a process of its own.
struct Workload {
    child: Child,
    lines: mpsc::Receiver<Line>,
}

impl Workload {
    fn start(variables: &[(&str, &str)]) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["doctor", "--self-test-workload"]).envs(variables.iter().copied());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (output, (sender, lines)) = (child.stdout.take().context("no pipe")?, mpsc::channel());
        thread::spawn(move || {
            let parse = |text: String| serde_json::from_str(text.split_once(PREFIX)?.1).ok();
            let texts = BufReader::new(output).lines().map_while(Result::ok);
            texts.filter_map(parse).try_for_each(|line| sender.send(line).ok())
        });
        Ok(Self { child, lines })
    }

    fn next_line(&mut self) -> Result<Line> {
        match self.lines.recv_timeout(TIMEOUT) {
            Ok(Line::Failed(cause)) => bail!(cause),
            Ok(line) => Ok(line),
            Err(mpsc::RecvTimeoutError::Timeout) => bail!("the workload hangs; see `dmesg`"),
            Err(_) => bail!("the workload ended with {}; see `dmesg`", self.child.wait()?),
        }
    }
}

impl Drop for Workload {
    /// The workload ends by itself once its input is closed, unless it hangs.
    fn drop(&mut self) {
        self.child.stdin = None;
        let _ = self.lines.recv_timeout(Duration::from_secs(5));
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

struct Tracer {
    handle: Handle,
    records: mpsc::Receiver<Record>,
}

impl Tracer {
    fn start(pid: u32, probes: bool) -> Result<Self> {
        let mut config = Config::new(Targets::Pids(vec![pid]));
        config.trace = [Trace::Dispatch].into();
        config.probes = probes;
        if probes {
            config.trace.extend([Trace::Hsa, Trace::Kfd]);
            config.calls =
                judge::COUNTED.iter().chain(&[judge::IOCTL]).map(|&it| it.into()).collect();
        }
        let (session, (sender, records)) = (Session::start(config)?, mpsc::channel());
        let handle = session.handle();
        thread::spawn(move || {
            session.for_each(|record| {
                sender.send(record).map_or(ControlFlow::Break(()), ControlFlow::Continue)
            })
        });
        Ok(Self { handle, records })
    }

    /// Returns its records, once it has found the account's queues.
    fn stop(self, account: &Account) -> Vec<Record> {
        let launches = account.gpus.iter().flat_map(|gpu| &gpu.launches);
        let mut unseen: BTreeSet<_> = launches.map(|launch| launch.queue).collect();
        let (mut records, limit) = (Vec::new(), Instant::now() + SEARCH);
        while !unseen.is_empty()
            && let Ok(record) =
                self.records.recv_timeout(limit.saturating_duration_since(Instant::now()))
        {
            if let Record::Queue(queue) = &record {
                unseen.remove(&queue.queue);
            }
            records.push(record);
        }
        self.handle.stop();
        records.extend(self.records);
        records
    }
}
