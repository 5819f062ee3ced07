//! Marker ranges, by text.

use hsatrace_trace::{Marker, MarkerType, State};

use super::{Shared, context::MAX_TEXT};
use crate::{registry::Registry, rows::MarkerRow, spill::Event};

/// What people call a turn of their main loop.
pub const STEP_WORDS: [&str; 4] = ["step", "iter", "iteration", "batch"];

#[derive(Default)]
pub struct Markers {
    pub families: Registry<(usize, String), Family, { 1 << 15 }>,
    key: (usize, String),
}

/// A process's markers whose texts differ only in their numbers.
pub struct Family {
    pub process: usize,
    pub row: MarkerRow,
    /// Whole ranges, and the time from the first one's start to the last one's end.
    pub ranges: u64,
    pub extent: (u64, u64),
}

impl Markers {
    pub fn add(&mut self, process: usize, marker: &Marker, shared: &mut Shared) -> Option<()> {
        let Some(start) = marker.start_ns.or(marker.end_ns) else { return Some(()) };
        let open_until = (marker.state == State::Unfinished).then_some(shared.clock.latest);
        let end = marker.end_ns.or(open_until).unwrap_or(start);
        let Some(time) = shared.clock.clip(start, end) else { return Some(()) };
        let text =
            marker.text.as_deref().map_or("", |text| &text[..text.floor_char_boundary(MAX_TEXT)]);
        self.key.0 = process;
        write_pattern(text, &mut self.key.1);
        let row = || MarkerRow { text: text.into(), count: 0, time_ns: None };
        let id = self.families.id(&self.key, || Family {
            process,
            row: row(),
            ranges: 0,
            extent: time,
        })?;
        let family = &mut self.families[id];
        if family.row.text != text {
            family.row.text.clone_from(&self.key.1);
        }
        family.row.add(1, None);
        if marker.marker_type == MarkerType::Mark || marker.start_ns.is_none() {
            return Some(());
        }
        if marker.end_ns.is_some() {
            family.row.add(0, Some(time.1 - time.0));
        }
        family.ranges += 1;
        family.extent = (family.extent.0.min(time.0), family.extent.1.max(time.1));
        shared.spill.push(Event::MARKER, id, id, time, u64::from(time.0 == start));
        Some(())
    }
}

/// Puts `*` for each number, except one that is part of a name, such as that of `conv2`.
fn write_pattern(text: &str, pattern: &mut String) {
    pattern.clear();
    let mut rest = text;
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, number) = rest.split_at(start);
        rest = number.trim_start_matches(|c: char| c.is_ascii_digit());
        let follows = |word: &&str| {
            let tail = &before.as_bytes()[before.len().saturating_sub(word.len())..];
            tail.eq_ignore_ascii_case(word.as_bytes())
        };
        let in_name = before.ends_with(char::is_alphabetic) && !STEP_WORDS.iter().any(follows);
        pattern.extend([before, if in_name { &number[..number.len() - rest.len()] } else { "*" }]);
    }
    pattern.push_str(rest);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_dropped_and_names_are_kept() {
        let mut pattern = String::new();
        write_pattern("Step12/conv2 of #345 é", &mut pattern);
        assert_eq!(pattern, "Step*/conv2 of #* é");
    }
}
