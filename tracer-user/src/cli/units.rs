//! Times and sizes, as people type them.

use std::time::Duration;

/// A bare number is seconds.
pub fn duration(text: &str) -> anyhow::Result<Duration> {
    let unit = if text.trim().parse::<f64>().is_ok() { "s" } else { "" };
    Ok(humantime::parse_duration(&format!("{}{unit}", text.trim()))?)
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
