//! Reports and diffs of made-up traces, whose right values are known.

mod changes;
mod estimates;
mod failures;
mod faults;
mod figures;
mod hostile;
mod lines;
mod ranks;
mod steps;

use hsatrace_analysis::{
    Analysis, Finding, Part, Selection,
    report::Report,
    synthetic::{Fault, Job, View},
};
use hsatrace_trace::{Dispatch, Kernel, Owner, Packet, Process, Record, ThreadSample, Timing};

const VIEWS: [View; 3] = [View::Measured, View::Probed, View::Polled];
const STEPS: u64 = 150;

fn job(view: View, fault: Option<Fault>) -> Job {
    Job { view, fault, ..Job::default() }
}

fn selected(records: impl IntoIterator<Item = Record>, selection: Selection) -> Part {
    let mut analysis = Analysis::new(selection);
    records.into_iter().for_each(|record| analysis.push(&record));
    analysis.finish().expect("a temporary file")
}

fn part(records: impl IntoIterator<Item = Record>) -> Part {
    selected(records, Selection::default())
}

fn report(records: impl IntoIterator<Item = Record>) -> Report {
    Report::new([part(records)])
}

fn ids(findings: &[Finding]) -> Vec<&str> {
    findings.iter().map(|finding| finding.id).collect()
}

#[track_caller]
fn assert_near(value: Option<f64>, expected: f64, tolerance: f64) {
    assert!(
        value.is_some_and(|value| (value - expected).abs() <= tolerance),
        "{value:?} is not {expected}"
    );
}

fn ms(ns: Option<u64>) -> Option<f64> {
    ns.map(|ns| ns as f64 / 1e6)
}

fn dispatch(name: &str, packet: Packet) -> Record {
    let kernel = Kernel { symbol: name.into(), kernel: name.into(), ..Kernel::default() };
    Record::Dispatch(Dispatch { packet, kernel: Some(kernel.into()), ..Dispatch::default() })
}

/// A kernel, how long its GPU is idle before it, and how long it runs, in microseconds.
type Beat<'a> = (&'a str, u64, u64);

/// The measured trace of a rank of four. Each kernel is launched just before it starts.
fn rank_of<'a>(rank: u32, beats: impl IntoIterator<Item = Beat<'a>>) -> Vec<Record> {
    let (owner, mut now_ns) = (Owner { pid: 700 + rank, process: 1 }, 1_000_000);
    let process = Process { owner, rank: Some(rank), world_size: Some(4), ..Process::default() };
    let dispatches = beats.into_iter().zip(0..).map(|((name, idle_us, us), index)| {
        let start_ns = now_ns + 1000 * idle_us;
        now_ns = start_ns + 1000 * us;
        let (submit_ns, start_ns, end_ns) = (Some(start_ns - 500), Some(start_ns), Some(now_ns));
        let packet = Packet {
            owner,
            gpu_id: Some(100 + rank),
            index,
            submit_ns,
            start_ns,
            end_ns,
            ..Packet::default()
        };
        dispatch(name, Packet { timing: Timing::Measured, correlation: Some(index + 1), ..packet })
    });
    [Record::Process(process.into())].into_iter().chain(dispatches).collect()
}

/// A thread of the first of those ranks, which could run but had no CPU for a share of its trace.
fn waiting_thread(duration_ns: u64, runnable_percent: u64) -> Record {
    Record::ThreadSample(ThreadSample {
        owner: Owner { pid: 700, process: 1 },
        tid: 701,
        start_ns: 1_000_000,
        end_ns: 1_000_000 + duration_ns,
        running_ns: duration_ns / 50,
        runnable_ns: duration_ns * runnable_percent / 100,
    })
}
