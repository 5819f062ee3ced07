//! Addresses and handles.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An address or handle. In JSON it is a `"0x…"` string, since a double cannot hold it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value = text.strip_prefix("0x").and_then(|hex| u64::from_str_radix(hex, 16).ok());
        value.map(Self).ok_or_else(|| de::Error::custom(format!("{text:?} is not 0x and hex")))
    }
}
