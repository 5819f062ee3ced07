//! Builds the software GPU and its workloads.

use std::{path::PathBuf, thread};

use anyhow::Result;

use crate::{
    run::{Run, command, root},
    setup,
};

/// A file of the build.
pub fn built(name: &str) -> PathBuf {
    root().join("target/softgpu").join(name)
}

/// Builds them for the distribution's ROCm. Every compiler warning is an error.
pub fn build() -> Result<()> {
    setup::softgpu_tools()?;
    let jobs = format!("--jobs={}", thread::available_parallelism()?);
    command("make").args(["--silent", "--directory=tests/softgpu", &jobs]).run()
}
