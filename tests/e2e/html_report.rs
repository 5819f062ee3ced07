//! `report --format html`. What a page must show is in `tests/browser`, which opens it in Chromium.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use hsatrace_analysis::synthetic::{Fault, Job, View};
use hsatrace_trace::{testing::shared_data, *};
use tempfile::TempDir;

use crate::support::{Finished, Machine, Recording, Trace, hsatrace, in_checkout};

const MS: u64 = 1_000_000;
const OWNER: Owner = Owner { pid: 7, process: 1 };

fn saved(directory: &TempDir, name: &str, records: impl IntoIterator<Item = Record>) -> PathBuf {
    let path = directory.path().join(name);
    let mut writer = Writer::new(File::create(&path).expect("our directory")).expect("room");
    records.into_iter().for_each(|record| writer.write(&record).expect("room"));
    writer.finish().expect("room");
    path
}

/// Makes the page of a trace, runs a check of `tests/browser/checks.js` on it, and gives its size.
#[track_caller]
fn browse(check: &str, trace: &Path, options: &str) -> u64 {
    let directory = TempDir::new().expect("a temporary directory");
    let page = directory.path().join("page.html");
    Finished::run(hsatrace(&format!("report {options} -o")).arg(&page).arg(trace)).code(0);
    let driver = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/browser/run.js");
    Finished::run(Command::new("node").args([driver, check]).arg(&page)).code(0);
    fs::metadata(page).expect("it was opened").len()
}

fn call(name: &str, correlation: u64, (start, end): (u64, u64), stack: Option<u32>) -> Call {
    let function = Function { domain: Domain::Hip, name: name.into(), ..Function::default() };
    let (start_ns, end_ns, function) = (start * MS, Some(end * MS), function.into());
    Call { owner: OWNER, tid: 7, function, start_ns, end_ns, correlation, stack, ..Call::default() }
}

fn dispatch(name: &str, index: u64, call: u64, (start, end): (u64, u64), timing: Timing) -> Record {
    let (symbol, kernel, kernel_id) = (name.into(), name.into(), index as u32);
    let kernel = Kernel { owner: OWNER, kernel_id, symbol, kernel, ..Kernel::default() };
    let (correlation, start_ns, end_ns) = (Some(call), Some(start * MS), Some(end * MS));
    let packet = Packet { owner: OWNER, index, correlation, start_ns, end_ns, ..Packet::default() };
    let packet = Packet { timing, ..packet };
    Record::Dispatch(Dispatch { packet, kernel: Some(kernel.into()), ..Dispatch::default() })
}

fn stack(stack: u32, functions: &[&str], cut: bool) -> Record {
    let frame = |name: &&str| Frame { function: Some((*name).into()), ..Frame::default() };
    Record::Stack(Stack { owner: OWNER, stack, frames: functions.iter().map(frame).collect(), cut })
}

fn loss(cause: &str) -> Record {
    let (what, cause, count) = ("dispatch".into(), cause.into(), Some(5));
    let (owner, start_ns, end_ns) = (Some(OWNER), Some(80 * MS), Some(90 * MS));
    Record::Loss(Loss { owner, start_ns, end_ns, what, count, cause, ..Loss::default() })
}

fn in_100_ms(records: Vec<Record>) -> impl Iterator<Item = Record> {
    let session = Record::Session(Session::default().into());
    let end = Record::End(End { time_ns: 100 * MS, reason: "duration".into() });
    [session].into_iter().chain(records).chain([end])
}

#[test]
fn each_sort_of_time_is_told_apart_and_work_is_tied_to_its_call_and_stack() {
    let (what, cause) = ("hipFree".into(), "over the overhead budget".into());
    let run = QueueSample { owner: OWNER, index: Some(2), samples: 9, ..QueueSample::default() };
    let wait = Call { end_ns: None, state: State::Unfinished, ..call("hipWait", 4, (70, 0), None) };
    let records = vec![
        stack(1, &["forward", "main"], false),
        // Work may come before the call that made it, or after.
        dispatch("stamped", 0, 1, (10, 30), Timing::Measured),
        Record::Call(call("hipInner", 2, (3, 4), None)),
        Record::Call(call("hipLaunchKernel", 1, (1, 9), Some(1))),
        stack(2, &["backward"], true),
        Record::Call(call("hipGraphLaunch", 3, (20, 25), Some(2))),
        dispatch("first_of_two", 1, 3, (22, 60), Timing::Bounded),
        dispatch("second_of_two", 2, 3, (22, 60), Timing::Bounded),
        Record::QueueSample(QueueSample { start_ns: 41 * MS, end_ns: 50 * MS, ..run }),
        dispatch("orphan", 3, 99, (61, 62), Timing::Measured),
        Record::Call(wait),
        loss("the ring was full"),
        Record::Coverage(Coverage { owner: None, time_ns: 95 * MS, what, covered: false, cause }),
    ];
    let directory = TempDir::new().unwrap();
    browse("times", &saved(&directory, "t.hsat", in_100_ms(records)), "");
}

#[test]
fn long_names_shared_slices_and_wrappers_are_shown_as_they_are() {
    let name = |functor: &str| {
        format!(
            "void at::native::elementwise_kernel<4, at::native::{functor}, {}>(int)",
            "Pad, ".repeat(350)
        )
    };
    let wrapper = Owner { pid: 7, process: 9 };
    let (what, cause) = ("rccl".into(), "it is not loaded".into());
    let mut records = vec![
        Record::Coverage(Coverage {
            owner: Some(wrapper),
            time_ns: 0,
            what,
            covered: false,
            cause,
        }),
        Record::Exit(Exit {
            owner: wrapper,
            time_ns: MS,
            reason: ExitReason::Exec,
            code: None,
            signal: None,
        }),
        dispatch(&name("Zero"), 0, 1, (1, 9), Timing::Measured),
        dispatch(&format!("void zed::{}", &name("Add")[5..]), 1, 1, (9, 12), Timing::Measured),
        dispatch("mul_mat_vec_f", 2, 1, (12, 13), Timing::Measured),
        Record::Call(call("hipMemsetAsync", 2, (20, 21), None)),
        dispatch("fill", 3, 2, (1, 22), Timing::Bounded),
        Record::Call(call("hipGraphLaunch", 3, (30, 31), None)),
    ];
    for index in 4..34 {
        let Record::Dispatch(node) =
            dispatch(&format!("node_{index}"), index, 3, (30, 60), Timing::Bounded)
        else {
            unreachable!()
        };
        records.push(Record::Dispatch(Dispatch {
            grid: Some([512, 1, 1]),
            workgroup: Some([64, 1, 1]),
            ..node
        }));
    }
    let run = QueueSample {
        owner: OWNER,
        index: Some(4),
        start_ns: 30 * MS,
        end_ns: 50 * MS,
        samples: 9,
        ..QueueSample::default()
    };
    let delay = QueueSample { start_ns: 50 * MS, end_ns: 60 * MS, samples: 0, ..run };
    records.extend([run, delay].map(Record::QueueSample));
    let directory = TempDir::new().unwrap();
    browse("names", &saved(&directory, "t.hsat", in_100_ms(records)), "");
}

#[test]
fn a_finding_leads_to_its_gap_and_the_place_is_kept() {
    let directory = TempDir::new().unwrap();
    let trace = |fault, steps| {
        let job = Job { ranks: 4, view: View::Measured, fault: Some(fault), ..Job::default() };
        saved(&directory, "t.hsat", job.steps(steps))
    };
    browse("gap", &trace(Fault::LateHost(3), 40), "");
    browse("place", &trace(Fault::HostStall, 40), "");
    browse("inside", &trace(Fault::HostStall, 40), "--from 454ms --to 460ms");
    browse("brief", &trace(Fault::TinyKernels, 40), "");
}

#[test]
fn the_slowest_step_can_be_told() {
    let mut now_ms = 0;
    let steps = (0..50).flat_map(|step| {
        let start = now_ms;
        now_ms += [(7, 5000), (20, 118)].iter().find(|it| it.0 == step + 1).map_or(20, |it| it.1);
        [("embed", 0), ("gemm", 1)].map(|(name, at)| {
            dispatch(
                name,
                2 * step + at,
                2 * step + at,
                (start + 5 * at, start + 5 * at + 5),
                Timing::Measured,
            )
        })
    });
    let directory = TempDir::new().unwrap();
    browse("steps", &saved(&directory, "t.hsat", in_100_ms(steps.collect())), "");
}

#[test]
fn a_job_can_be_explored_by_mouse_and_keyboard() {
    let job = Job { ranks: 2, view: View::Probed, fault: Some(Fault::Leak), ..Job::default() };
    let directory = TempDir::new().unwrap();
    browse("job", &saved(&directory, "t.hsat", job.steps(40)), "");
}

#[test]
fn hostile_names_stay_text() {
    let name =
        "</script></pre><!--<img src=//127.0.0.1/ onerror=alert(1)>\"'\\&amp;\x1b[2J\n\u{202e}";
    let process = Process { owner: OWNER, command: vec![name.into()], ..Process::default() };
    let (text, start_ns, end_ns) = (Some(Arc::new(name.into())), Some(0), Some(MS));
    let records = vec![
        Record::Process(process.into()),
        Record::Thread(Thread { owner: OWNER, tid: 7, name: Some(name.into()) }),
        stack(1, &[name, "__proto__"], false),
        Record::Call(call(name, 1, (1, 9), Some(1))),
        dispatch(name, 0, 1, (10, 30), Timing::Measured),
        dispatch(&"x".repeat(2000), 1, 1, (30, 40), Timing::Measured),
        Record::Marker(Marker { owner: OWNER, text, start_ns, end_ns, ..Marker::default() }),
        Record::Verdict(Verdict { text: vec![name.into()], ..Verdict::default() }),
        loss(name),
    ];
    let directory = TempDir::new().unwrap();
    browse("hostile", &saved(&directory, "<b>.hsat", in_100_ms(records)), "");
}

#[test]
fn millions_of_events_are_merged_and_a_window_has_full_detail() {
    let job = Job { view: View::Measured, ..Job::default() };
    let directory = TempDir::new().unwrap();
    let trace = saved(&directory, "t.hsat", job.steps(10_000));
    assert!(browse("merged", &trace, "") < 10 << 20);
    assert!(browse("window", &trace, "--from 1s --to 75s") < 10 << 20);
}

#[test]
fn a_trace_with_nothing_in_it_says_so() {
    let directory = TempDir::new().unwrap();
    browse("empty", &saved(&directory, "t.hsat", in_100_ms(Vec::new()).take(1)), "");
}

#[test]
fn a_recording_shows_its_calls_kernels_and_stacks() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hip-load --count 40");
    browse("recorded", &Trace::of_run(&mut workload, "--stacks").path, "");
}

#[test]
fn a_profiles_flame_graph_can_be_searched_and_leads_to_the_timeline_and_back() {
    let (machine, program) =
        (Machine::boot(""), in_checkout("tests/e2e/programs/shared_kernels.py"));
    let mut workload = machine.start(&format!("python3 {} step 2", program.display()));
    let recording = Recording::profile(hsatrace(""), &workload, "");
    workload.run();
    browse("profile", &recording.stop().path, "");
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_the_page_of_the_training_trace_leads_to_its_findings() {
    assert!(browse("training", &shared_data("908_results.json.gz"), "") < 1 << 20);
}

#[test]
fn html_goes_to_a_file_or_a_pipe_and_never_to_a_terminal() {
    let directory = TempDir::new().unwrap();
    saved(&directory, "t", Job::default().steps(1));
    let report = |options| {
        Finished::run(hsatrace(&format!("report t {options}")).current_dir(&directory)).code(0)
    };
    assert!(report("--format html").stdout.starts_with("<!doctype html>"));
    for (options, file, start) in
        [("-o a.HTML", "a.HTML", "<"), ("--format json -o b.html", "b.html", "{")]
    {
        report(options);
        assert!(fs::read_to_string(directory.path().join(file)).unwrap().starts_with(start));
    }
    let mut on_terminal = Command::new("script");
    on_terminal.args(["-qec", "\"$HSATRACE\" report t --format html", "/dev/null"]);
    on_terminal.env("HSATRACE", env!("CARGO_BIN_EXE_hsatrace")).current_dir(&directory);
    assert!(Finished::run(&mut on_terminal).code(2).stdout.contains("add -o report.html"));
}
