//! Using hsatrace from Rust: the examples, the errors, and the public surface.

mod surface;

use std::{fs, ops::ControlFlow, path::Path, process::Command};

use hsatrace::{Config, Error, InProcess, Session, Targets, records::Record};

use crate::support::{Finished, Machine, Records, Running, eventually};

/// `cargo test` builds the examples, but not with `--test` or `--tests`.
fn example(name: &str) -> Command {
    let path = Path::new(env!("CARGO_BIN_EXE_hsatrace")).with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    Command::new(path)
}

#[test]
fn the_call_counter_agrees_with_the_program() {
    let machine = Machine::boot("");
    let mut counter = machine.enter(example("count_calls"));
    let counted =
        Finished::run(counter.args(["hsa-load", "--count", "50", "--log", "log"])).code(0);
    let log = Records::parse(&fs::read_to_string(machine.path("log")).unwrap());
    for name in ["hsa_init", "hsa_queue_create", "hsa_signal_create"] {
        let made: u64 = log.of("calls").filter_map(|phase| phase["counts"][name].as_u64()).sum();
        assert!(counted.stdout.contains(&format!(" {made} {name}\n")), "{}", counted.stdout);
    }
}

#[test]
fn batches_come_at_a_flush_and_at_the_watermark() {
    let machine = Machine::boot("--gpus 2");
    let mut workload = machine.start("hsa-load --count 1500 --queue-size 4096");
    let mut command = machine.enter(example("batch_kernels"));
    let mut batches = Running::spawn(command.arg(workload.pid().to_string()));
    batches.until_stderr("GPUs: 2\n");
    batches.release();
    batches.until("a flushed batch", |it| it.stdout().lines().count() == 1);
    workload.run();
    batches.until("a full batch", |it| it.stdout().lines().count() >= 2);
    let stdout = batches.wait().code(0).stdout;
    let numbers = |line: &str| line.split(' ').filter_map(|word| word.parse().ok()).collect();
    let batches: Vec<Vec<u64>> = stdout.lines().map(numbers).collect();
    assert!(batches[0][0] < 1000 && batches[1][0] >= 1000, "{stdout}");
    assert_eq!(batches.iter().map(|batch| batch[1]).sum::<u64>(), 1500, "{stdout}");
}

fn shell(script: &str, probes: bool) -> Session {
    let mut config = Config::new(Targets::Command(["sh", "-c", script].map(Into::into).into()));
    (config.probes, config.trace) = (probes, [hsatrace::Trace::Dispatch].into());
    Session::start(config).expect("a session")
}

fn exists(pid: u32) -> bool {
    fs::exists(format!("/proc/{pid}")).expect("/proc")
}

#[test]
fn a_command_is_reaped_and_its_exit_is_in_a_record() {
    for probes in [true, false] {
        let session = shell("exit 7", probes);
        let (pid, mut code) = (session.pids()[0], None);
        let take = |record| {
            if let Record::Exit(exit) = record {
                code = exit.code.filter(|_| exit.owner.pid == pid);
            }
            ControlFlow::Continue(())
        };
        session.for_each(take).unwrap();
        assert_eq!((code, exists(pid)), (Some(7), false), "probes: {probes}");
    }
}

#[test]
fn a_command_outlives_its_session_and_is_reaped_later() {
    let directory = tempfile::tempdir().unwrap();
    let script = format!("while [ -d {} ]; do sleep 0.02; done", directory.path().display());
    let session = shell(&script, false);
    let pid = session.pids()[0];
    session.for_each(|_| ControlFlow::Break(())).unwrap();
    assert!(exists(pid));
    drop(directory);
    eventually("the command to be reaped", || (!exists(pid)).then_some(()));
}

#[test]
fn errors_are_typed() {
    let mut config = Config::new(Targets::Pids(vec![i32::MAX as u32]));
    assert!(matches!(Session::start(config.clone()), Err(Error::NoSuchProcess(_))));
    for feature in [InProcess::PcSampling, InProcess::Counters, InProcess::ThreadTrace] {
        config.in_process = vec![feature];
        let error = Session::start(config.clone()).err().unwrap();
        assert!(matches!(error, Error::NeedsRocprofv3(it) if it == feature), "{error}");
        assert!(error.to_string().contains("use rocprofv3"));
    }
}
