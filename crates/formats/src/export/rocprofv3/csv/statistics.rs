//! The `_stats.csv` files.

use rustc_hash::FxHashMap;

use super::rows::Cells;
use crate::export::line::Line;

pub(super) const COLUMNS: &str =
    "Name Calls TotalDurationNs AverageNs Percentage MinNs MaxNs StdDev";

/// A program can make up marker texts for ever. Past this many bytes of them, they share a row.
const MAX_NAME_BYTES: usize = 16 << 20;
const OTHER_NAMES: &str = "(other names)";

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    calls: u64,
    total_ns: u128,
    /// Estimates tell nothing of single calls, so they give none.
    spread: Option<Spread>,
}

#[derive(Clone, Copy)]
struct Spread {
    min_ns: u64,
    max_ns: u64,
    /// The sum of squared distances from the mean.
    squares: f64,
}

impl Totals {
    fn mean(&self) -> f64 {
        self.total_ns as f64 / self.calls.max(1) as f64
    }

    fn add(&mut self, other: Self) {
        if self.calls == 0 {
            return *self = other;
        }
        let (ours, theirs) = (self.calls as f64, other.calls as f64);
        let between = (self.mean() - other.mean()).powi(2) * ours * theirs / (ours + theirs);
        self.spread = self.spread.zip(other.spread).map(|(a, b)| Spread {
            min_ns: a.min_ns.min(b.min_ns),
            max_ns: a.max_ns.max(b.max_ns),
            squares: a.squares + b.squares + between,
        });
        self.calls += other.calls;
        self.total_ns += other.total_ns;
    }
}

#[derive(Default)]
pub(super) struct Statistics {
    rows: FxHashMap<String, Totals>,
    name_bytes: usize,
}

impl Statistics {
    pub fn measure(&mut self, name: &str, ns: u64) {
        let spread = Some(Spread { min_ns: ns, max_ns: ns, squares: 0.0 });
        self.add(name, Totals { calls: 1, total_ns: ns.into(), spread });
    }

    pub fn estimate(&mut self, name: &str, ns: u64) {
        self.add(name, Totals { calls: 1, total_ns: ns.into(), spread: None });
    }

    pub fn add(&mut self, name: &str, totals: Totals) {
        if let Some(row) = self.rows.get_mut(name) {
            return row.add(totals);
        }
        self.name_bytes += name.len() + size_of::<(String, Totals)>();
        let name = if self.name_bytes > MAX_NAME_BYTES { OTHER_NAMES } else { name };
        self.rows.entry(name.to_owned()).or_default().add(totals);
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn sum(&self) -> Totals {
        let mut sum = Totals::default();
        self.rows.values().for_each(|row| sum.add(*row));
        sum
    }

    /// Appends the rows, the largest first.
    pub fn write(&self, line: &mut Line) {
        let whole_ns = self.sum().total_ns.max(1) as f64;
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|&(name, row)| (std::cmp::Reverse(row.total_ns), name));
        for (name, row) in rows {
            line.quoted("", name).number(",", row.calls).number(",", row.total_ns).raw(",");
            line.raw(&real(row.mean()));
            line.raw(",").raw(&percentage(100.0 * row.total_ns as f64 / whole_ns));
            match row.spread {
                Some(Spread { min_ns, max_ns, squares }) => {
                    let deviation = (squares / (row.calls - 1).max(1) as f64).sqrt();
                    line.number(",", min_ns).number(",", max_ns).raw(",").raw(&real(deviation))
                }
                None => line.raw(",,,"),
            };
            line.raw("\n");
        }
    }
}

fn real(value: f64) -> String {
    if value > 0.01 { format!("{value:.6}") } else { scientific(value, 8) }
}

fn percentage(value: f64) -> String {
    match value {
        1.0.. => format!("{value:.2}"),
        _ if value > 0.01 => format!("{value:.4}"),
        _ => scientific(value, 3),
    }
}

/// As C's `%e`, whose exponent has a sign and two digits.
fn scientific(value: f64, decimals: usize) -> String {
    let text = format!("{value:.decimals$e}");
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_printed_as_rocprofv3_prints_them() {
        let mut statistics = Statistics::default();
        for (name, ns) in [("a", 100_000), ("a", 200_000), ("a", 600_000), ("b", 900), ("c", 9)] {
            statistics.measure(name, ns);
        }
        let mut line = Line::default();
        statistics.write(&mut line);
        let expected = "\"a\",3,900000,300000.000000,99.90,100000,600000,264575.131106\n\
                        \"b\",1,900,900.000000,0.0999,900,900,0.00000000e+00\n\
                        \"c\",1,9,9.000000,9.990e-04,9,9,0.00000000e+00\n";
        assert_eq!(String::from_utf8(line.0).unwrap(), expected);
    }
}
