//! "Which GPUs does this machine have?"

use serde_json::{Value, json};

use crate::support::{Finished, Machine, Trace};

/// Requires one CPU, and then the machine's GPUs.
#[track_caller]
fn assert_agents(agents: &[&Value], machine: &Machine) {
    assert_eq!(agents[0]["type"], "cpu");
    let fields = ["node", "gpu_id", "render_minor", "type", "name", "compute_units", "vram_bytes"];
    let seen: Vec<_> =
        agents[1..].iter().map(|agent| json!(fields.map(|field| &agent[field]))).collect();
    let truth = machine.truth();
    let describe = |gpu: &Value| {
        json!([gpu["node"], gpu["gpu_id"], gpu["render_minor"], "gpu", "gfx90a", 104, 64u64 << 30])
    };
    assert_eq!(seen, truth.of("gpu").map(describe).collect::<Vec<_>>());
}

#[test]
fn agents_agree_with_the_runtime_and_need_no_root() {
    let machine = Machine::boot("--gpus 3");
    let listed =
        Finished::run(&mut machine.unprivileged("hsatrace agents --format json")).code(0).json();
    let agents: Vec<_> = listed.as_array().unwrap().iter().collect();
    assert_agents(&agents, &machine);

    let rocminfo = Finished::run(&mut machine.command("rocminfo")).code(0).stdout;
    let uuids: Vec<_> =
        rocminfo.split_whitespace().filter(|word| word.starts_with("GPU-")).collect();
    assert_eq!(agents[1..].iter().map(|agent| &agent["uuid"]).collect::<Vec<_>>(), uuids);

    let table = Finished::run(&mut machine.hsatrace("agents")).code(0).stdout;
    for gpu in &agents[1..] {
        let gpu_id = gpu["gpu_id"].to_string();
        assert!(
            table.lines().any(|row| row.contains(&gpu_id) && row.contains("gfx90a")),
            "{table}"
        );
    }
}

#[test]
fn a_trace_holds_the_agents_that_its_target_sees() {
    let machine = Machine::boot("--gpus 2");
    let trace = Trace::of_run(&mut machine.start("hsa-load --count 1"), "--trace hsa");
    assert_agents(&trace.of("agent").collect::<Vec<_>>(), &machine);
}
