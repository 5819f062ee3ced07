//! "Does it work as it is shipped?" `cargo xtask test --suite packages` makes the packages,
//! and `--suite install` runs `cargo install`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::support::{Finished, Machine, Recording, Trace, dispatches};

fn package(ending: &str) -> PathBuf {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/dist"));
    let mut paths = files.expect("the packages").map(|file| file.expect("a package").path());
    paths.find(|path| path.to_string_lossy().ends_with(ending)).expect(ending)
}

fn installed(tree: &Path) -> Command {
    let mut command = Command::new(tree.join("bin/hsatrace"));
    command.env_clear().current_dir(tree);
    command
}

fn assert_does_the_main_job(tree: &Path) {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-load --count 50");
    let recording = Recording::start(installed(tree), &format!("-p {}", workload.pid()));
    workload.run();
    let (trace, truth) = (recording.stop(), machine.truth());
    assert!(dispatches(&trace, &truth).exact().iter().all(|(seen, _)| seen["source"] == "probe"));
}

/// Checks the files that were unpacked into `tree` and belong under `prefix`.
fn assert_usable(tree: &Path, prefix: &str) {
    assert_does_the_main_job(tree);
    let help = Finished::run(installed(tree).arg("--help")).code(0).stdout;
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let rows = rows.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let commands: Vec<_> = rows.filter_map(|row| row.split_whitespace().next()).collect();
    assert!(commands.contains(&"record"), "{help}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        assert!(tree.join(format!("share/man/man1/hsatrace-{command}.1.gz")).exists(), "{command}");
    }
    let script = r#"source "$0"; COMP_WORDS=(hsatrace rec) COMP_CWORD=1
        _hsatrace hsatrace rec hsatrace; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).arg(tree.join("share/bash-completion/completions/hsatrace"));
    assert_eq!(Finished::run(&mut bash).code(0).stdout, "record\n");

    let text = |name| fs::read_to_string(tree.join(name)).expect(name);
    let start = format!("ExecStart={prefix}/bin/hsatrace daemon");
    assert!(text("lib/systemd/system/hsatrace.service").contains(&start));
    assert!(text("share/doc/hsatrace/copyright").starts_with("MIT License"));
}

#[test]
#[ignore = "reads target/dist"]
fn packaged_as_a_deb() {
    let (deb, root) = (package(".deb"), TempDir::new().expect("a temporary directory"));
    Finished::run(Command::new("dpkg-deb").arg("--raw-extract").arg(deb).arg(root.path())).code(0);
    assert_usable(&root.path().join("usr"), "/usr");
    let control = fs::read_to_string(root.path().join("DEBIAN/control")).expect("a control file");
    let depends = control.lines().find(|line| line.starts_with("Depends:")).expect("Depends");
    assert!(depends.contains("libc6 (>= ") && depends.contains("libstdc++6"), "{depends}");
    assert!(root.path().join("etc/hsatrace.toml").exists());
    // Either could enable the unit.
    assert!(["etc/systemd", "DEBIAN/postinst"].iter().all(|name| !root.path().join(name).exists()));
}

#[test]
#[ignore = "reads target/dist"]
fn packaged_as_a_tarball() {
    let root = TempDir::new().expect("a temporary directory");
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--strip-components=1", "--file"]).arg(package(".tar.gz"));
    Finished::run(tar.current_dir(&root)).code(0);
    assert_usable(root.path(), "/usr/local");
}

#[test]
#[ignore = "reads target/installed"]
fn installed_from_git() {
    let root = TempDir::new().expect("a temporary directory");
    let bin = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/installed/bin");
    Finished::run(Command::new("cp").arg("--recursive").arg(bin).arg(root.path())).code(0);
    assert_does_the_main_job(root.path());
}

#[test]
fn offline_commands_need_no_root() {
    let machine = Machine::boot("");
    let trace = Trace::of_run(&mut machine.start("hsa-load --count 20"), "");
    let mut install = Command::new("install");
    Finished::run(install.arg("--mode=644").arg(&trace.path).arg(machine.path("t.hsat"))).code(0);
    let run = |line| Finished::run(&mut machine.unprivileged(&format!("hsatrace {line}"))).code(0);
    assert_eq!(run("dump t.hsat").records()[..], trace[..]);
    assert!(run("report t.hsat --format json").json()["kernels"][0]["symbol"].is_string());
    assert!(run("diff t.hsat t.hsat --format json").json()["kernels"].is_array());
    run("export t.hsat --format perfetto -o t.pftrace");
    assert!(fs::metadata(machine.path("t.pftrace")).expect("the export").len() > 0);
}
