//! Where is each thread of a stuck process: at which line of Python, and in which native code?

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::{Value, json};

use crate::support::{
    Fields, Finished, Machine, PYTHONS, PidNamespace, Running, compile, conda_prefix, eventually,
    hsatrace, in_checkout, python,
};

const LIBRARY: &str = "libthreads.so";

/// The function, file and line of each Python frame, by the thread's name.
type Stacks = BTreeMap<String, Vec<[Value; 3]>>;

fn boot() -> Machine {
    let machine = Machine::boot("");
    compile("native_threads.c", "-shared -fPIC", &machine.path(LIBRARY));
    fs::copy(in_checkout("tests/e2e/programs/python_threads.py"), machine.path("threads.py"))
        .unwrap();
    machine
}

fn ready(command: &mut Command) -> Running {
    let program = Running::spawn(command);
    program.until_stderr("ready\n");
    program
}

fn start(machine: &Machine, mut python: Command, groups: &str) -> Running {
    python.args([machine.path("threads.py"), machine.path(LIBRARY)]);
    ready(python.args(groups.split(' ')))
}

/// What `stuck` says of a process, once that passes `is_settled`.
#[track_caller]
fn settled(
    program: &Running,
    stuck: impl Fn(&str) -> Command,
    is_settled: impl Fn(&Value) -> bool,
) -> Value {
    // Stacks are read only while the watch lasts, and a busy machine needs longer for that.
    let mut watch_ms = 50;
    eventually("its threads to settle", || {
        watch_ms = (watch_ms * 2).min(3000);
        let line = format!("stuck -p {} --for {watch_ms}ms --format json", program.pid());
        let process = Finished::run(&mut stuck(&line)).json()[0].take();
        let is_settled = threads(&process).count() > 1 && is_settled(&process);
        if !is_settled {
            threads(&process).for_each(|it| eprintln!("{} {:.300}", it["name"], outline(it)));
        }
        is_settled.then_some(process)
    })
}

fn threads(process: &Value) -> impl Iterator<Item = &Value> {
    process["threads"].as_array().unwrap().iter()
}

fn thread<'a>(process: &'a Value, name: &str) -> &'a Value {
    threads(process).find(|thread| thread["name"] == name).unwrap_or(&Value::Null)
}

fn frames<'a>(thread: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    thread["frames"].as_array().into_iter().flatten().filter(move |frame| frame["kind"] == kind)
}

/// The functions of the test's own programs, innermost first, with Python's in brackets.
fn outline(thread: &Value) -> String {
    let all = thread["frames"].as_array().into_iter().flatten();
    let own = all.filter(|frame| frame["file"].as_str().is_some_and(|it| it.contains("threads")));
    let word = |frame: &Value| match (frame.text("kind"), frame["function"].as_str()) {
        ("python", name) => format!("[{}]", name.unwrap()),
        (_, name) => name.unwrap_or("?").to_owned(),
    };
    own.map(word).collect::<Vec<_>>().join(" ")
}

fn python_stacks(process: &Value) -> Stacks {
    let stack = |thread: &Value| {
        let places = frames(thread, "python")
            .map(|it| ["function", "file", "line"].map(|key| it[key].clone()));
        (thread.text("name").to_owned(), places.collect())
    };
    threads(process).map(stack).collect()
}

fn py_spy(program: &Running) -> Stacks {
    let mut command = Command::new("py-spy");
    command.args(["dump", "--json", "--pid", &program.pid().to_string()]);
    let stack = |thread: &Value| {
        // From 3.13 it shows a frame that Python puts around `__init__`, and hides in tracebacks.
        let frames =
            thread["frames"].as_array().unwrap().iter().filter(|it| it["filename"] != "__init__");
        let places = frames.map(|it| ["name", "filename", "line"].map(|key| it[key].clone()));
        // It lacks the thread's name in some versions, and its id in others.
        let comm = |tid: u64| fs::read_to_string(format!("/proc/{tid}/comm")).unwrap();
        let name = match thread["thread_name"].as_str() {
            Some("MainThread") => comm(program.pid().into()),
            Some(name) => name.to_owned(),
            None => comm(thread.number("os_thread_id")),
        };
        (name.trim_end().to_owned(), places.collect())
    };
    Finished::run(&mut command).code(0).json().as_array().unwrap().iter().map(stack).collect()
}

/// Whether each thread of the groups `asleep` and `spinning` is where it stays.
fn is_in_place(thread: &Value) -> bool {
    match thread["name"].as_str() {
        Some("native_spin") => outline(thread).starts_with("spin"),
        Some("spin") => {
            outline(thread).starts_with("[spin]")
                && thread["syscall"].is_null()
                && thread["unknown"].is_null()
        }
        _ => ["clock_nanosleep", "pselect", "select", "pause"]
            .iter()
            .any(|it| thread["syscall"] == *it),
    }
}

#[track_caller]
fn assert_same(ours: &Stacks, expected: &Stacks, interpreter: &str) {
    assert!(ours.keys().eq(expected.keys()) && ours["deep"].len() > 500, "{interpreter}");
    for (name, stack) in ours {
        assert_eq!(stack, &expected[name], "{name} of {interpreter}");
    }
}

/// The Python frames of the groups `asleep` and `spinning`. It checks the native ones around them.
#[track_caller]
fn whole_stacks(program: &Running, interpreter: &str) -> Stacks {
    let process = settled(program, hsatrace, |process| threads(process).all(is_in_place));
    let interleaved = "rest [called_back] call_back [callback] [named]";
    assert_eq!(outline(thread(&process, "callback")), interleaved, "{interpreter}");
    assert_eq!(outline(thread(&process, "native_spin")), "spin [native_spin] [named]");
    for thread in threads(&process) {
        let files: Vec<_> = frames(thread, "native").map(|frame| frame.text("file")).collect();
        let is_interpreter = |file: &&str| {
            file.rsplit('/').next().unwrap().trim_start_matches("lib").starts_with("python")
        };
        assert!(
            thread["cut"] == false && !files.iter().any(is_interpreter),
            "{interpreter}: {thread}"
        );
        assert!(files[files.len() - 2].contains("/libc.so"), "{interpreter}: {thread}");
    }
    assert_eq!(process["notices"], json!([]));
    python_stacks(&process)
}

#[test]
#[ignore = "needs the suite pythons"]
fn python_frames_are_those_of_py_spy_in_every_version() {
    let machine = boot();
    // Debian's is stripped, and cannot be moved.
    for interpreter in PYTHONS.map(python).into_iter().chain(["/usr/bin/python3".into()]) {
        let program = start(&machine, machine.command(&interpreter), "asleep spinning");
        assert_same(&whole_stacks(&program, &interpreter), &py_spy(&program), &interpreter);
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn a_shared_interpreter_is_read_also_in_a_container() {
    let (machine, namespace) = (boot(), PidNamespace::create());
    for version in ["3.10", "3.13"] {
        let (home, main) = (conda_prefix(&format!("python-{version}")), machine.path("embedder"));
        let link = format!("-Wl,--no-as-needed -L{home}/lib -lpython{version}");
        compile("python_main.c", &link, &main);
        let line =
            |lib: &str| format!("env PYTHONHOME={home} LD_LIBRARY_PATH={lib} {}", main.display());
        let outside =
            start(&machine, machine.command(&line(&format!("{home}/lib"))), "asleep spinning");
        let (ours, expected) = (whole_stacks(&outside, version), py_spy(&outside));
        assert_same(&ours, &expected, version);
        drop(outside);

        // The host has nothing at the path of this libpython.
        let image = machine.path("image");
        fs::create_dir_all(&image).unwrap();
        let script = format!(
            r#"mount --bind {home}/lib image && exec {} "$@""#,
            line(image.to_str().unwrap())
        );
        let mut container = machine.command("unshare --mount --propagation slave sh -c");
        container.args([&script, "sh"]);
        let inside = namespace.within(|| start(&machine, container, "asleep spinning"));
        assert_same(&whole_stacks(&inside, version), &expected, version);
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn an_unknown_interpreter_gets_native_frames_and_a_notice() {
    let machine = boot();
    let unknown = [("3.8", "older than 3.9"), ("3.15", "Python 3.15"), ("3.14t", "free-threaded")];
    for (version, what) in unknown {
        let program = start(&machine, machine.command(&python(version)), "asleep");
        let process =
            settled(&program, hsatrace, |it| outline(thread(it, "callback")) == "rest call_back");
        assert!(process["notices"][0].as_str().unwrap().contains(what), "{}", process["notices"]);
        assert!(python_stacks(&process).values().all(Vec::is_empty), "{version}");
        let mut native = frames(thread(&process, "callback"), "native");
        assert!(native.any(|frame| frame["function"] == "_PyEval_EvalFrameDefault"), "{version}");
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn a_corrupt_chain_of_frames_costs_only_its_own_stack() {
    let machine = boot();
    for version in ["3.9", "3.11", "3.14"] {
        let program = start(&machine, machine.command(&python(version)), "corrupt asleep");
        let process = settled(&program, hsatrace, |process| {
            ["cycle", "garbage"].iter().all(|name| outline(thread(process, name)) == "[corrupt]")
                && outline(thread(process, "rest")) == "[rest] [named]"
        });
        let cut = ["cycle", "garbage", "rest"].map(|name| &thread(&process, name)["cut"]);
        assert_eq!(cut, [true, true, false], "{version}");
        assert!(process["notices"][0].as_str().unwrap().contains("cannot be read"), "{version}");
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn a_cancelled_task_is_whole_or_cut() {
    let machine = boot();
    for version in PYTHONS {
        let program = start(&machine, machine.command(&python(version)), "cancelled");
        let process = settled(&program, hsatrace, |process| {
            let thread = thread(process, "cancelled");
            is_in_place(thread) && outline(thread).starts_with("[rest]")
        });
        let expected = match version {
            // It keeps no link from the coroutine that passes the exception on.
            "3.9" => ("[rest] [inner] [middle]", true),
            _ => ("[rest] [inner] [middle] [outer] [cancelled] [named]", false),
        };
        let thread = thread(&process, "cancelled");
        assert_eq!((&*outline(thread), thread["cut"] == true), expected, "{version}");
        assert_eq!(process["notices"], json!([]), "{version}");
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn a_huge_line_table_costs_only_its_own_line() {
    let machine = boot();
    for version in ["3.9", "3.12"] {
        let program = start(&machine, machine.command(&python(version)), "huge");
        let process = settled(&program, hsatrace, |process| {
            let rests = |it| is_in_place(it) && outline(it).starts_with("[rest]");
            threads(process).all(rests)
        });
        assert_eq!(outline(thread(&process, "huge_table")), "[rest] [padded] [huge_table] [named]");
        for thread in threads(&process) {
            let is_right = |it: &Value| it["line"].is_null() == (it["function"] == "padded");
            assert!(thread["cut"] == false && frames(thread, "python").all(is_right), "{version}");
        }
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn a_thread_that_keeps_moving_is_never_given_a_torn_stack() {
    let machine = boot();
    let whole =
        ["left", "right"].map(|it| format!("work_{it} [in_{it}] [{it}] [alternate] [named]"));
    for version in ["3.9", "3.12"] {
        let program = start(&machine, machine.command(&python(version)), "alternating");
        let is_looping = |it: &Value| outline(thread(it, "alternate")).contains("[alternate]");
        for _ in 0..4 {
            let seen = outline(thread(&settled(&program, hsatrace, is_looping), "alternate"));
            assert!(whole.iter().any(|whole| whole.ends_with(&seen)), "{version}: {seen}");
        }
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn a_thread_whose_calls_end_as_they_are_read_keeps_its_outer_frames() {
    let machine = boot();
    for version in ["3.9", "3.11"] {
        let program = start(&machine, machine.command(&python(version)), "churning");
        settled(&program, hsatrace, |it| outline(thread(it, "churn")).contains("[churn]"));
        for _ in 0..5 {
            let process = settled(&program, hsatrace, |_| true);
            let seen = outline(thread(&process, "churn"));
            assert!(seen.ends_with("[churn] [named]"), "{version}: {seen}");
            assert_eq!(process["notices"], json!([]), "{version}");
        }
    }
}

#[test]
#[ignore = "needs the suite pythons"]
fn a_thread_that_may_not_be_sampled_still_has_its_python_frames() {
    let machine = boot();
    let program = start(&machine, machine.command(&python("3.12")), "spinning");
    let refused = |line: &str| {
        let mut strace = Command::new("strace");
        strace.args("-f --seccomp-bpf -o /dev/null -e trace=perf_event_open".split(' '));
        strace.args(["-e", "inject=perf_event_open:error=EACCES"]);
        strace.arg(hsatrace("").get_program()).args(line.split(' '));
        strace
    };
    let process = settled(&program, refused, |process| {
        let thread = thread(process, "native_spin");
        thread["unknown"].is_string() && outline(thread) == "[native_spin] [named]"
    });
    let thread = thread(&process, "native_spin");
    assert_eq!(frames(thread, "python").last().unwrap()["function"], "_bootstrap");
    assert_eq!((frames(thread, "native").count(), &thread["cut"]), (0, &json!(true)));
}

#[test]
#[ignore = "needs the suite pythons"]
fn the_holder_of_a_lock_is_named_where_it_is_certain() {
    let machine = boot();
    let holders = [
        ("with_plain", Some("holder")),
        ("acquire_second", Some("holder")),
        ("with_rlock", Some("holder")),
        ("twice", Some("twice")),
        ("with_bare", None),
        ("with_lent", None),
        ("with_shared", None),
        ("notified", None),
        ("after_notify", None),
        ("with_orphan", None),
    ];
    for version in PYTHONS {
        let mut program = start(&machine, machine.command(&python(version)), "locks gil");
        let process = settled(&program, hsatrace, |process| {
            let waits = |name| thread(process, name)["waits_for"]["kind"] == "lock";
            let is_inside = |name| outline(thread(process, name)).starts_with(&format!("[{name}]"));
            let innermost = frames(thread(process, "notified"), "python").next();
            innermost.is_some_and(|it| it["function"] == "_acquire_restore")
                && holders.iter().all(|&(name, holder)| {
                    let is_named = thread(process, name)["waits_for"]["holder"].is_number();
                    is_inside(name) && waits(name) && (is_named || holder.is_none())
                })
        });
        for (name, holder) in holders {
            let holder = holder.map(|holder| &thread(&process, holder)["tid"]);
            let expected = json!({"kind": "lock", "holder": holder});
            assert_eq!(thread(&process, name)["waits_for"], expected, "{name} of {version}");
        }

        program.release();
        settled(&program, hsatrace, |process| {
            let expected = json!({"kind": "gil", "holder": thread(process, "keeps_gil")["tid"]});
            thread(process, "wants_gil")["waits_for"] == expected
        });
    }
}

#[test]
fn a_program_with_no_python_has_its_native_frames_and_the_kernel_s() {
    let machine = Machine::boot("");
    let deep = format!("rest {}deep begin", "descend ".repeat(5001));
    for flags in ["-fomit-frame-pointer", "-fno-omit-frame-pointer"] {
        let path = machine.path("threads");
        compile("native_threads.c", flags, &path);
        let program = ready(&mut machine.enter(Command::new(path)));
        let process = settled(&program, hsatrace, |process| {
            let starts = |name, start| outline(thread(process, name)).starts_with(start);
            let is_in_kernel = |name| frames(thread(process, name), "kernel").next().is_some();
            starts("deep", "rest")
                && starts("deep-spin", "spin")
                && starts("spin", "spin")
                && ["variable", "indirect", "opaque", "signalled"]
                    .iter()
                    .all(|name| thread(process, name)["syscall"] == "pause")
                && thread(process, "forking")["state"] == "uninterruptible"
                && is_in_kernel("driver")
        });
        let seen = |name| (outline(thread(&process, name)), thread(&process, name)["cut"] == true);
        assert!(seen("deep") == (deep.clone(), false), "{flags}: {:.200}", seen("deep").0);
        assert_eq!(seen("variable"), ("rest_in_array variable begin".into(), false), "{flags}");
        assert_eq!(seen("indirect"), ("maybe_rest".into(), true), "{flags}");
        assert_eq!(seen("opaque"), ("maybe_stay".into(), true), "{flags}");
        assert_eq!(seen("signalled"), ("rest_in_array".into(), true), "{flags}");
        assert_eq!(seen("spin"), ("spin begin".into(), false), "{flags}");
        assert_eq!(seen("driver"), ("driver begin".into(), false), "{flags}");
        // A sample holds only the top of a running thread's stack.
        assert!(seen("deep-spin").1 && !seen("deep-spin").0.ends_with("begin"), "{flags}");

        let in_kernel = |name, part| {
            frames(thread(&process, name), "kernel").any(|it| it.text("function").contains(part))
        };
        assert!(in_kernel("driver", "ioctl") && in_kernel("forking", "fork"), "{flags}");
        assert_eq!(thread(&process, "driver")["frames"][0]["kind"], "kernel");
        assert!(!in_kernel("deep", "") && process["notices"] == json!([]), "{flags}");
    }
}
