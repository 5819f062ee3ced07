//! Text for people. Shared by hsatrace's own crates, and not a stable interface.

use std::borrow::Cow;

/// Escapes whatever could drive a terminal or reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let active =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(active) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if active(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    Cow::Owned(safe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_the_rest_is_kept() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é\"\\"), "a\\u{1b}[2J\\n\\u{202e}é\"\\");
    }
}
