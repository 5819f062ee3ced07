//! `report` and each export, on made-up traces of 1 and 10 million records.

use std::{fs, process::Stdio};

use anyhow::{Context, Result};

use super::rig::{Rig, TRACE};
use crate::run::{Run, command};

const EXPORTS: [&str; 7] = ["perfetto", "chrome", "csv", "json", "rocpd", "ctf", "parquet"];

pub fn run(rig: &Rig) -> Result<()> {
    let exports = EXPORTS.map(|format| format!("export --format {format}"));
    let commands =
        ["report".to_owned(), "report --format html".to_owned()].into_iter().chain(exports);
    let commands: Vec<_> = commands.collect();
    for millions in [1, 10] {
        rig.program(&format!("synthetic {millions}000000 {TRACE}")).run()?;
        println!(
            "\n{:28}{:>12}{:>10}",
            format!("{millions} million records"),
            "records/s",
            "peak MiB"
        );
        for arguments in &commands {
            let mut time = command("time");
            time.args(["--format=%e %M", "--output=time"])
                .arg(&rig.programs["hsatrace"])
                .args(arguments.split(' '));
            time.args([TRACE, "-o", "output"])
                .current_dir(&rig.scratch)
                .stderr(Stdio::null())
                .status()?
                .success()
                .then_some(())
                .context(arguments.clone())?;
            let figures = fs::read_to_string(rig.scratch.join("time"))?;
            let (seconds, kib) = figures.trim().split_once(' ').context("time gave no figures")?;
            let (rate, mib) =
                (f64::from(millions) * 1e6 / seconds.parse::<f64>()?, kib.parse::<f64>()? / 1024.0);
            println!("{arguments:28}{rate:>12.0}{mib:>10.0}");
            let output = rig.scratch.join("output");
            fs::remove_file(&output).or_else(|_| fs::remove_dir_all(&output))?;
        }
    }
    Ok(())
}
