//! Marker ranges, by text.

use hsatrace_trace::{Marker, MarkerType, State};

use super::{Shared, context::MAX_TEXT};
use crate::{registry::Registry, rows::MarkerRow, spill::Event};

/// What people call a turn of their main loop.
const STEP_WORDS: [&str; 4] = ["step", "iter", "iteration", "batch"];
/// With any other word, it may mean a part of the turn, or another loop.
const MAIN_WORDS: [&str; 7] =
    ["train", "training", "global", "main", "decode", "inference", "engine"];

/// How surely a marker's text says that it is a step, the surest last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    None,
    /// Such as `load_batch` or `eval_step`, which may come once in a step.
    Phase,
    /// Such as `iteration 7`.
    Step,
    /// The frameworks' own. Each has texts that differ in more than their numbers.
    PyTorch,
    SgLang,
    Vllm,
}

impl Claim {
    fn of(text: &str) -> Self {
        let lower = text.to_lowercase();
        let words = || lower.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
        let is_step = |word: &str| STEP_WORDS.contains(&word) || word.ends_with("step");
        match text {
            _ if is_vllms(text) => Self::Vllm,
            _ if text.starts_with("step[") => Self::SgLang,
            _ if text.starts_with("ProfilerStep#") => Self::PyTorch,
            _ if !words().any(is_step) => Self::None,
            _ if words().all(|word| STEP_WORDS.contains(&word) || MAIN_WORDS.contains(&word)) => {
                Self::Step
            }
            _ => Self::Phase,
        }
    }
}

/// vLLM puts each step in `execute_context_2(64)_generation_0(0)`, or the like with more counts.
fn is_vllms(text: &str) -> bool {
    text.starts_with("execute_") && text.contains("context_") && text.contains("_generation_")
}

#[derive(Default)]
pub struct Markers {
    pub families: Registry<(usize, String), Family, { 1 << 15 }>,
    key: (usize, String),
}

/// A process's markers whose texts differ only in their numbers.
pub struct Family {
    pub process: usize,
    /// That of the selected time.
    pub row: MarkerRow,
    pub pattern: String,
    pub claim: Claim,
    /// In the whole trace: its ranges, their sum, and from the first's start to the last's end.
    pub ranges: u64,
    pub time_ns: u64,
    pub extent: (u64, u64),
}

impl Markers {
    pub fn add(&mut self, process: usize, marker: &Marker, shared: &mut Shared) -> Option<()> {
        let Some(start) = marker.start_ns.or(marker.end_ns) else { return Some(()) };
        let open_until = (marker.state == State::Unfinished).then_some(shared.clock.latest);
        let end = marker.end_ns.or(open_until).unwrap_or(start).max(start);
        let time = shared.clock.clip(start, end);
        let text =
            marker.text.as_deref().map_or("", |text| &text[..text.floor_char_boundary(MAX_TEXT)]);
        self.key.0 = process;
        write_pattern(text, &mut self.key.1);
        let id = self.families.id(&self.key, || Family {
            process,
            row: MarkerRow { text: String::new(), count: 0, time_ns: None },
            pattern: self.key.1.clone(),
            claim: Claim::of(text),
            ranges: 0,
            time_ns: 0,
            extent: (start, end),
        });
        let Some(id) = id else { return time.is_none().then_some(()) };
        let family = &mut self.families[id];
        let is_range = marker.marker_type != MarkerType::Mark && marker.start_ns.is_some();
        if is_range {
            family.ranges += 1;
            family.time_ns =
                family.time_ns.saturating_add(marker.end_ns.map_or(0, |_| end - start));
            family.extent = (family.extent.0.min(start), family.extent.1.max(end));
        }
        let Some(time) = time else { return Some(()) };
        if family.row.count == 0 {
            family.row.text = text.into();
        } else if family.row.text != text {
            family.row.text.clone_from(&family.pattern);
        }
        family.row.add(1, marker.end_ns.filter(|_| is_range).map(|_| time.1 - time.0));
        if is_range {
            let flags = u64::from(time.0 == start) * Event::BEGUN
                + u64::from(marker.end_ns == Some(time.1)) * Event::ENDED;
            shared.spill.push(Event::MARKER, id, id, time, flags);
        }
        Some(())
    }
}

/// Puts `*` for each number, except one that is part of a name, such as that of `conv2`.
fn write_pattern(text: &str, pattern: &mut String) {
    pattern.clear();
    let (mut rest, has_names) = (text, !is_vllms(text));
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, number) = rest.split_at(start);
        rest = number.trim_start_matches(|c: char| c.is_ascii_digit());
        let follows = |word: &&str| {
            let tail = &before.as_bytes()[before.len().saturating_sub(word.len())..];
            tail.eq_ignore_ascii_case(word.as_bytes())
        };
        let in_name =
            has_names && before.ends_with(char::is_alphabetic) && !STEP_WORDS.iter().any(follows);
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
        write_pattern("execute_32_context_0(sq0sk0)_generation_32(sq32sk4711)", &mut pattern);
        assert_eq!(pattern, "execute_*_context_*(sq*sk*)_generation_*(sq*sk*)");
    }

    #[test]
    fn a_step_is_told_from_its_phases() {
        for (text, claim) in [
            ("ProfilerStep#4", Claim::PyTorch),
            ("execute_context_2(64)_generation_0(0)", Claim::Vllm),
            ("step[DECODE bs=32]", Claim::SgLang),
            ("train_step 7", Claim::Step),
            ("Iteration #7", Claim::Step),
            ("Optimizer.step#SGD.step", Claim::Phase),
            ("## load_batch ##", Claim::Phase),
            ("batch_norm", Claim::Phase),
            ("warmup_step", Claim::Phase),
            ("forward", Claim::None),
        ] {
            assert_eq!(Claim::of(text), claim, "{text}");
        }
    }
}
