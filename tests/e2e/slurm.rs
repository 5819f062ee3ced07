//! On a real Slurm with two nodes: jobs, the recipe for `stuck`, and the epilog.

use std::{fs, os::unix::fs::symlink, process::Command};

use serde_json::{Value, json};

use crate::support::{
    Daemon, Fields, Finished, Machine, Records, Running, eventually, hsatrace, in_checkout,
};

struct Cluster<'a> {
    machine: &'a Machine,
    _running: Running,
}

impl<'a> Cluster<'a> {
    /// `test` keeps its jobs' ids apart from those of other tests.
    fn start(machine: &'a Machine, test: u32, settings: &[String]) -> Self {
        symlink(hsatrace("").get_program(), machine.path("hsatrace")).unwrap();
        let mut command = machine.enter(Command::new(in_checkout("tests/tools/slurm-cluster")));
        let first = 1_000_000 * test + std::process::id() % 10_000 * 100;
        command.arg(machine.path("slurm")).arg(format!("FirstJobId={first}")).args(settings);
        let running = Running::spawn(&mut command);
        running.until_stderr("up\n");
        Self { machine, _running: running }
    }

    /// Runs a line in a login shell, outside any job.
    fn shell(&self, line: &str) -> Finished {
        let mut command = self.machine.command("nsenter --net=slurm/net sh -c");
        command.arg(format!("PATH=$PWD:$PATH; {line}"));
        Finished::run(command.env("SLURM_CONF", self.machine.path("slurm/slurm.conf")))
    }

    /// Submits a job, waits until `count` of its processes have logged `stage`, and gives its id.
    fn submit(&self, options: &str, script: &str, (count, stage): (usize, &str)) -> String {
        let line = format!(
            "sbatch --parsable -o {stage}.out --open-mode append {options} --wrap '{script}'"
        );
        let log = self.machine.path(&format!("{stage}.out"));
        fs::write(&log, "").unwrap();
        let id = self.shell(&line).code(0).stdout.trim().to_owned();
        let logged =
            || fs::read_to_string(&log).unwrap().matches(&format!(r#""ev":"{stage}""#)).count();
        eventually(stage, || (logged() >= count).then_some(()));
        id
    }

    fn ps(&self, job: &str) -> Vec<Value> {
        let line = format!("hsatrace ps --for 100ms --format json --job {job}");
        self.shell(&line).code(0).json().as_array().unwrap().clone()
    }
}

#[test]
fn the_manuals_recipe_looks_at_every_node_and_names_the_rank() {
    let machine = Machine::boot("--gpus 2");
    let cluster = Cluster::start(&machine, 1, &["KillOnBadExit=1".into()]);
    let script =
        r#"srun sh -c "RANK=\$SLURM_PROCID WORLD_SIZE=2 exec hip-train --hang-at 2 --absent 1""#;
    let job = cluster.submit("-N2", script, (2, "stalled"));
    let page = fs::read_to_string(in_checkout("docs/stuck.md")).unwrap().replace("\\\n", "");
    let recipe = page.lines().filter_map(|line| line.strip_prefix("$ ")).skip(1);
    let recipe = Vec::from_iter(recipe).join("\n").replace("81723", &job);

    let merged = cluster.shell(&recipe).code(3).stdout;
    let sentence = merged.lines().last().unwrap();
    assert!(sentence.starts_with(&format!("No queue of job {job} advanced")), "{merged}");
    assert!(sentence.ends_with("while rank 1 has not launched it."), "{merged}");
    assert!(merged.contains(" on n1") && merged.contains(" on n2"), "{merged}");
}

#[test]
fn arrays_components_steps_and_titled_workers_are_found_by_the_names_that_squeue_prints() {
    let machine = Machine::boot("");
    let cluster = Cluster::start(&machine, 2, &[]);
    let fields = |job: &str, names: &str| {
        let row = |process: &Value| names.split(' ').map(|name| process[name].clone()).collect();
        let mut rows: Vec<Value> = cluster.ps(job).iter().map(row).collect();
        rows.sort_by_key(Value::to_string);
        json!(rows)
    };
    let worker = in_checkout("tests/e2e/programs/worker.py");
    let worker = format!("sleep 999 | python3 {} --title VLLM::Worker_TP3", worker.display());
    let array = cluster.submit("--array 2-3 -n2 -N1", &worker, (2, "ready"));
    let expected = json!([[format!("{array}_3"), "batch", true, "VLLM::Worker_TP3", null]]);
    let names = "job_array job_step job_verified label rank";
    assert_eq!(fields(&format!("{array}_3.batch"), names), expected);
    assert_eq!([&array, &format!("{array}.0")].map(|job| cluster.ps(job).len()), [2, 0]);

    let task = "hsa-load --rate 10 --until-term --quiet";
    let script = format!("srun {task} : {task}");
    let het = cluster.submit("-n1 -w n1 : -n1 -w n2", &script, (2, "ready"));
    let component = |offset| json!([format!("{het}+{offset}"), offset, 2]);
    assert_eq!(fields(&het, "job_het rank world_size"), json!([component(0), component(1)]));
    assert_eq!(fields(&format!("{het}+1.0"), "job_het rank world_size"), json!([component(1)]));
    cluster.shell(&format!("hsatrace stuck --for 100ms --job {het}")).code(0);
    let part = cluster.shell(&format!("hsatrace stuck --for 100ms --job {het}+1")).code(1).stdout;
    assert!(part.contains(&format!("No verdict: rank 0 of job {het} was not seen")), "{part}");
}

#[test]
fn the_epilog_keeps_its_own_task_and_its_own_time() {
    let machine = Machine::boot("");
    // The log has a gap from before the job.
    drop(Daemon::start(&machine, ""));
    let daemon = Daemon::start(&machine, "");
    let (script, top) = (machine.path("epilog"), machine.path(""));
    let epilog = in_checkout("deploy/slurm/epilog.sh");
    let wrapper = "#!/bin/sh\ncd TOP; PATH=$PWD HSATRACE_DIR=state HSATRACE_OUT=jobs exec EPILOG";
    let wrapper =
        wrapper.replace("TOP", top.to_str().unwrap()).replace("EPILOG", epilog.to_str().unwrap());
    fs::write(&script, wrapper).unwrap();
    Finished::run(Command::new("chmod").arg("+x").arg(&script)).code(0);
    let settings = ["Prolog", "Epilog"].map(|when| format!("{when}={}", script.display()));
    let cluster = Cluster::start(&machine, 3, &settings);
    std::thread::sleep(std::time::Duration::from_secs(1));
    let array = cluster.submit("--array 1-2 -w n1", "hsa-load --rate 100 --quiet", (2, "ready"));

    // The last task has the array's own id.
    let kept = eventually("its file", || {
        fs::read_to_string(top.join(format!("jobs/{array}/n1.jsonl"))).ok()
    });
    let kept = Records::parse(&kept);
    assert_eq!((kept.len(), kept[0].text("job_array")), (1, &*format!("{array}_2")));
    let audit =
        |job: &str| daemon.run(&format!("audit --format jsonl --job {job}")).code(0).records();
    assert_eq!(audit(&array).of("process").count(), 2);
    assert_eq!(audit(&format!("{array}_1.batch")).of("process").count(), 1);
    assert_eq!(audit(&array).of("gap").count(), 1);
}
