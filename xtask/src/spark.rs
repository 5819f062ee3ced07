//! Runs the queries of `docs/fleet.md` on Spark, which is too large for every run of the tests.

use anyhow::Result;

use crate::{run::Run, setup, test::Tests};

pub fn run() -> Result<()> {
    let python = setup::spark()?;
    let mut cargo = Tests::prepare()?.cargo();
    cargo.env("HSATRACE_TEST_SPARK_PYTHON", python);
    cargo.args(["--test", "e2e", "fleet::the_documented_queries"]).run()
}
