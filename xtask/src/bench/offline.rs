//! `report` and each export, on made-up traces of 1 and 10 million records.

use std::{fs, process::Stdio, time::Instant};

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
            time.args(["--format=%M", "--output=time"])
                .arg(&rig.programs["hsatrace"])
                .args(arguments.split(' '));
            // Its own clock has steps of 10 ms, which is a tenth of the shortest run.
            let start = Instant::now();
            time.args([TRACE, "-o", "output"])
                .current_dir(&rig.scratch)
                .stderr(Stdio::null())
                .status()?
                .success()
                .then_some(())
                .context(arguments.clone())?;
            let rate = f64::from(millions) * 1e6 / start.elapsed().as_secs_f64();
            let kib: f64 = fs::read_to_string(rig.scratch.join("time"))?.trim().parse()?;
            let mib = kib / 1024.0;
            println!("{arguments:28}{rate:>12.0}{mib:>10.0}");
            let output = rig.scratch.join("output");
            fs::remove_file(&output).or_else(|_| fs::remove_dir_all(&output))?;
        }
    }
    Ok(())
}
