//! Words for the values of enumerations.

use std::sync::{Arc, LazyLock};

/// An enumeration of `words.txt`.
#[derive(Debug)]
pub struct Words {
    name: &'static str,
    mask: u64,
    words: Vec<Word>,
}

/// An enumerator.
#[derive(Debug)]
pub struct Word {
    value: u64,
    /// Built once, so that decoding allocates nothing.
    pub text: Arc<String>,
    /// The size of an element, if it names a data type.
    pub bytes: Option<u64>,
}

static ALL: LazyLock<Vec<Words>> =
    LazyLock::new(|| super::parse::rows(include_str!("words.txt"), Words::parse).collect());

impl Words {
    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|words| words.name == name)
    }

    pub fn get(&self, value: u64) -> Option<&Word> {
        self.words.iter().find(|word| word.value == value & self.mask)
    }

    fn parse(row: &'static str) -> Option<Self> {
        let mut columns = row.split_whitespace();
        let (name, mask) = with_number(columns.next()?, '&')?;
        let word = |column: &'static str| {
            let (value, rest) = column.split_once('=')?;
            let (text, bytes) = with_number(rest, '*')?;
            Some(Word { value: value.parse().ok()?, text: Arc::new(text.to_owned()), bytes })
        };
        let words = columns.map(word).collect::<Option<_>>()?;
        Some(Self { name, mask: mask.unwrap_or(u64::MAX), words })
    }
}

/// Splits off the number that may follow `mark`. `None` if something else follows it.
pub fn with_number(text: &str, mark: char) -> Option<(&str, Option<u64>)> {
    match text.split_once(mark) {
        Some((text, number)) => Some((text, Some(number.parse().ok()?))),
        None => Some((text, None)),
    }
}
