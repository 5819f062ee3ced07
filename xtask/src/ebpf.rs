//! Builds `tracer-ebpf` into an object whose bytes do not depend on the machine or on any path.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    run::{Run, command, root},
    setup,
};

const OBJECT: &str = "tracer-user/src/probe/programs.bpf.o";
/// Another compiler gives other bytes.
const RUSTC: &str = "1.95.0";

/// Rebuilds the checked-in object.
pub fn update() -> Result<()> {
    let (built, path) = (build()?, root().join(OBJECT));
    // Left alone when it is current, so that cargo does not rebuild the collector.
    if fs::read(&path).ok().as_ref() != Some(&built) {
        fs::write(&path, &built).with_context(|| format!("cannot write {OBJECT}"))?;
    }
    eprintln!("xtask: {OBJECT} is current ({} bytes)", built.len());
    Ok(())
}

/// Fails unless the checked-in object is what its sources give.
pub fn check() -> Result<()> {
    let checked_in = fs::read(root().join(OBJECT)).context(OBJECT)?;
    ensure!(build()? == checked_in, "{OBJECT} differs from its sources: run `cargo xtask ebpf`");
    eprintln!("xtask: {OBJECT} matches its sources");
    Ok(())
}

/// A cargo subcommand for the BPF crate of `checkout`.
pub fn cargo(subcommand: &str, checkout: &Path) -> Command {
    let mut cargo = command("cargo");
    cargo.args([subcommand, "--release", "--target=bpfel-unknown-none", "-Zbuild-std=core"]);
    cargo.arg("--manifest-path").arg(checkout.join("tracer-ebpf/Cargo.toml"));
    cargo.arg("--target-dir").arg(root().join("target/ebpf")).env("RUSTC_BOOTSTRAP", "1");
    cargo
}

fn build() -> Result<Vec<u8>> {
    let rustc = setup::rustc_version()?;
    ensure!(
        rustc == RUSTC,
        "the BPF object is built with Rust {RUSTC}, not {rustc}: run `cargo +{RUSTC} xtask ebpf`"
    );
    let rust_src = setup::rust_src()?;
    setup::bpf_linker()?;

    // Cargo hashes the absolute path of a dependency outside the workspace, as tracer-common is,
    // into symbol names. So every checkout is built under one name, in turns.
    let _turn = setup::lock("checkout")?;
    let checkout = Path::new(setup::CACHE).join("checkout");
    if checkout.is_symlink() {
        fs::remove_file(&checkout)?;
    }
    symlink(root(), &checkout)?;

    let mut flags =
        ["-Cdebuginfo=2", "-Clink-arg=--btf", "-Ctarget-cpu=v3"].map(String::from).to_vec();
    let mut places = vec![(checkout.clone(), "/hsatrace"), (rust_src, "/rust")];
    places.extend(registries()?.into_iter().map(|registry| (registry, "/crates")));
    for (place, name) in places {
        for spelling in [place.canonicalize()?, place] {
            flags.push(format!("--remap-path-prefix={}={name}", spelling.display()));
        }
    }
    cargo("build", &checkout).env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).run()?;
    Ok(fs::read(root().join("target/ebpf/bpfel-unknown-none/release/libtracer_ebpf.so"))?)
}

/// Where cargo unpacks each registry's crates. Building xtask has made them.
fn registries() -> Result<Vec<PathBuf>> {
    let home = env::var_os("CARGO_HOME").context("run this as `cargo xtask ebpf`")?;
    let entries = fs::read_dir(Path::new(&home).join("registry/src"))?;
    let mut registries = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    registries.sort();
    Ok(registries)
}
