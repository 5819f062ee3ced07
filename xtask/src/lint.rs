//! Checks the format and the lints of the code in every language.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{
    ebpf,
    run::{Run, command, root},
    setup, softgpu,
};

/// Runs every check, and then names those that failed.
pub fn run() -> Result<()> {
    setup::rust_src()?;
    let deny = ["--", "-D", "warnings"];
    let mut failures = Vec::new();
    let mut check = |command: &mut Command| failures.extend(command.run().err());

    // Rust comes first: it needs no download, so one that has been started has time to end.
    check(command("cargo").args(["fmt", "--all", "--check"]));
    check(command("cargo").args(["fmt", "--check", "--manifest-path=tracer-ebpf/Cargo.toml"]));
    check(command("cargo").args(["clippy", "--locked", "--workspace", "--all-targets"]).args(deny));
    check(ebpf::cargo("clippy", &root()).arg("--locked").args(deny));

    let tools = setup::test_tools()?;
    let python = files(&["*.py"])?;
    check(command(tools.join("ruff")).args(["check", "--no-cache"]).args(&python));
    check(command(tools.join("ruff")).args(["format", "--no-cache", "--check"]).args(&python));
    let mut mypy = command(tools.join("mypy"));
    mypy.args(["--strict", "--ignore-missing-imports", "--cache-dir=target/mypy"]);
    check(mypy.args(&python));
    check(command("shellcheck").args(files(&["*.sh", ".ci/run", "tests/tools/slurm-cluster"])?));
    let node_tools = root().join("node_modules/.bin");
    check(&mut command(node_tools.join("tsc")));
    check(command(node_tools.join("eslint")).args(files(&["*.js"])?));
    failures.extend(softgpu::build().err());

    for failure in &failures {
        eprintln!("xtask: {failure:#}");
    }
    ensure!(failures.is_empty(), "{} checks failed", failures.len());
    Ok(())
}

/// The project's files that match `patterns`, committed or not.
fn files(patterns: &[&str]) -> Result<Vec<String>> {
    let mut git = command("git");
    git.args(["ls-files", "--cached", "--others", "--exclude-standard", "--"]).args(patterns);
    Ok(git.read()?.lines().map(String::from).collect())
}
