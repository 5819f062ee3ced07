//! Runs the property tests on seeds that they have not seen.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};

use crate::{run::Run, test::Tests};

const SEEDS_PER_ROUND: u64 = 500;

/// Runs rounds of every test with `property` in its name, until `seconds` have passed.
pub fn run(seconds: &str) -> Result<()> {
    let limit: u64 = seconds.parse().context("give the time in whole seconds, such as 600")?;
    let tests = Tests::prepare()?;
    let start = Instant::now();
    let first = u64::try_from(SystemTime::UNIX_EPOCH.elapsed()?.as_micros())?;
    let mut next = first;
    while next == first || start.elapsed() < Duration::from_secs(limit) {
        let seeds = format!("{next}..{}", next + SEEDS_PER_ROUND);
        let mut cargo = tests.cargo();
        cargo.args(["--quiet", "--tests", "property"]).env("HSATRACE_SEEDS", &seeds);
        cargo.run().with_context(|| {
            format!("repeat this with `HSATRACE_SEEDS={seeds} cargo xtask test property`")
        })?;
        next += SEEDS_PER_ROUND;
    }
    eprintln!("xtask: every property held for the seeds {first}..{next}");
    Ok(())
}
