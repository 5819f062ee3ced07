//! "Can I leave it running for a week, and open what it wrote?"

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    process::Command,
};

use hsatrace_analysis::synthetic::Job;
use hsatrace_trace::{Reader, Record, Writer};
use rustix::fs::{OFlags, fcntl_setfl};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    Fields, Finished, Machine, PidNamespace, Recording, Running, Signal, Workload, eventually,
    hsatrace, perfetto_rows,
};

#[test]
fn ever_new_markers_into_a_slow_output_take_bounded_memory_and_what_is_lost_is_counted() {
    /// Their texts alone are 100 MB.
    const RECEIVED: u64 = 500_000;
    const GROWTH_KIB: u64 = 80 << 10;
    let machine = Machine::boot("");
    Finished::run(&mut machine.command("mkfifo pipe")).code(0);
    let mut options = File::options();
    let pipe =
        options.read(true).custom_flags(libc::O_NONBLOCK).open(machine.path("pipe")).unwrap();
    let mut flood = machine.start("roctx-flood --until-term");
    let line = format!("record -p {} --trace marker --buffer-size 1MiB -o pipe", flood.pid());
    let tracer = Running::spawn(&mut machine.hsatrace(&line));
    tracer.until_stderr("hsatrace: attached");
    let before = [tracer.status_kib("VmRSS"), flood.status_kib("VmRSS")];

    // Nothing is read until there are more markers than the tracer can hold.
    flood.release();
    flood.until_logged("step", 15);
    fcntl_setfl(&pipe, OFlags::empty()).unwrap();
    let (mut received, mut lost, mut emitted) = (0, 0, 0);
    for record in Reader::new(pipe).unwrap() {
        match record.unwrap() {
            Record::Marker(_) => received += 1,
            Record::Loss(loss) if loss.what == "marker" => lost += loss.count.unwrap(),
            _ => {}
        }
        if received == RECEIVED && emitted == 0 {
            let peaks = [tracer.status_kib("VmHWM"), flood.status_kib("VmHWM")];
            assert!(peaks[0] < before[0] + GROWTH_KIB, "{before:?} {peaks:?}");
            assert!(peaks[1] < before[1] + 1024, "{before:?} {peaks:?}");
            flood.signal(Signal::TERM);
            flood.until_logged("done", 1);
            emitted = flood.log().one("thread").number("dispatches");
            flood.release();
        }
    }
    assert!(lost > 0);
    assert_eq!(received + lost, emitted);
    tracer.wait().code(0);
}

#[test]
fn under_all_hundreds_of_processes_leave_descriptors_probes_and_memory_as_they_were() {
    let (machine, namespace) = (Machine::boot(""), PidNamespace::create());
    let hsatrace = PidNamespace::hsatrace(&machine);
    let recording = namespace.within(|| Recording::start(hsatrace, "--all --buffer-size 1MiB"));
    let count =
        |folder| fs::read_dir(format!("/proc/{}/{folder}", recording.pid())).unwrap().count();
    // Each probe is held by a descriptor.
    let baseline = [count("fd"), count("task")];
    let resident_kib = [1, 10].map(|tens| {
        let script = "seq $0 | xargs -P 10 -I{} env LD_PRELOAD=libhsa-runtime64.so.1 \
            kfd-open --ms 100 --log /dev/null";
        let mut brief = machine.command("sh -c");
        namespace.within(|| Finished::run(brief.arg(script).arg((20 * tens).to_string()))).code(0);
        for _ in 0..tens {
            let mut hung = namespace.within(|| machine.start("hsa-load --count 200 --hang-at 0"));
            hung.release();
            hung.until_logged("dispatch", 200);
        }
        let is_back = || count("fd") <= baseline[0] && count("task") <= baseline[1];
        eventually("the baseline", || is_back().then_some(()));
        recording.status_kib("RssAnon")
    });
    assert!(resident_kib[1] < resident_kib[0] + (8 << 10), "{resident_kib:?}");

    let trace = recording.stop();
    let numbers = |kind| trace.of(kind).map(|r| r.number("process")).collect::<BTreeSet<_>>();
    assert_eq!(numbers("process"), numbers("exit"));
    let pids: BTreeSet<_> = trace.of("exit").map(|exit| exit.number("pid")).collect();
    assert_eq!(pids.len(), trace.of("exit").count(), "a process ended twice");
    assert!(pids.len() > 20, "only {} were found", pids.len());
}

#[test]
fn a_reused_pid_is_a_new_process_also_in_exports() {
    const PID: u32 = 5000;
    for options in ["--trace dispatch", "--no-probes"] {
        let (machine, namespace) = (Machine::boot(""), PidNamespace::create());
        let start = |count| -> Workload {
            namespace.give_next(PID);
            namespace.within(|| machine.start(&format!("hsa-load --count {count}")))
        };
        let mut first = start(10);
        let tracer = PidNamespace::hsatrace(&machine);
        namespace.give_next(100);
        let recording = namespace.within(|| Recording::start(tracer, &format!("--all {options}")));
        let until_named = |count| {
            recording.until_saved(|trace| {
                trace.of("dispatch").filter(|seen| seen["symbol"].is_string()).count() == count
            })
        };
        first.run();
        until_named(10);
        // So no search ever finds the pid free.
        recording.freeze();
        first.finish();
        let mut second = start(20);
        recording.signal(Signal::CONT);
        recording.until_saved(|trace| trace.of("queue").any(|queue| queue["process"] == 2));
        second.run();
        until_named(30);
        second.finish();
        let trace = recording.stop();

        let named = trace.only(|seen| seen["kind"] == "dispatch" && seen["symbol"].is_string());
        let of =
            |number| named.iter().filter(|d| d["process"] == number && d["pid"] == PID).count();
        assert_eq!([1, 2].map(of), [10, 20]);
        assert_eq!(trace.of("exit").count(), 2);
        trace.view(&format!("export --format csv -o {}", machine.path("csv").display()));
        let files = fs::read_dir(machine.path("csv")).unwrap().map(|file| file.unwrap().path());
        let tables = files.filter(|path| path.to_string_lossy().ends_with("kernel_trace.csv"));
        let adds =
            tables.map(|path| fs::read_to_string(path).unwrap().matches("vector_add").count());
        assert_eq!(adds.collect::<BTreeSet<_>>(), [2, 4].into());
    }
}

#[test]
fn a_full_disk_gives_status_1_and_what_was_saved_opens() {
    let machine = Machine::boot("");
    Finished::run(machine.command("sh -c").arg("mkdir small && mount -t tmpfs -o size=1m x small"))
        .code(0);
    let small = machine.inner_path(&machine.path("small").to_string_lossy());
    let mut workload = machine.start("hsa-load --quiet --rate 2000 --until-term");
    workload.release();
    let tracers =
        ["record -o small/out.hsat", "trace --calls hsa_init -o small/out.txt"].map(|line| {
            Running::spawn(&mut machine.hsatrace(&format!("{line} -p {}", workload.pid())))
        });
    let dump = || Finished::run(hsatrace("dump").arg(small.join("out.hsat")));
    let saved = eventually("a saved dispatch", || {
        Some(dump().records().of("dispatch").count()).filter(|&count| count > 0)
    });
    tracers[1].until_stderr("hsatrace: attached");
    fs::write(small.join("filler"), vec![0; 1 << 20]).unwrap_err();

    for tracer in tracers {
        tracer.wait().code(1).says("small/out.").says("No space left").says("free some space");
    }
    assert!(dump().code(0).says("cut short").records().of("dispatch").count() >= saved);
    workload.signal(Signal::TERM);
    workload.finish();
}

/// `cargo xtask bench offline` measures every format, on ten million records.
#[test]
fn a_trace_larger_than_memory_is_converted_and_a_window_of_it_opens() {
    const RECORDS: usize = 2_000_000;
    const LIMIT_BYTES: usize = 160 << 20;
    assert!(RECORDS * size_of::<Record>() > 2 * LIMIT_BYTES);
    let directory = TempDir::new().unwrap();
    let mut writer = Writer::new(File::create(directory.path().join("long")).unwrap()).unwrap();
    Job::default().records(RECORDS as _).for_each(|record| writer.write(&record).unwrap());
    writer.finish().unwrap();
    for arguments in ["-o whole", "--from 20s --to 21s -o window"] {
        let mut limited = Command::new("prlimit");
        limited.arg(format!("--data={LIMIT_BYTES}")).arg(hsatrace("").get_program());
        limited.args(["export", "long", "--format", "perfetto"]).args(arguments.split(' '));
        Finished::run(limited.current_dir(&directory)).code(0);
    }
    let query = "select round((max(ts) - min(ts)) / 1e9) from slice";
    assert_eq!(perfetto_rows(&directory.path().join("window"), query), json!([[1]]));
}
