//! `hsatrace agents`: the CPUs and GPUs that ROCm can use.

use std::{
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Result;
use hsatrace_trace::{
    Agent, AgentType, Record,
    text::{Table, bytes},
};

use super::Format;
use crate::host;

/// List the GPUs, and the kinds of timing that each offers
#[derive(clap::Args)]
pub struct Args {
    /// What to print
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
}

/// What each word of [`Agent::timing`] means.
const TIMING: [(&str, &str); 4] = [
    ("completion-signal", "measured by the GPU, where a kernel has a signal"),
    ("dispatch-log", "measured by the GPU for every kernel, with --dispatch-log"),
    ("sampled", "each kernel's share of the time, from samples of the queues"),
    ("bounded", "a window in which each kernel ran"),
];

pub fn run(args: Args) -> Result<ExitCode> {
    let agents = host::agents(Path::new("/"))?;
    if agents.is_empty() {
        log::info!(
            "no AMD GPU found: /sys/class/kfd lists none. Load the amdgpu driver (`modprobe \
             amdgpu`); in a container, also pass it /dev/kfd and /dev/dri"
        );
    } else if agents.iter().all(|agent| agent.agent_type == AgentType::Cpu) {
        log::info!("KFD shows no GPU: in a container or a job, ask for one; else see `dmesg`");
    }
    let mut out = io::stdout().lock();
    match args.format {
        Format::Json => {
            let records: Vec<_> = agents.into_iter().map(Box::new).map(Record::Agent).collect();
            writeln!(out, "{}", serde_json::to_string_pretty(&records)?)?;
        }
        Format::Text if agents.is_empty() => {}
        Format::Text => write!(out, "{}{}", table(&agents), timing(&agents))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn table(agents: &[Agent]) -> Table {
    let mut table = Table::new(&[
        ">NODE", ">IDX", ">GPU ID", "NAME", ">CUS", ">VRAM", "PCI", ">RENDER", "PRODUCT",
    ]);
    let number = |value: Option<u32>| value.map(|value| value.to_string());
    for agent in agents {
        let is_cpu = agent.agent_type == AgentType::Cpu;
        let cells = [
            number(Some(agent.node)),
            number(agent.gpu_index),
            number(agent.gpu_id),
            if is_cpu { Some("cpu".to_owned()) } else { agent.name.clone() },
            number(agent.compute_units),
            agent.vram_bytes.map(bytes),
            agent.pci.clone(),
            number(agent.render_minor),
            agent.product.clone(),
        ];
        table.row(cells.map(Option::unwrap_or_default));
    }
    table
}

fn timing(agents: &[Agent]) -> String {
    let gpus = || agents.iter().filter(|agent| agent.agent_type == AgentType::Gpu);
    if gpus().next().is_none() {
        return String::new();
    }
    let mut table = Table::new(&["TIMING", "GPUS", "GIVES"]);
    for (word, meaning) in TIMING {
        let offering = gpus().filter(|gpu| gpu.timing.iter().any(|offered| offered == word));
        let nodes: Vec<_> = offering.map(|gpu| gpu.node.to_string()).collect();
        let which = match nodes.len() {
            0 => "none".to_owned(),
            count if count == gpus().count() => "all".to_owned(),
            _ => format!("node {}", nodes.join(",")),
        };
        table.row([word, &which, meaning]);
    }
    format!(
        "\n{table}\nPC sampling and per-dispatch counters cannot be had from outside a process.\n\
         They need rocprofv3.\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_footer_says_which_gpus_offer_each_timing() {
        let gpu = |node, timing: &[&str]| Agent {
            node,
            timing: timing.iter().map(|&word| word.into()).collect(),
            ..Default::default()
        };
        let cpu = Agent { agent_type: AgentType::Cpu, ..Default::default() };
        let text = timing(&[cpu, gpu(1, &["sampled"]), gpu(2, &["sampled", "dispatch-log"])]);
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for part in ["sampled all", "dispatch-log node 2 ", "bounded none", "need rocprofv3"] {
            assert!(text.contains(part), "{text}");
        }
    }
}
