//! Figures and names as people read them.

use std::fmt::{self, Write};

use hsatrace_trace::{
    Frame,
    text::{self, printable},
};

use crate::{Basis, frames};

/// The width of a page of text.
pub const PAGE: usize = 100;
/// The width of a kernel's name in a sentence.
pub const NAME_IN_SENTENCE: usize = 56;

/// A line of the program, in a sentence.
pub fn line(frame: &Frame) -> String {
    frames::brief(frame, 2 * NAME_IN_SENTENCE)
}

/// A dispatch's sizes: `grid 64×1×1, workgroup 64×1×1`.
pub fn shape(grid: [u32; 3], workgroup: [u32; 3]) -> String {
    let [grid, workgroup] = [grid, workgroup].map(|[x, y, z]| format!("{x}×{y}×{z}"));
    format!("grid {grid}, workgroup {workgroup}")
}

pub fn time(ns: f64) -> String {
    text::duration(ns.abs() as u64)
}

/// A time from the trace's start, as `--from` takes it.
pub fn offset(ns: u64) -> String {
    format!("{:.3} s", ns as f64 / 1e9)
}

/// `part` as a whole percentage.
pub fn share(part: f64, whole: f64) -> String {
    format!("{:.0}%", 100.0 * part / whole)
}

/// A rate or a mean: whole if it is large, and else with a decimal or two.
pub fn amount(value: f64) -> String {
    match value {
        _ if value >= 100.0 || value.fract() == 0.0 => text::count(value.round() as u64),
        1.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

/// What must follow a figure that has this basis.
pub fn if_sampled(basis: Option<Basis>) -> &'static str {
    if basis == Some(Basis::Sampled) { " (sampled)" } else { "" }
}

/// The first `most` items, and how many more there are.
pub fn some_of(mut items: impl Iterator<Item = String>, most: usize, between: &str) -> String {
    let first = Vec::from_iter(items.by_ref().take(most)).join(between);
    match items.count() {
        0 => first,
        more => format!("{first}{between}and {more} more"),
    }
}

/// A table's cell, which is empty if the value is unknown.
pub fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

/// Writes text as lines that fit the page, the first after `lead` and the rest under it.
pub fn paragraph(out: &mut impl Write, lead: &str, text: &str) -> fmt::Result {
    let indent = lead.chars().count();
    let mut column = indent;
    out.write_str(lead)?;
    for word in printable(text).split(' ') {
        let width = word.chars().count();
        if column > indent && column + 1 + width > PAGE {
            write!(out, "\n{:indent$}", "")?;
            column = indent;
        }
        let space = if column > indent { " " } else { "" };
        write!(out, "{space}{word}")?;
        column += space.len() + width;
    }
    writeln!(out)
}
