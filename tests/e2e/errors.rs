//! "Why did that not work, and what do I do?"

use std::{
    fs::{self, File},
    os::unix::process::ExitStatusExt,
};

use crate::support::{Finished, Machine, Running, Signal, Trace, hsatrace};

#[test]
fn without_privileges() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-load");
    for options in ["", "--no-probes"] {
        let line = format!("hsatrace record -o out.hsat -p {} {options}", workload.pid());
        Finished::run(&mut machine.unprivileged(&line)).code(1).says("no permission").says("sudo");
        assert!(!machine.path("out.hsat").exists());
    }
}

#[test]
fn no_such_pid_leaves_an_earlier_trace_alone() {
    let machine = Machine::boot("");
    fs::write(machine.path("out.hsat"), "earlier").unwrap();
    // No pid reaches the kernel's limit.
    let mut record = machine.hsatrace("record -o out.hsat -p 4194304");
    Finished::run(&mut record).code(1).says("no process 4194304");
    assert_eq!(fs::read_to_string(machine.path("out.hsat")).unwrap(), "earlier");
}

#[test]
fn an_unwritable_output_is_refused_before_the_command_runs() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-load");
    Finished::run(machine.command("sh -c").arg("mkdir ro && mount -t tmpfs -o ro x ro")).code(0);
    for (path, fix) in
        [("missing/out.hsat", "create its directory"), ("ro/out.hsat", "you can write")]
    {
        let mut attach = machine.hsatrace(&format!("record -o {path} -p {}", workload.pid()));
        let refusal = Finished::run(&mut attach).code(1).says(path).says(fix);
        assert!(!refusal.stderr.contains("attached"), "{}", refusal.stderr);

        let mut launch = machine.hsatrace(&format!("record -o {path} -- touch ran"));
        Finished::run(&mut launch).code(125).says(path);
        assert!(!machine.path("ran").exists());
    }
}

#[test]
fn an_interrupted_export_leaves_nothing_behind_and_an_ignored_signal_stays_ignored() {
    let directory = tempfile::TempDir::new().unwrap();
    let input = directory.path().join("input");
    Finished::run(std::process::Command::new("mkfifo").arg(&input)).code(0);
    // The export waits for ever for what this would write.
    let _writer = File::options().read(true).write(true).open(input).unwrap();
    let entries = || fs::read_dir(&directory).unwrap().count();
    for (format, signal) in [("perfetto", Signal::INT), ("csv", Signal::TERM)] {
        let mut export = std::process::Command::new("env");
        export.args(["--default-signal", "--ignore-signal=HUP"]).arg(hsatrace("").get_program());
        export.args(["export", "input", "-o", "out", "--format", format]);
        let export = Running::spawn(export.current_dir(&directory));
        export.until("its staging", |_| entries() == 2);
        export.signal(Signal::HUP);
        export.signal(signal);
        assert_eq!((export.wait().status.signal(), entries()), (Some(signal.as_raw()), 1));
    }
}

#[test]
fn a_command_that_does_not_exist() {
    let machine = Machine::boot("");
    let mut record = machine.hsatrace("record -o out.hsat -- ./no-such-program");
    Finished::run(&mut record).code(125).says("cannot run ./no-such-program");
}

#[test]
fn wrong_usage() {
    for (arguments, hint) in [
        ("record", "-p PID"),
        ("record -p 4194304 --trace kernels", "dispatch"),
        ("record -p 4194304 --duration soon", "--duration"),
        ("record -p 4194304 --buffer-size 1", "16KiB"),
        ("report", "FILE"),
    ] {
        Finished::run(&mut hsatrace(arguments)).code(2).says(hint);
    }
}

#[test]
fn a_file_that_is_missing_foreign_damaged_or_newer() {
    let machine = Machine::boot("");
    let trace = Trace::of_run(&mut machine.start("hsa-load --count 1"), "");
    let good = fs::read(&trace.path).unwrap();
    // The header is eight bytes of magic, the version, and a checksum of both.
    let mut newer = [&good[..8], &99u32.to_le_bytes()].concat();
    newer.extend(crc32fast::hash(&newer).to_le_bytes());
    let files: [(&[u8], &str); 4] = [
        (b"", "empty"),
        (b"some notes\n", "not a trace"),
        (&good[..24], "damaged"),
        (&newer, "upgrade hsatrace"),
    ];
    for command in ["dump", "report"] {
        let read =
            |name| Finished::run(hsatrace(command).arg(machine.path(name))).code(1).says(name);
        read("missing.hsat").says("No such file");
        for (bytes, cause) in files {
            fs::write(machine.path("bad.hsat"), bytes).unwrap();
            read("bad.hsat").says(cause);
        }
    }
}
