//! Installs what the chores need on Debian 12 or 13, or Ubuntu 24.04.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    debian,
    run::{Run, as_root, command, empty_directory, root, uid},
};

/// Downloads are kept here, where every checkout shares them.
pub const CACHE: &str = "/var/cache/hsatrace-xtask";

/// What builds the software GPU and its workloads, beside a clang.
const SOFTGPU_PACKAGES: &[&str] =
    &["g++", "gcc", "libamdhip64-dev", "libhsa-runtime-dev", "make", "python3", "rocminfo"];

/// The programs that tests and linters run. Python's are in `xtask/requirements.txt`.
const TEST_PACKAGES: &[&str] = &[
    "babeltrace2",
    "binutils",
    "golang-go",
    "iproute2",
    "libdevel-nytprof-perl",
    "nodejs",
    "python3-venv",
    "shellcheck",
    "slurm-wlm-basic-plugins",
    "sqlite3",
    "strace",
    "systemd",
    "tmux",
    "util-linux",
    "zstd",
];

/// The first release whose driver has the offload options that the workloads use.
const OLDEST_CLANG: u32 = 15;
/// FUSE passthrough, on which the software GPU's memory rests, came with this Linux.
const OLDEST_KERNEL: (u32, u32) = (6, 9);
const BPF_LINKER: &str = "0.10.3";
const PYSPARK: &str = "pyspark==4.3.0";

/// All that `lint` and the test suites download.
pub fn downloads() -> Result<()> {
    kernel()?;
    softgpu_tools()?;
    test_tools()?;
    pythons()?;
    pytorch()?;
    rocm_6_3_3()?;
    newest_rocm()?;
    llama_cpp().map(drop)
}

/// Fails if this kernel is too old for the software GPU.
pub fn kernel() -> Result<()> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
    let (major, minor) = OLDEST_KERNEL;
    ensure!(
        numbers.next().zip(numbers.next()) >= Some(OLDEST_KERNEL),
        "the software GPU needs Linux {major}.{minor} or later, and this is {}: boot a newer kernel \
         (Debian 12: linux-image-amd64 from backports; Ubuntu 24.04: linux-generic-hwe-24.04)",
        release.trim()
    );
    Ok(())
}

/// The distribution's ROCm, and the compilers that build the software GPU.
pub fn softgpu_tools() -> Result<()> {
    apt(SOFTGPU_PACKAGES)?;
    // Every clang that Debian and Ubuntu build has the AMDGPU target.
    let toolchain = |n: u32| ["clang", "clang-tools", "lld"].map(|name| format!("{name}-{n}"));
    let has = |n, program| Path::new(&format!("/usr/bin/{program}-{n}")).exists();
    let complete = |n| ["clang", "clang-offload-bundler", "ld.lld"].iter().all(|p| has(n, p));
    if (OLDEST_CLANG..100).any(complete) {
        return Ok(());
    }
    let _turn = lock("apt")?;
    apt_get().arg("update").run()?;
    let offered = command("apt-cache").args(["pkgnames", "clang-tools-"]).read()?;
    let versions = offered.lines().filter_map(|name| name.rsplit('-').next()?.parse().ok());
    let newest = versions.filter(|&version| version >= OLDEST_CLANG).max();
    let newest = newest.with_context(|| format!("apt offers no clang {OLDEST_CLANG} or later"))?;
    apt_get().arg("install").args(toolchain(newest)).run()
}

/// The validators and linters. Returns the directory that holds those that are not the system's.
pub fn test_tools() -> Result<PathBuf> {
    apt(TEST_PACKAGES)?;
    browser_tools()?;
    let _turn = lock("venv")?;
    let venv = Path::new(CACHE).join("venv");
    for (list, options) in [("requirements.txt", None), ("trace-readers.txt", Some("--no-deps"))] {
        let (requirements, installed) = (root().join("xtask").join(list), venv.join(list));
        if fs::read(&installed).ok() != Some(fs::read(&requirements)?) {
            command("python3").args(["-m", "venv"]).arg(&venv).run()?;
            let mut pip = command(venv.join("bin/pip"));
            pip.args(["install", "--quiet", "--disable-pip-version-check"]).args(options);
            pip.arg("--requirement").arg(&requirements).run()?;
            fs::copy(requirements, installed)?;
        }
    }
    prometheus(&venv.join("bin"))?;
    slurm(&venv.join("bin"))?;
    Ok(venv.join("bin"))
}

/// Chromium, and what `package.json` lists, in `node_modules`.
fn browser_tools() -> Result<()> {
    // Either may have come from elsewhere: a snap, or a Node.js that brings its own npm.
    let lacks = |program: &&str| !command(program).arg("--version").succeeds();
    apt(&["chromium", "npm"].into_iter().filter(lacks).collect::<Vec<_>>())?;
    let _turn = lock("npm")?;
    let (wanted, installed) = (root().join("package-lock.json"), root().join("node_modules/.lock"));
    if fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
        command("npm").args(["ci", "--ignore-scripts", "--no-audit", "--no-fund"]).run()?;
        fs::copy(wanted, installed)?;
    }
    Ok(())
}

/// Unpacks the distribution's `prometheus` and `promtool` into `bin`. To install the package would
/// start a server.
fn prometheus(bin: &Path) -> Result<()> {
    if bin.join("promtool").exists() {
        return Ok(());
    }
    let _turn = lock("apt")?;
    apt_get().arg("update").run()?;
    // Later releases have a package for each.
    let is_apart = command("apt-cache").args(["pkgnames", "promtool"]).read()? == "promtool";
    let packages = if is_apart { &["prometheus", "promtool"][..] } else { &["prometheus"] };
    unpack(packages, &["bin/prometheus", "bin/promtool"], bin)
}

/// The same for Slurm's daemons and clients, whose packages would start munge too.
fn slurm(bin: &Path) -> Result<()> {
    if bin.join("slurmd").exists() {
        return Ok(());
    }
    let _turn = lock("apt")?;
    apt_get().arg("update").run()?;
    let programs = [
        "bin/salloc",
        "bin/sbatch",
        "bin/scancel",
        "bin/scontrol",
        "bin/sinfo",
        "bin/squeue",
        "bin/srun",
        "sbin/slurmctld-wlm",
        "sbin/slurmstepd-wlm",
        "sbin/slurmd-wlm",
    ];
    unpack(&["slurm-client", "slurmctld", "slurmd"], &programs, bin)
}

/// Takes `programs`, which are below `/usr`, out of `packages` and puts them into `bin`, in order.
/// The caller holds the lock on apt.
fn unpack(packages: &[&str], programs: &[&str], bin: &Path) -> Result<()> {
    let scratch = Path::new(CACHE).join("unpacking");
    empty_directory(&scratch)?;
    command("apt-get").args(["-qq", "download"]).args(packages).current_dir(&scratch).run()?;
    for package in fs::read_dir(&scratch)?.collect::<Result<Vec<_>, _>>()? {
        command("dpkg-deb").arg("--extract").arg(package.path()).arg(&scratch).run()?;
    }
    for program in programs {
        // Slurm's daemons get their usual names only as they are installed.
        let name = program.rsplit('/').next().unwrap_or(program).trim_end_matches("-wlm");
        fs::rename(scratch.join("usr").join(program), bin.join(name))
            .with_context(|| format!("cannot take /usr/{program} from {packages:?}"))?;
    }
    Ok(fs::remove_dir_all(scratch)?)
}

/// Returns a Python that has Spark.
pub fn spark() -> Result<PathBuf> {
    apt(&["default-jre-headless", "python3-venv"])?;
    let _turn = lock("spark")?;
    let venv = Path::new(CACHE).join("spark");
    command("python3").args(["-m", "venv"]).arg(&venv).run()?;
    command(venv.join("bin/pip")).args(["install", "--quiet", PYSPARK]).run()?;
    Ok(venv.join("bin/python"))
}

/// The interpreters whose stacks the tests read, each in `python-VERSION` of the cache. The last
/// three are among those that hsatrace does not know.
pub fn pythons() -> Result<()> {
    for version in ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.8", "3.15", "3.14t"] {
        let package = match version.strip_suffix('t') {
            Some(version) => format!("python-freethreading={version}"),
            None => format!("python={version}"),
        };
        conda(&format!("python-{version}"), &[&package], "bin/python")?;
    }
    Ok(())
}

/// A Python with PyTorch's CPU build, in `pytorch` of the cache.
pub fn pytorch() -> Result<()> {
    let proof = "lib/python3.12/site-packages/torch";
    conda("pytorch", &["pytorch=2.13=cpu_generic*", "python=3.12"], proof).map(drop)
}

/// conda-forge's ROCm 6.3.3. Returns its prefix.
pub fn rocm_6_3_3() -> Result<PathBuf> {
    conda("rocm-6.3.3", &["rocr-runtime=6.3.3", "hip-runtime-amd=6.3.3"], "lib/libamdhip64.so")
}

/// Debian's newest ROCm, with RCCL and roctx. Returns the folder that stands for `/`.
pub fn newest_rocm() -> Result<PathBuf> {
    let packages = ["libamd-comgr3", "libamdhip64-dev", "librccl-dev", "libroctx-dev"];
    debian::root("newest-rocm", &["sid", "experimental"], &packages)
}

/// Debian's llama.cpp, with the ROCm that it was built for. Returns the same.
pub fn llama_cpp() -> Result<PathBuf> {
    debian::root("llama-cpp", &["sid"], &["llama.cpp-tools", "libggml0-backend-hip"])
}

/// The linker that makes BPF objects.
pub fn bpf_linker() -> Result<()> {
    let version = command("bpf-linker").arg("--version").read().unwrap_or_default();
    if version.ends_with(BPF_LINKER) {
        return Ok(());
    }
    command("cargo").args(["install", "--locked", "bpf-linker", "--version", BPF_LINKER]).run()
}

/// The sources of `core`, which has no prebuilt form for BPF. Returns their directory.
pub fn rust_src() -> Result<PathBuf> {
    let sysroot = command("rustc").args(["--print", "sysroot"]).read()?;
    let sources = Path::new(&sysroot).join("lib/rustlib/src");
    if !sources.join("rust/library").exists()
        && !command("rustup").args(["component", "add", "rust-src"]).succeeds()
    {
        let package = format!("rust-src={}", rustc_version()?);
        let prefix = conda("rust-src", &[&package], "lib/rustlib/src/rust/library")
            .context("`rustup component add rust-src` failed, and so did conda-forge")?;
        symlink(prefix.join("lib/rustlib/src"), &sources)
            .with_context(|| format!("cannot create {}", sources.display()))?;
    }
    Ok(sources.join("rust"))
}

/// The compiler's version, such as `1.95.0`.
pub fn rustc_version() -> Result<String> {
    let banner = command("rustc").arg("--version").read()?;
    Ok(banner.split(' ').nth(1).context("rustc gave no version")?.to_owned())
}

/// Installs those of `packages` that are missing.
pub fn apt(packages: &[&str]) -> Result<()> {
    let missing = || -> Result<Vec<&str>> {
        let known = command("dpkg-query")
            .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"])
            .read()
            .with_context(|| format!("this needs Debian or Ubuntu, to install {packages:?}"))?;
        let has = |name| known.lines().any(|line| line.strip_prefix("installed ") == Some(name));
        Ok(packages.iter().copied().filter(|&name| !has(name)).collect())
    };
    if missing()?.is_empty() {
        return Ok(());
    }
    let _turn = lock("apt")?;
    // Another chore may have installed them while we waited.
    let missing = missing()?;
    if !missing.is_empty() {
        eprintln!("xtask: installing {}", missing.join(" "));
        apt_get().arg("update").run()?;
        apt_get().arg("install").args(missing).run()?;
    }
    Ok(())
}

fn apt_get() -> Command {
    let mut apt = as_root("env");
    apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "--no-install-recommends"]);
    apt.args(["-o", "DPkg::Lock::Timeout=300", "-o", "Dpkg::Use-Pty=0"]);
    apt
}

/// Installs `packages` into a prefix of their own, unless it holds `proof` already.
fn conda(name: &str, packages: &[&str], proof: &str) -> Result<PathBuf> {
    let _turn = lock(name)?;
    let prefix = Path::new(CACHE).join(name);
    if !prefix.join(proof).exists() {
        ensure!(
            command("micromamba").arg("--version").succeeds(),
            "{name} comes from conda-forge: install micromamba and put it on PATH"
        );
        eprintln!("xtask: installing {}", packages.join(" "));
        let mut create = command("micromamba");
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]);
        create.arg(&prefix).args(packages).run()?;
    }
    Ok(prefix)
}

/// Waits until no other chore uses the part of the cache called `name`, and holds it until dropped.
pub fn lock(name: &str) -> Result<File> {
    if !Path::new(CACHE).exists() {
        as_root("install").args(["-d", "-o", &uid().to_string(), CACHE]).run()?;
    }
    let path = Path::new(CACHE).join(format!("{name}.lock"));
    let file = File::create(&path)
        .with_context(|| format!("cannot write in {CACHE}: remove it, or make it yours"))?;
    file.lock()?;
    Ok(file)
}
