//! What does each thread wait for, and is that a hang?

use std::{fs, os::unix::fs::PermissionsExt, thread, time::Duration};

use serde_json::{Value, json};

use crate::support::{Fields, Finished, Machine, Workload, eventually, hsatrace, in_checkout};

fn stuck(workload: &Workload, options: &str) -> Finished {
    Finished::run(&mut hsatrace(&format!("stuck -p {} --for 300ms {options}", workload.pid())))
}

fn named<'a>(process: &'a Value, name: &str) -> &'a Value {
    process["threads"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == name)
        .unwrap_or(&Value::Null)
}

#[test]
fn each_wait_is_named_and_a_server_that_waits_is_no_hang() {
    let machine = Machine::boot("");
    let program = in_checkout("tests/e2e/programs/waits.py");
    let workload =
        Workload::start(machine.command(&format!("/usr/bin/python3 {}", program.display())));
    let ready = workload.log().one("ready").clone();
    let address = |end: &str| format!("127.0.0.1:{}", ready[end]);
    let page = eventually("every wait", || {
        let run = stuck(&workload, "--format json");
        let process = run.json()[0].take();
        let threads = process["threads"].as_array().unwrap();
        let paused = threads.iter().find(|thread| thread["syscall"] == "pause");
        let expected = json!({
            "mutex": {"kind": "lock", "holder": workload.pid()},
            "join": {"kind": "thread", "tid": paused.map(|thread| &thread["tid"])},
            "sleep": {"kind": "sleep"},
            "spin": {"kind": "spin"},
            "accept": {"kind": "socket", "local": address("server"), "peer": null},
            "recv": {"kind": "socket", "local": address("client"), "peer": address("server")},
            "open": {"kind": "file", "path": "fifo"},
            "flock": {"kind": "file-lock", "path": machine.path("lock"), "holder": ready["child"]},
            "child": {"kind": "child", "pids": [ready["child"]]},
        });
        let names = expected.as_object().unwrap().keys();
        let seen: Value =
            names.map(|name| (name, named(&process, name)["waits_for"].clone())).collect();
        eprintln!("{seen}");
        assert_eq!(json!([process["state"], process["suspect"]]), json!(["idle", false]));
        fs::write(machine.path("seen.json"), &run.stdout).unwrap();
        let semaphore = named(&process, "semaphore");
        assert_ne!(semaphore["waits_for"]["kind"], "thread");
        // On a busy machine, the thread that spins may get too little time to be sampled.
        let is_read = threads.iter().all(|thread| thread["unread"] == false);
        (seen == expected && semaphore["syscall"] == "futex" && is_read).then(|| {
            run.code(0);
            Finished::run(&mut machine.hsatrace("stuck --stacks --merge seen.json")).code(0).stdout
        })
    });
    for text in [
        "(mutex), waiting for a lock that the main thread holds\n",
        &format!("(recv), waiting for a socket to {}\n", address("server")),
        &format!("(child), waiting for its child, pid {}\n", ready["child"]),
        "(spin), spinning or computing\n",
        ")    sys.stdin.readline()  # password=***\n",
    ] {
        assert!(page.contains(text), "no {text:?} in {page}");
    }
}

#[test]
fn a_source_line_is_given_only_if_its_user_can_read_it_and_it_is_unchanged() {
    let machine = Machine::boot("");
    let file = machine.path("job.py");
    let program = "import os\nos.open('/dev/kfd', os.O_RDWR)\nprint('{\"ev\":\"ready\"}', flush=True)\n\
                   exec(compile('input()', os.environ['NAME'], 'exec'))\n";
    fs::write(&file, program).unwrap();
    let [open, secret] = [("open.py", 0o644), ("secret.py", 0o640)].map(|(name, mode)| {
        fs::write(machine.path(name), "the_first_line()\n").unwrap();
        fs::set_permissions(machine.path(name), fs::Permissions::from_mode(mode)).unwrap();
        Workload::start(machine.unprivileged(&format!("env NAME={name} /usr/bin/python3 job.py")))
    });
    let source = |workload: &Workload| {
        eventually("its wait", || {
            let main = stuck(workload, "--format json").json()[0]["threads"][0].take();
            (main["syscall"] == "read").then(|| main["source"].clone())
        })
    };
    assert_eq!([&open, &secret].map(source), [json!("the_first_line()"), Value::Null]);
    fs::write(machine.path("open.py"), "another_line()\n").unwrap();
    assert_eq!(source(&open), Value::Null);
}

#[test]
fn a_thread_that_stays_in_a_call_hangs_and_a_loop_of_calls_does_not() {
    let machine = Machine::boot("");
    let stalled = |on: &str| {
        let mut workload = machine.start(&format!("hsa-stall --on {on}"));
        workload.release();
        workload.until_logged("stalled", 1);
        workload
    };
    let waits = stalled("host-signal");
    let process = eventually("the call", || {
        let process = stuck(&waits, "--format json").json()[0].take();
        (process["threads"][0]["stayed"] == true && process["state"] != "progressing")
            .then_some(process)
    });
    let main = &process["threads"][0];
    assert_eq!(json!([process["state"], process["suspect"]]), json!(["waiting", true]));
    assert_eq!(main["waits_for"], json!({"kind": "driver", "ioctl": "AMDKFD_IOC_WAIT_EVENTS"}));
    let page =
        eventually("the same", || Some(stuck(&waits, "")).filter(|it| it.status.code() == Some(3)))
            .stdout;
    assert!(
        page.lines().next().unwrap().contains(&format!("is still in {}", main.text("call"))),
        "{page}"
    );
    for on in ["polling", "polling --spin"] {
        let loops = stalled(on);
        eventually("a look inside the call", || {
            let process = stuck(&loops, "--format json").json()[0].take();
            assert_ne!(process["state"], "waiting", "{on}");
            process["waiting_in"].is_string().then_some(())
        });
    }
}

#[test]
fn the_driver_the_limits_and_unlike_libraries_are_told_of_where_a_job_hangs() {
    let machine = Machine::boot("--gpus 2");
    // The same RCCL, but for its build id.
    let (mut library, id) =
        (fs::read(crate::support::built("librccl.so.1")).unwrap(), b"\x03\0\0\0GNU\0");
    let place = library.windows(id.len()).position(|it| it == id).unwrap() + id.len();
    library[place..][..6].fill(0xab);
    fs::write(machine.path("librccl.so.1"), library).unwrap();
    let preload = format!(
        "LD_PRELOAD=/dev/.softgpu/build/libsoftgpu-shim.so:{}",
        machine.path("librccl.so.1").display()
    );
    let mut ranks = [(0, ""), (1, &*preload)].map(|(rank, more)| {
        machine
            .start(&format!("env RANK={rank} WORLD_SIZE=2 {more} hip-train --hang-at 1 --absent 1"))
    });
    let [first, second] = ranks.each_ref().map(|rank| rank.pid());
    let open = fs::read_dir(format!("/proc/{second}/fd")).unwrap().count();
    Finished::run(&mut machine.command(&format!("prlimit --pid {second} --nofile={}:", open + 2)))
        .code(0);
    let stuck = || Finished::run(&mut hsatrace(&format!("stuck -p {first},{second} --for 300ms")));
    assert!(!stuck().code(0).stdout.contains("descriptors"));
    for rank in &mut ranks {
        rank.release();
        rank.until_logged("stalled", 1);
    }
    let stats =
        fs::read_dir(machine.inner_path(&format!("/sys/class/kfd/kfd/proc/{first}"))).unwrap();
    let stats = stats.flatten().find(|it| it.file_name().to_string_lossy().starts_with("stats_"));
    let (file, mut evicted_ms) = (stats.unwrap().path().join("evicted_ms"), 100_000);
    let page = eventually("an eviction", || {
        thread::scope(|scope| {
            let run = scope.spawn(stuck);
            while !run.is_finished() {
                evicted_ms += 1;
                fs::write(&file, evicted_ms.to_string()).unwrap();
                thread::sleep(Duration::from_millis(20));
            }
            Some(run.join().unwrap().stdout).filter(|page| page.contains("off the GPU"))
        })
    });
    for text in [
        "\nThis is judged by queues alone",
        "\nOf rank 0: the driver had its queues off the GPU for ",
        &format!(" descriptors open, of {} (`ulimit -n`).\n", open + 2),
        "rank 1 (1, build abababababab)",
    ] {
        assert!(page.contains(text), "no {text:?} in {page}");
    }
}
