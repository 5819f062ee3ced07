//! Finding queues from outside. What following them costs is in the `launch` table.

use anyhow::{Result, ensure};

use super::{
    rig::{Rig, has_lost},
    rounds::{self, Rounds},
};

pub fn run(rig: &Rig) -> Result<()> {
    let mut attach_ms = Rounds::default();
    for _ in 0..rounds::count() {
        let mut workload =
            rig.workload("hsa-load --mappings 40000 --queues 4 --count 1000 --rate 20000")?;
        let tracer = rig.record(&workload, "--no-probes")?;
        attach_ms.0.push(tracer.attach_time.as_secs_f64() * 1000.0);
        workload.run()?;
        let said = tracer.stop()?;
        ensure!(
            said.contains("1,000 dispatches") && !has_lost(&said),
            "not every queue was found: {said}"
        );
    }
    println!("start to attached, all queues found among 40,000 mappings, ms: {attach_ms:.0}");
    Ok(())
}
