//! Times and sizes, as people type them.

use std::time::Duration;

/// A bare number is seconds.
pub fn duration(text: &str) -> anyhow::Result<Duration> {
    let unit = if text.trim().parse::<f64>().is_ok() { "s" } else { "" };
    let zero = if text.trim().starts_with('.') { "0" } else { "" };
    Ok(humantime::parse_duration(&format!("{zero}{}{unit}", text.trim()))?)
}

/// How long to watch, for a result that needs some time to pass.
pub fn watch_time(text: &str) -> anyhow::Result<Duration> {
    let (time, limits) = (duration(text)?, Duration::from_millis(100)..=Duration::from_secs(600));
    anyhow::ensure!(limits.contains(&time), "give a time from 100ms to 10min");
    Ok(time)
}

/// A bare number is bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).or(Err("expected a size such as 64MiB".into()))
}

/// With or without its sign.
pub fn percent(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches('%').trim_end().parse::<f64>().ok();
    number
        .filter(|number| (0.0..f64::INFINITY).contains(number))
        .ok_or("expected a percentage such as 2 or 0.5%".into())
}
