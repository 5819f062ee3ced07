//! Repeated measurements.

use std::fmt;

/// How often each thing is measured: 5 times, unless `HSATRACE_BENCH_ROUNDS` says otherwise.
pub fn count() -> usize {
    std::env::var("HSATRACE_BENCH_ROUNDS").ok().and_then(|count| count.parse().ok()).unwrap_or(5)
}

/// Shown as the median, with the least and the greatest.
#[derive(Default)]
pub struct Rounds(pub Vec<f64>);

impl Rounds {
    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    pub fn median(&self) -> f64 {
        let sorted = self.sorted();
        sorted
            .get(sorted.len() / 2)
            .map_or(f64::NAN, |upper| (upper + sorted[(sorted.len() - 1) / 2]) / 2.0)
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sorted, digits) = (self.sorted(), f.precision().unwrap_or(2));
        let text = match sorted.first().zip(sorted.last()) {
            Some((least, greatest)) => {
                format!("{:.digits$} ({least:.digits$} to {greatest:.digits$})", self.median())
            }
            None => "no valid round".to_owned(),
        };
        write!(f, "{text:<0$}", f.width().unwrap_or(0))
    }
}
