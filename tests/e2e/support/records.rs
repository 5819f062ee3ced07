//! JSON Lines: a dump, a workload's log or the device's truth.

use std::ops::Deref;

use serde_json::Value;

/// Records in the order of their lines.
#[derive(Clone, Debug, Default)]
pub struct Records(Vec<Value>);

/// The ids of the findings of a report or a diff.
pub fn finding_ids(report: &Value) -> Vec<&str> {
    report["findings"].as_array().expect("findings").iter().map(|it| it.text("id")).collect()
}

impl Records {
    /// Parses every complete line, so the text may still be growing.
    pub fn parse(text: &str) -> Self {
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{e}: {line}"));
        Self(lines.map(parse).collect())
    }

    /// Those of one `kind`, or in a log of one `ev`.
    pub fn of(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.iter().filter(move |record| record["kind"] == kind || record["ev"] == kind)
    }

    /// The only one of its kind.
    #[track_caller]
    pub fn one(&self, kind: &str) -> &Value {
        let all: Vec<_> = self.of(kind).collect();
        assert_eq!(all.len(), 1, "expected one `{kind}` record: {:#?}", &all[..all.len().min(5)]);
        all[0]
    }

    /// Those that `keep` accepts.
    pub fn only(&self, keep: impl Fn(&Value) -> bool) -> Self {
        Self(self.iter().filter(|record| keep(record)).cloned().collect())
    }
}

impl Deref for Records {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.0
    }
}

/// Fields that a record must have.
pub trait Fields {
    /// A whole number, or an address written as `"0x…"`.
    fn number(&self, field: &str) -> u64;
    /// A string.
    fn text(&self, field: &str) -> &str;
}

impl Fields for Value {
    #[track_caller]
    fn number(&self, field: &str) -> u64 {
        let address = || u64::from_str_radix(self[field].as_str()?.strip_prefix("0x")?, 16).ok();
        let Some(number) = self[field].as_u64().or_else(address) else {
            panic!("`{field}` is not a number in {self}")
        };
        number
    }

    #[track_caller]
    fn text(&self, field: &str) -> &str {
        let Some(text) = self[field].as_str() else { panic!("`{field}` is not text in {self}") };
        text
    }
}
