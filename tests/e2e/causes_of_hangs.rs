//! Which rank is the cause, in which collective, and at which line? Four ranks in Python hang in
//! one way after another. The software GPU does not couple ranks, so it is told which kernels wait.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    collectives::REAL_RCCL,
    support::{Daemon, Finished, Machine, Workload, eventually, hsatrace},
};

const ALL: &[usize] = &[0, 1, 2, 3];
const OTHERS: &[usize] = &[0, 1, 3];
const MIB: usize = 1 << 18;

struct Job<'a> {
    machine: &'a Machine,
    ranks: Vec<Workload>,
    /// How many lines each has been sent.
    lines: [usize; 4],
}

/// What `stuck` printed.
struct Said {
    processes: Value,
    page: String,
}

impl<'a> Job<'a> {
    fn start(machine: &'a Machine, has_rank: bool) -> Self {
        let start = |rank| {
            let place = if has_rank { format!("RANK={rank} WORLD_SIZE=4") } else { String::new() };
            Workload::spawn(machine.command(&format!("env {REAL_RCCL} {place} hip-rank {rank} 4")))
        };
        // Pids must not stand in for ranks.
        let [c, a, d, b] = [2, 0, 3, 1].map(start);
        let ranks = vec![a, b, c, d];
        ranks.iter().for_each(|rank| rank.until_logged("ready", 1));
        Self { machine, ranks, lines: [0; 4] }
    }

    /// Returns once these ranks have reached the line's last step.
    fn begin(&mut self, ranks: &[usize], line: &str) {
        for &rank in ranks {
            self.ranks[rank].send(line);
            self.lines[rank] += 1;
        }
        ranks.iter().for_each(|&rank| self.ranks[rank].until_logged("began", self.lines[rank]));
    }

    fn finish(&self) {
        self.ranks.iter().zip(self.lines).for_each(|(rank, lines)| rank.until_logged("did", lines));
    }

    fn run(&mut self, ranks: &[usize], line: &str) {
        self.begin(ranks, line);
        self.finish();
    }

    fn hold(&self) {
        self.machine.control("hold ncclDevKernel");
    }

    fn release(&self) {
        self.machine.control("release");
        self.finish();
    }

    fn stuck(&self, ranks: &[usize], options: &str) -> Finished {
        let pids = Vec::from_iter(ranks.iter().map(|&rank| self.ranks[rank].pid().to_string()));
        Finished::run(&mut hsatrace(&format!("stuck -p {} --for 300ms {options}", pids.join(","))))
    }

    fn merge(&self, files: &[String], options: &str) -> Finished {
        let paths = (0..files.len()).map(|place| self.machine.path(&format!("{place}.json")));
        paths.clone().zip(files).for_each(|(path, text)| fs::write(path, text).unwrap());
        Finished::run(hsatrace(&format!("stuck {options} --merge")).args(paths)).code(3)
    }

    /// Waits until the ranks' states are these, and then requires exactly these suspects.
    #[track_caller]
    fn hangs(&self, states: [&str; 4], suspects: &[usize]) -> Said {
        let json = eventually("the hang", || {
            let run = self.stuck(ALL, "--format json");
            let (all, last) = (run.json(), run.stdout);
            let seen = Vec::from_iter(
                all.as_array()
                    .unwrap()
                    .iter()
                    .map(|it| json!([it["rank"], it["state"], it["pid"]])),
            );
            eprintln!("{}", json!(seen));
            let live = (0..4).filter(|&rank| states[rank] != "dead");
            let expected = live.map(|rank| json!([rank, states[rank], self.ranks[rank].pid()]));
            (expected.eq(seen) && all.as_array().unwrap().iter().all(is_settled)).then_some(last)
        });
        let said = Said {
            processes: serde_json::from_str(&json).unwrap(),
            page: self.merge(&[json], "").stdout,
        };
        eprintln!("{}", said.page);
        assert_eq!(said.suspects(), suspects, "{}", said.page);
        said
    }

    /// Requires the same from a file for each rank.
    #[track_caller]
    fn merges_alike(&self, ranks: &[usize], said: &Said) {
        let file = |&rank: &usize| {
            eventually("the rank to be seen as before", || {
                let run = self.stuck(&[rank], "--format json");
                let before =
                    said.processes.as_array().unwrap().iter().find(|it| it["rank"] == rank);
                let waits = |process: &Value| process["state"] == "waiting";
                (waits(&run.json()[0]) == waits(before.unwrap())).then_some(run.stdout)
            })
        };
        let files = Vec::from_iter(ranks.iter().map(file));
        let merged = Said {
            processes: self.merge(&files, "--format json").json(),
            page: self.merge(&files, "").stdout,
        };
        assert_eq!((merged.suspects(), merged.line(0)), (said.suspects(), said.line(0)));
    }

    fn cause(&self, rank: usize, why: &str) -> String {
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        format!(
            "Rank {rank} (pid {} on {}) is the cause: {why}.",
            self.ranks[rank].pid(),
            host.trim()
        )
    }

    #[track_caller]
    fn has_no_suspect(&self, state: &str) {
        let run = eventually("the ranks' state", || {
            let run = self.stuck(ALL, "--format json");
            assert!(!run.stdout.contains(r#""suspect":true"#), "{}", run.stdout);
            run.json().as_array().unwrap().iter().all(|it| it["state"] == state).then_some(run)
        });
        run.code(0);
    }
}

/// Its main thread's place is known, unless that has been stopped where it cannot be unwound.
fn is_settled(process: &Value) -> bool {
    let main = &process["threads"][0];
    (main["unknown"].is_null() || main["state"] == "stopped")
        && (process["state"] != "absent" || main["state"] != "running")
}

impl Said {
    fn suspects(&self) -> Vec<usize> {
        let suspects = self.processes.as_array().unwrap().iter().filter(|it| it["suspect"] == true);
        suspects.map(|it| it["rank"].as_u64().unwrap() as usize).collect()
    }

    fn line(&self, number: usize) -> &str {
        self.page.lines().nth(number).unwrap()
    }

    /// The communicator in which a rank has an operation pending.
    fn pending(&self, rank: usize) -> &Value {
        let communicators = self.processes[rank]["communicators"].as_array().unwrap();
        communicators.iter().find(|it| !it["pending"].is_null()).unwrap()
    }
}

const WAITING: [&str; 4] = ["waiting"; 4];
const ABSENT: [&str; 4] = ["waiting", "waiting", "absent", "waiting"];

#[test]
#[ignore = "needs the real RCCL"]
fn on_the_real_rccl_the_cause_is_named() {
    let machine = Machine::boot_alone("--gpus 4");
    let mut job = one_hang_after_another(&machine, true);
    each_operation_has_its_kind_and_size(&mut job);
    the_daemon_saves_the_verdict(&mut job);
    a_dead_rank(job);
}

#[test]
#[ignore = "needs the real RCCL"]
fn on_the_real_rccl_the_cause_is_named_among_workers_that_have_no_rank() {
    let machine = Machine::boot_alone("--gpus 4");
    a_dead_rank(one_hang_after_another(&machine, false));
}

fn one_hang_after_another(machine: &Machine, has_rank: bool) -> Job<'_> {
    let mut job = Job::start(machine, has_rank);
    a_rank_that_never_joins(&mut job);
    // Pairs for tensor and for data parallelism. The first use of each connects its ranks.
    (0..4).for_each(|rank| job.begin(&[rank], &format!("split tp {} 0", rank / 2)));
    (0..4).for_each(|rank| job.begin(&[rank], &format!("split dp {} 0", rank % 2)));
    let step = format!(
        "all_reduce tp {MIB}; all_reduce dp {MIB}; all_reduce world {MIB}; all_gather world {MIB}; sync"
    );
    job.run(ALL, &format!("{step}; fork"));
    job.has_no_suspect("idle");
    a_blocked_rank_among_pairs(&mut job);
    another_collective_or_size(&mut job);
    a_cycle(&mut job);
    a_hung_gpu_and_a_stopped_rank(&mut job);
    a_rank_that_skips_two_collectives(&mut job);
    // The ranks stop after unequal numbers of steps, so these have a communicator of their own.
    job.begin(ALL, "split spare 0 0; all_reduce spare 1024; train spare");
    job.has_no_suspect("progressing");
    job.ranks.iter_mut().for_each(|rank| rank.release());
    job.finish();
    job.run(ALL, "destroy spare");
    // A communicator that has been freed is not listed.
    let first = job.stuck(&[0], "--format json").json()[0].take();
    assert_eq!(first["communicators"].as_array().unwrap().len(), 3);
    job
}

fn a_rank_that_never_joins(job: &mut Job) {
    job.begin(&[2], "next_batch");
    job.begin(OTHERS, "init world");
    let said = eventually("the communicators", || {
        let all = job.stuck(ALL, "--format json").json();
        let sizes = all.as_array().unwrap().iter().filter(|it| it["communicators"][0]["size"] == 4);
        (sizes.count() == 3).then(|| job.hangs(ABSENT, &[2]))
    });
    let why = "it has not joined ncclCommInitRank, in which ranks 0-1,3 wait";
    assert_eq!(said.line(0), job.cause(2, why));
    job.merges_alike(ALL, &said);
    job.ranks[2].release();
    // The others spin, and would take the cores while it loads its kernels.
    OTHERS.iter().for_each(|&rank| job.ranks[rank].freeze());
    job.begin(&[2], "alone; init world");
    OTHERS.iter().for_each(|&rank| job.ranks[rank].signal(Signal::CONT));
    job.finish();
}

fn a_blocked_rank_among_pairs(job: &mut Job) {
    job.run(&[0, 1], &format!("all_reduce tp {MIB}; sync"));
    job.hold();
    job.begin(&[2], "next_batch");
    job.begin(&[3], &format!("all_reduce tp {}; all_reduce dp {MIB}; sync", 4 * MIB));
    job.begin(&[1], &format!("all_reduce dp {MIB}; sync"));
    // Rank 0 is in no wait, and nobody waits for it.
    let said = job.hangs(["idle", "waiting", "absent", "waiting"], &[2]);
    let why = "it has not joined all-reduce #2 (4 MiB), in which rank 3 waits";
    assert_eq!(said.line(0), job.cause(2, why));
    assert_eq!(said.line(1), "Rank 1 waits for rank 3 in all-reduce #2 (1 MiB).");
    let threads = said.processes[2]["threads"].as_array().unwrap();
    let loader = &threads.iter().find(|thread| thread["name"] == "loader").unwrap()["tid"];
    let waits =
        format!("  rank 2, main thread, waiting for a lock that thread {loader} (loader) holds");
    assert_eq!(said.line(2), waits);
    assert!(
        said.line(3).starts_with("    next_batch (hip-rank:")
            && said.line(3).ends_with(")    with self.lock:")
    );
    let (pair, theirs) = (said.pending(3), said.processes[2]["communicators"].as_array().unwrap());
    let theirs = theirs.iter().find(|it| it["id"] == pair["id"]).unwrap();
    let brief = |it: &Value| {
        json!([it["rank"], it["size"], it["operations"]["all_reduce"], it["pending"]["bytes"]])
    };
    assert_eq!([pair, theirs].map(brief), [json!([1, 2, 2, 4 << 20]), json!([0, 2, 1, null])]);

    job.begin(&[0], &format!("all_reduce dp {MIB}; sync"));
    let said = job.hangs(ABSENT, &[2]);
    job.merges_alike(ALL, &said);
    job.ranks[2].release();
    job.begin(&[2], &format!("all_reduce tp {}; all_reduce dp {MIB}; sync", 4 * MIB));
    job.release();
}

fn another_collective_or_size(job: &mut Job) {
    let (reduce, gather) =
        (format!("all_reduce world {MIB}; sync"), format!("all_gather world {MIB}; sync"));
    job.hold();
    job.begin(OTHERS, &reduce);
    job.begin(&[2], &gather);
    let said = job.hangs(WAITING, &[2]);
    let why = "it is in all-gather #2 (1 MiB), while ranks 0-1,3 are in all-reduce #2 (1 MiB) of the \
               same communicator, so they wait for each other";
    assert_eq!(said.line(0), job.cause(2, why));
    job.merges_alike(ALL, &said);
    job.release();
    job.begin(OTHERS, &gather);
    job.run(&[2], &reduce);

    job.hold();
    job.begin(OTHERS, &reduce);
    job.begin(&[2], &format!("all_reduce world {}; sync", MIB + 1));
    let said = job.hangs(WAITING, &[2]);
    assert!(said.line(0).contains("cause: it is in all-reduce #3 (1,048,580 bytes), while"));
    job.merges_alike(ALL, &said);
    job.release();
}

fn a_cycle(job: &mut Job) {
    job.run(&[0, 1], &format!("all_reduce tp {MIB}; sync"));
    job.hold();
    job.begin(&[0, 1], &format!("all_reduce world {MIB}; sync"));
    job.begin(&[2], &format!("all_reduce tp {MIB}; all_reduce world {MIB}; sync"));
    job.begin(&[3], &format!("all_reduce world {MIB}; all_reduce tp {MIB}; sync"));
    let said = job.hangs(WAITING, &[2, 3]);
    let cycle = "Ranks 2-3 are the cause: rank 3 is in all-reduce #4 (1 MiB), while rank 2 is in \
                 all-reduce #3 (1 MiB) of another communicator, so they wait for each other.";
    assert_eq!(
        [said.line(0), said.line(1)],
        [cycle, "Ranks 0-1 wait for rank 2 in all-reduce #4 (1 MiB)."]
    );
    job.merges_alike(ALL, &said);
    job.release();
}

fn a_hung_gpu_and_a_stopped_rank(job: &mut Job) {
    let reduce = format!("all_reduce world {MIB}; sync");
    job.begin(&[2], "hang_gpu; keep_busy");
    let alone = job.hangs(["idle", "idle", "waiting", "idle"], &[2]);
    assert!(alone.line(0).contains("rank 2 waits for the kernel vector_add"), "{}", alone.page);
    job.hold();
    job.begin(OTHERS, &reduce);
    let said = job.hangs(WAITING, &[2]);
    let queues = said.processes[2]["queues"].as_array().unwrap();
    let gpu = &queues.iter().find(|queue| queue["gpu_index"] == 2).unwrap()["gpu_id"];
    let waits = "while ranks 0-1,3 wait for it in all-reduce #5 (1 MiB)";
    assert_eq!(
        said.line(0),
        job.cause(2, &format!("its kernel vector_add has not ended on GPU {gpu}, {waits}"))
    );
    job.merges_alike(ALL, &said);
    job.ranks[2].release();
    job.release();
    job.run(&[2], &reduce);

    job.hold();
    job.begin(ALL, &reduce);
    let said = job.hangs(WAITING, &[]);
    assert!(said.line(0).starts_with("Ranks 0-3 wait in all-reduce #6 (1 MiB), and none differs"));
    job.ranks[2].freeze();
    let said = job.hangs(WAITING, &[2]);
    assert_eq!(
        said.line(0),
        job.cause(2, &format!("it is stopped, {}", waits.replace("#5", "#6")))
    );
    job.ranks[2].signal(Signal::CONT);
    job.release();
}

fn a_rank_that_skips_two_collectives(job: &mut Job) {
    let [tp, dp, world] = ["tp", "dp", "world"].map(|it| format!("all_reduce {it} {MIB}; sync"));
    job.hold();
    job.begin(&[2], &world);
    job.begin(&[3], &tp);
    job.begin(&[0, 1], &dp);
    let said = job.hangs(WAITING, &[2]);
    assert!(said.line(0).contains("is the cause: it is in all-reduce #7"), "{}", said.page);
    job.release();
    job.begin(&[2], &format!("{tp}; {dp}"));
    job.begin(&[3], &format!("{dp}; {world}"));
    job.run(&[0, 1], &world);
}

fn each_operation_has_its_kind_and_size(job: &mut Job) {
    let steps = [
        ("all_reduce world 3000001 bfloat16", "all_reduce", 6_000_002),
        ("reduce_scatter world 70001 int64", "reduce_scatter", 560_008),
        ("all_gather world 7 int8", "all_gather", 7),
        ("broadcast world 300000", "broadcast", 1_200_000),
        ("reduce world 1000 int64", "reduce", 8000),
        ("all_to_all world 1000", "all_to_all", 4000),
    ];
    for (step, operation, bytes) in steps {
        job.run(ALL, &format!("{step}; sync"));
        job.hold();
        job.begin(OTHERS, &format!("{step}; sync"));
        let said = job.hangs(ABSENT, &[2]);
        let pending = &said.pending(0)["pending"];
        assert_eq!(json!([pending["operation"], pending["bytes"]]), json!([operation, bytes]));
        job.release();
        job.run(&[2], &format!("{step}; sync"));
    }

    // A pipeline: rank 0 receives from rank 1, and that from rank 2.
    job.begin(&[2], "send world 500 1; sync");
    job.begin(&[1], "recv world 500 2; send world 500 0; sync");
    job.run(&[0], "recv world 500 1; sync");
    job.hold();
    job.begin(&[1], "recv world 500 2; send world 500 0; sync");
    job.begin(&[0], "recv world 500 1; sync");
    let said = job.hangs(["waiting", "waiting", "absent", "idle"], &[2]);
    assert_eq!(
        said.line(0),
        job.cause(2, "it is not in the recv (2,000 bytes), in which rank 1 waits")
    );
    job.release();

    // RCCL does not count a graph's collectives, so rank 2 has as many as the others.
    job.run(ALL, &format!("capture; all_reduce world {MIB}; instantiate; replay; sync"));
    job.hold();
    job.begin(OTHERS, "replay; sync");
    let said = job.hangs(ABSENT, &[2]);
    assert_eq!(
        said.line(0),
        job.cause(2, "it is not in the all-reduce (1 MiB), in which ranks 0-1,3 wait")
    );
    job.release();
}

fn the_daemon_saves_the_verdict(job: &mut Job) {
    job.hold();
    job.begin(&[2], "next_batch");
    job.begin(OTHERS, &format!("all_gather world {MIB}; sync"));
    let said = job.hangs(ABSENT, &[2]);
    let daemon =
        Daemon::start(job.machine, "[watch]\nhang_after = '1s'\n[recorder]\nafter = '100ms'");
    let file = daemon.incident("hang");
    let report = Finished::run(hsatrace("report").arg(&file)).code(0).stdout;
    let lead = Vec::from_iter(said.page.lines().take(4)).join("\n");
    assert!(lead.contains("with self.lock:") && report.contains(&lead), "{report}");
    let records = Finished::run(hsatrace("dump").arg(&file)).code(0).records();
    assert_eq!(records.one("verdict")["suspects"], json!([job.ranks[2].pid()]));
    let main = records.of("thread_group").find(|it| it["tids"] == json!([job.ranks[2].pid()]));
    assert_eq!(main.unwrap()["frames"], said.processes[2]["threads"][0]["frames"]);
    job.ranks[2].release();
    job.release();
    job.run(&[2], &format!("all_gather world {MIB}; sync"));
}

fn a_dead_rank(mut job: Job) {
    job.hold();
    job.begin(&[3], &format!("all_reduce tp {MIB}; sync"));
    job.begin(&[0, 1], &format!("all_reduce dp {MIB}; sync"));
    job.ranks[2].signal(Signal::KILL);
    let said = job.hangs(["waiting", "waiting", "dead", "waiting"], &[]);
    assert!(said.line(0).starts_with("Rank 2 was not seen on a GPU: it has died"), "{}", said.page);
    job.merges_alike(OTHERS, &said);
}
