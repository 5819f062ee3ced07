//! Runs the tests. They load BPF programs and mount the software GPU, so they run as root.

use std::{env, path::Path, process::Command, thread};

use anyhow::{Result, bail, ensure};

use crate::{
    dist,
    run::{Run, command, root, uid},
    setup, softgpu,
};

/// Runs all that a plain clone can, on the distribution's ROCm.
pub fn all(filter: Option<&str>) -> Result<()> {
    let tests = Tests::prepare()?;
    if let Some(filter) = filter {
        return tests.run(tests.list(&[], &[filter])?, &[], None);
    }
    let mut cargo = tests.cargo();
    cargo.arg("--no-fail-fast").env_remove(ROCM_VARIABLE).run()?;
    eprintln!("xtask: not run here: `vm`, and the suites that `cargo xtask help` lists");
    Ok(())
}

/// Runs a suite that needs more than the clone. It fails if that is missing.
pub fn suite(name: &str, filter: Option<&str>) -> Result<()> {
    let wanted = |mut names: Vec<String>| {
        names.retain(|name| name.contains(filter.unwrap_or_default()));
        names
    };
    match name {
        "rocm-6.3.3" => {
            let prefix = setup::rocm_6_3_3()?;
            let tests = Tests::prepare()?;
            let mut names = tests.list(&["--test", "e2e"], &[])?;
            names.retain(|name| !SAME_ON_ANY_ROCM.iter().any(|file| name.starts_with(file)));
            names.extend(tests.list(&[], &["rocm"])?);
            tests.run(wanted(names), &[], Some(&prefix))
        }
        "shared-data" => {
            let data = root().join("../shared/data");
            ensure!(data.is_dir(), "the suite shared-data reads {}", data.display());
            let tests = Tests::prepare()?;
            let names = tests.list(&[], &["--ignored", "shared_data"])?;
            // The replay needs both cores of a small machine.
            tests.run(wanted(names), &["--ignored", "--test-threads=1"], None)
        }
        "packages" => {
            let tests = Tests::prepare()?;
            dist::run("dev")?;
            let names = tests.list(&["--test", "e2e"], &["--ignored", "packaged"])?;
            tests.run(wanted(names), &["--ignored"], None)
        }
        "install" => {
            let tests = Tests::prepare()?;
            dist::install_from_git()?;
            let names = tests.list(&["--test", "e2e"], &["--ignored", "installed_from_git"])?;
            tests.run(wanted(names), &["--ignored"], None)
        }
        _ => bail!("there is no suite `{name}`: `cargo xtask help` lists them"),
    }
}

/// The end-to-end tests of what happens after a trace is written.
const SAME_ON_ANY_ROCM: [&str; 2] = ["exporting::", "html_report::"];

/// The prefix of the ROCm under test, when that is not the distribution's.
const ROCM_VARIABLE: &str = "HSATRACE_TEST_ROCM";

/// The compiled tests, with all that they run installed.
pub struct Tests {
    path: String,
}

impl Tests {
    /// Installs and compiles, both at once.
    pub fn prepare() -> Result<Self> {
        setup::kernel()?;
        let tools = thread::spawn(|| softgpu::build().and_then(|()| setup::test_tools()));
        let compiled = command("cargo").args(["test", "--workspace", "--no-run"]).run();
        let tools = tools.join().expect("set-up does not panic")?;
        compiled?;
        Ok(Self { path: format!("{}:{}", tools.display(), env::var("PATH")?) })
    }

    /// `cargo test`, always on the whole workspace: a part would have other features, and be
    /// compiled again.
    pub fn cargo(&self) -> Command {
        let mut cargo = command("cargo");
        cargo.args(["test", "--workspace"]);
        // Only the tests get the tools' PATH, since some build scripts run again when it changes.
        let sudo = if uid() == 0 { "" } else { r#""sudo", "--preserve-env", "# };
        let runner = format!(r#"[{sudo}"env", {:?}]"#, format!("PATH={}", self.path));
        cargo.arg("--config").arg(format!("target.'cfg(unix)'.runner={runner}"));
        cargo
    }

    /// The names of the tests in `targets` that the harness selects with `selection`.
    fn list(&self, targets: &[&str], selection: &[&str]) -> Result<Vec<String>> {
        let mut cargo = self.cargo();
        cargo.arg("--quiet").args(if targets.is_empty() { &["--tests"] } else { targets });
        let listed = cargo.args(["--", "--list"]).args(selection).read()?;
        Ok(listed.lines().filter_map(|line| Some(line.strip_suffix(": test")?.into())).collect())
    }

    fn run(&self, names: Vec<String>, options: &[&str], rocm: Option<&Path>) -> Result<()> {
        ensure!(!names.is_empty(), "no test was selected");
        let mut cargo = self.cargo();
        cargo.env_remove(ROCM_VARIABLE).envs(rocm.map(|prefix| (ROCM_VARIABLE, prefix)));
        cargo.args(["--tests", "--no-fail-fast", "--", "--exact"]).args(options).args(names);
        ensure!(cargo.status()?.success(), "tests failed");
        Ok(())
    }
}
