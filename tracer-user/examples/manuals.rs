//! `manuals SHARE` writes the man pages and shell completions, for `cargo xtask dist`.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};
use clap_complete::Shell;

fn main() -> Result<()> {
    let share = PathBuf::from(env::args_os().nth(1).context("usage: manuals SHARE")?);
    let directory = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(hsatrace::cli::definition(), directory("man/man1")?)?;
    for (shell, place, name) in [
        (Shell::Bash, "bash-completion/completions", "hsatrace"),
        (Shell::Fish, "fish/vendor_completions.d", "hsatrace.fish"),
        (Shell::Zsh, "zsh/site-functions", "_hsatrace"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut hsatrace::cli::definition(), "hsatrace", &mut script);
        fs::write(directory(place)?.join(name), script)?;
    }
    Ok(())
}
