//! Text for people. Shared by hsatrace's own crates, and not a stable interface.

mod names;
mod table;

use std::{
    borrow::Cow,
    io::{self, Write},
};

pub use names::{cut, short_names};
use serde::Serialize;
pub use table::Table;

fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes whatever could drive a terminal or reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    Cow::Owned(safe)
}

/// A length of time, to three figures: `39.4 ms`.
pub fn duration(ns: u64) -> String {
    let units = [(1e3, "µs"), (1e6, "ms")];
    let (scale, unit) =
        units.into_iter().find(|(scale, _)| (ns as f64) < scale * 999.5).unwrap_or((1e9, "s"));
    match ns as f64 / scale {
        _ if ns < 1000 => format!("{ns} ns"),
        value @ ..9.995 => format!("{value:.2} {unit}"),
        value @ ..99.95 => format!("{value:.1} {unit}"),
        value => format!("{} {unit}", count(value.round() as u64)),
    }
}

/// A size: `1.5 GiB`.
pub fn bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// A whole number with its thousands apart: `43,915`.
pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// A number of things: `1 call`, `2,000 dispatches`.
pub fn counted(number: u64, one: &str, many: &str) -> String {
    format!("{} {}", count(number), if number == 1 { one } else { many })
}

/// What a loss is of: `12 dispatch records`.
pub fn lost(what: &str, number: Option<u64>) -> String {
    let number = number.map_or("an unknown number of".to_owned(), count);
    match what {
        crate::Loss::ANY_KIND => format!("{number} records"),
        _ => format!("{number} {what} records"),
    }
}

/// An enumerator's word in JSON: `host-to-device`.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

/// A time in RFC 3339, to the second: `2026-03-01 14:00:00`.
pub fn wall_time(time: &str) -> String {
    time.get(..19).unwrap_or_default().replace('T', " ")
}

/// A signal: `SIGKILL`.
pub fn signal_name(signal: i32) -> String {
    let names = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
                 CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let name = (1..).zip(names.split(' ')).find(|&(number, _)| number == signal);
    name.map_or(format!("signal {signal}"), |(_, name)| format!("SIG{name}"))
}

/// Writes a value as a line of JSON that, like [`printable`] text, is safe on a terminal.
pub fn write_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, InertJson))?;
    out.write_all(b"\n")
}

/// JSON itself escapes only the ASCII control characters.
struct InertJson;

impl serde_json::ser::Formatter for InertJson {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.is_ascii() {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match is_active(c) {
            true => write!(out, "\\u{:04x}", u32::from(c)),
            false => write!(out, "{c}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_the_rest_is_kept() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é\"\\"), "a\\u{1b}[2J\\n\\u{202e}é\"\\");
    }

    #[test]
    fn numbers_round_into_the_next_unit() {
        let durations = [999, 1000, 9_996, 39_440_000, 999_600_000, 86_400_000_000_000];
        let expected = ["999 ns", "1.00 µs", "10.0 µs", "39.4 ms", "1.00 s", "86,400 s"];
        assert_eq!(durations.map(duration), expected);
        assert_eq!(count(1_002_003), "1,002,003");
        assert_eq!(bytes(3 << 29), "1.5 GiB");
    }

    #[test]
    fn json_cannot_drive_a_terminal() {
        let mut line = Vec::new();
        write_json_line(&mut line, &"é\u{9b}\x1b").unwrap();
        assert_eq!(line, "\"é\\u009b\\u001b\"\n".as_bytes());
    }
}
