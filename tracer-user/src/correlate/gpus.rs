//! The GPUs, as the collector last heard of them from their monitor.

use hsatrace_trace::{Agent, Record};

use super::{Gpu, TickConverter};
use crate::host::monitor::Clocks;

#[derive(Default)]
pub struct Gpus {
    pub agents: Vec<Agent>,
    pub clocks: Option<Clocks>,
}

impl Gpus {
    /// Emits the agents that are new.
    pub fn add(&mut self, mut agents: Vec<Agent>, out: &mut Vec<Record>) {
        agents.retain(|new| {
            !self.agents.iter().any(|it| (it.node, it.gpu_id) == (new.node, new.gpu_id))
        });
        out.extend(agents.iter().map(|agent| Record::Agent(Box::new(agent.clone()))));
        self.agents.extend(agents);
    }

    pub fn get(&self, id: Option<u32>) -> Gpu {
        let agent = self.agents.iter().find(|agent| id.is_some() && agent.gpu_id == id);
        Gpu {
            id,
            gfx_version: agent.and_then(|it| it.properties.get("gfx_target_version").copied()),
        }
    }

    /// Has a GPU's clock read ahead of its stamps.
    pub fn expect_stamps(&self, gpu_id: u32) {
        self.clocks.iter().for_each(|clocks| clocks.expect_stamps(gpu_id));
    }
}

impl TickConverter for Gpus {
    fn to_host_ns(&self, gpu_id: u32, ticks: u64) -> Option<u64> {
        self.clocks.as_ref()?.to_host_ns(gpu_id, ticks)
    }
}
