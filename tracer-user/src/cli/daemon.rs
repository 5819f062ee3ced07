//! `hsatrace daemon`: audit the whole machine, always on.

use std::{path::PathBuf, process::ExitCode};

use crate::daemon::{self, settings::Settings};

/// Audit every process that opens a GPU, serve metrics, and keep a flight recorder
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo hsatrace daemon --dir /var/lib/hsatrace --listen 127.0.0.1:9464
  hsatrace daemon --check --config /etc/hsatrace.toml")]
pub struct Args {
    /// Where the audit log and the snapshots of incidents are kept
    #[arg(long, required_unless_present = "check")]
    dir: Option<PathBuf>,
    /// A TOML file, which SIGHUP reloads
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve /metrics and /healthz here. A port alone is on loopback, and :PORT on every address
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The machine's name in the log and the metrics, for a daemon in a pod [default: its host name]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    hostname: Option<String>,
    /// Print the settings that the config gives, and exit
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(name) = args.hostname {
        crate::host::GIVEN_NAME.get_or_init(|| name);
    }
    match args.dir.filter(|_| !args.check) {
        Some(dir) => {
            daemon::run(&dir, args.config, args.listen.as_deref().map(address).as_deref())?
        }
        None => {
            let settings = Settings::load(args.config.as_deref())?;
            std::io::Write::write_all(&mut std::io::stdout(), settings.to_string().as_bytes())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn address(text: &str) -> String {
    match text.trim() {
        port if port.parse::<u16>().is_ok() => format!("127.0.0.1:{port}"),
        port if port.starts_with(':') => format!("0.0.0.0{port}"),
        address => address.trim_start_matches("http://").into(),
    }
}
