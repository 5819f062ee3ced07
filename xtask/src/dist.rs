//! Makes the Debian package and the tarball, in `target/dist`.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    run::{Run, command, empty_directory, root},
    setup,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Builds with cargo's `profile`, and packs.
pub fn run(profile: &str) -> Result<()> {
    ensure!(["dev", "release"].contains(&profile), "the profiles are dev and release");
    setup::apt(&["dpkg-dev"])?;
    // The whole workspace, so that the dev profile has the features of the tests' build.
    let mut cargo = command("cargo");
    cargo.args(["build", "--locked", "--workspace", "--bin=hsatrace", "--example=manuals"]);
    cargo.args(["--profile", profile]).arg("--target-dir").arg(root().join("target")).run()?;
    let build = root().join("target").join(if profile == "dev" { "debug" } else { profile });

    let out = root().join("target/dist");
    empty_directory(&out)?;
    let work = out.join("work");
    let packages = [tarball(&build, &work, &out)?, deb(&build, &work, &out)?];
    fs::remove_dir_all(work)?;
    packages.iter().for_each(|package| println!("{}", package.display()));
    Ok(())
}

/// Installs the last commit into `target/installed`, as a user would from a URL.
pub fn install_from_git() -> Result<()> {
    let mut cargo = command("cargo");
    cargo.args(["install", "--locked", "--force", "hsatrace", "--git"]);
    cargo.arg(format!("file://{}", root().display()));
    cargo.arg("--root").arg(root().join("target/installed"));
    // It shares the dependencies of a release build, if there has been one.
    cargo.arg("--target-dir").arg(root().join("target")).run()
}

/// Lays out in `tree` what belongs under `prefix`.
fn lay_out(build: &Path, tree: &Path, prefix: &str) -> Result<()> {
    let (share, units) = (tree.join("share"), tree.join("lib/systemd/system"));
    install(&build.join("hsatrace"), &tree.join("bin/hsatrace"))?;
    command(build.join("examples/manuals")).arg(&share).run()?;
    command("gzip").args(["--best", "--no-name", "--recursive"]).arg(share.join("man")).run()?;
    let documents = share.join("doc/hsatrace");
    install(&root().join("deploy/hsatrace.toml"), &documents.join("hsatrace.toml"))?;
    install(&root().join("LICENSE"), &documents.join("copyright"))?;
    let unit = fs::read_to_string(root().join("deploy/hsatrace.service"))?;
    fs::create_dir_all(&units)?;
    Ok(fs::write(units.join("hsatrace.service"), unit.replace("/usr/local", prefix))?)
}

fn install(from: &Path, to: &Path) -> Result<()> {
    command("install").arg("-D").arg(from).arg(to).run()
}

/// Makes the modes right whatever the umask: only directories and the program can be executed.
fn set_modes(tree: &Path) -> Result<()> {
    let mut find = command("find");
    find.arg(tree).args(["(", "-type", "d", "-o", "-path", "*/bin/hsatrace", ")"]);
    find.args(["-exec", "chmod", "00755", "{}", "+", "-o", "-exec", "chmod", "644", "{}", "+"]);
    find.run()
}

fn tarball(build: &Path, work: &Path, out: &Path) -> Result<PathBuf> {
    let name = format!("hsatrace-{VERSION}-{ARCH}-linux");
    lay_out(build, &work.join(&name), "/usr/local")?;
    set_modes(&work.join(&name))?;
    let file = out.join(format!("{name}.tar.gz"));
    let mut tar = command("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=root:0", "--group=root:0", "--file"]);
    tar.arg(&file).arg("--directory").arg(work).arg(name).run()?;
    Ok(file)
}

fn deb(build: &Path, work: &Path, out: &Path) -> Result<PathBuf> {
    let tree = work.join("deb");
    lay_out(build, &tree.join("usr"), "/usr")?;
    install(&root().join("deploy/hsatrace.toml"), &tree.join("etc/hsatrace.toml"))?;
    // Debian's zsh looks under /usr/share by another name.
    let zsh = tree.join("usr/share/zsh");
    fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;

    let architecture = command("dpkg").arg("--print-architecture").read()?;
    let depends = libraries_needed(&tree.join("usr/bin/hsatrace"), work)?;
    let usage = command("du").args(["--summarize", "--apparent-size", "-k"]).arg(&tree).read()?;
    let kibibytes = usage.split('\t').next().unwrap_or_default();
    let control = format!(
        "Package: hsatrace
Version: {VERSION}
Architecture: {architecture}
Maintainer: The hsatrace authors
Installed-Size: {kibibytes}
Depends: {depends}
Section: devel
Priority: optional
Description: trace ROCm processes that are already running
 Shows the kernels, runtime calls and driver ioctls of a process that uses
 AMD GPUs, with no relaunch, preload or ptrace. Its audit daemon has a systemd
 unit, which is not enabled.
"
    );
    fs::create_dir(tree.join("DEBIAN"))?;
    fs::write(tree.join("DEBIAN/control"), control)?;
    fs::write(tree.join("DEBIAN/conffiles"), "/etc/hsatrace.toml\n")?;
    set_modes(&tree)?;
    let file = out.join(format!("hsatrace_{VERSION}_{architecture}.deb"));
    let mut dpkg = command("dpkg-deb");
    dpkg.args(["--root-owner-group", "-Zgzip", "--build"]).arg(tree).arg(&file).read()?;
    Ok(file)
}

/// The packages and versions that the symbols of `program` need.
fn libraries_needed(program: &Path, work: &Path) -> Result<String> {
    // It runs only in what looks like a source package.
    fs::create_dir(work.join("debian"))?;
    fs::write(work.join("debian/control"), "")?;
    let found = command("dpkg-shlibdeps").current_dir(work).arg("-O").arg(program).read()?;
    Ok(found.strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps named no library")?.into())
}
