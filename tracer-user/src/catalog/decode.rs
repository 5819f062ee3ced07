//! From the bytes that a probe copied to named values.

use std::sync::Arc;

use hsatrace_trace::{Address, Args, Domain, Value, is_failure, status_name};

use super::{Role, Spec, words::Words};

/// What was copied of one call, as its [`Capture`](super::Capture) asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw<'a> {
    /// The argument words. An ioctl has none.
    pub slots: &'a [u64],
    /// The input, or an ioctl's struct at entry. Empty if unreadable; text lacks its NUL.
    pub input: &'a [u8],
    /// Whether the text went on.
    pub input_cut: bool,
    /// The two outputs in order, or an ioctl's struct at exit. `None` before then, or if unreadable.
    pub output: Option<&'a [u8]>,
}

/// How to get one argument.
#[derive(Debug)]
pub enum Param {
    Field(Field),
    Product(Vec<Factor>),
    /// Not passed to the function, and left for the collector to fill in.
    Blank,
    /// The name that the result would have as a status.
    AsStatus(Domain),
}

/// A term of a computed size.
#[derive(Clone, Copy, Debug)]
pub enum Factor {
    Constant(u64),
    /// A number, or the size of a data type.
    Field(Field),
    /// The product is known only if this pointer is null.
    Unless(Field),
}

/// A value that lies in the captured bytes.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub source: Source,
    pub offset: usize,
    pub kind: Kind,
}

/// Which captured bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Slots,
    Input,
    /// With the slot that pointed to it, unless it is an ioctl's.
    Output(Option<u8>),
}

/// The type of a [`Field`]. Widths are in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Address,
    Unsigned(usize),
    Signed(usize),
    Words(&'static Words),
    /// Three 32-bit numbers, this far apart.
    Dim3(usize),
    /// A float of milliseconds, given as nanoseconds.
    Millis,
    Text,
}

/// What is in `rax` at a function's exit.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Returns {
    #[default]
    Void,
    Status,
    I32,
    U32,
    #[serde(rename = "ptr", alias = "i64", alias = "u64")]
    Word,
    /// Perhaps a status. What is too large for one is dropped.
    Unknown,
}

impl Spec {
    /// The values of [`Function::params`](hsatrace_trace::Function::params). Outputs are unknown
    /// unless the call succeeded.
    ///
    /// Only text allocates, and a list longer than [`Args`] holds inline. No launch or hot
    /// function has either.
    pub fn args(&self, raw: &Raw, result: Option<i64>) -> Args {
        let wrote = |status| status == 0 || self.answers(status);
        let succeeded = !self.function.returns_status || result.is_some_and(wrote);
        let raw = Raw { output: raw.output.filter(|_| succeeded), ..*raw };
        self.params.iter().map(|param| param.value(&raw, result).unwrap_or_default()).collect()
    }

    /// Whether `--stacks` takes its calls' stacks. A wait for a device or an event has no role.
    pub fn has_stack(&self) -> bool {
        self.role.launches()
            || matches!(
                self.role,
                Role::Allocate { .. }
                    | Role::Free { .. }
                    | Role::Copy(_)
                    | Role::Synchronize { .. }
            )
            || self.function.name.ends_with("Synchronize")
    }

    /// The slot of a collective's communicator.
    pub fn communicator_slot(&self) -> Option<u8> {
        let Role::Collective { comm, .. } = self.role else { return None };
        self.slot_of(comm)
    }

    pub(super) fn slot_of(&self, param: usize) -> Option<u8> {
        match self.params[param] {
            Param::Field(Field { source: Source::Slots, offset, .. }) => Some((offset / 8) as u8),
            _ => None,
        }
    }

    /// What a call returned, given `rax` at its exit. `None` if that means nothing.
    pub fn result(&self, register: u64) -> Option<i64> {
        match self.returns {
            Returns::Void => None,
            Returns::Status | Returns::I32 => Some((register as i32).into()),
            Returns::U32 => Some((register as u32).into()),
            Returns::Word => Some(register as i64),
            Returns::Unknown => u16::try_from(register as u32).ok().map(i64::from),
        }
    }

    /// Whether outputs are written despite a status other than 0. A communicator that is still
    /// being set up has its handle, but an event that is not ready has no time.
    fn answers(&self, status: i64) -> bool {
        let domain = self.function.domain;
        domain != Domain::Hip && !is_failure(domain, status)
    }
}

impl Param {
    fn value(&self, raw: &Raw, result: Option<i64>) -> Option<Value> {
        match self {
            Self::Field(field) => field.value(raw),
            Self::Product(factors) => {
                let times = |product: u64, factor: &Factor| product.checked_mul(factor.value(raw)?);
                factors.iter().try_fold(1, times).map(Value::Unsigned)
            }
            Self::Blank => None,
            Self::AsStatus(domain) => {
                Some(Value::Text(Arc::new(status_name(*domain, result?)?.into())))
            }
        }
    }
}

impl Factor {
    fn value(&self, raw: &Raw) -> Option<u64> {
        match self {
            Self::Constant(value) => Some(*value),
            Self::Field(field) => match field.kind {
                Kind::Words(words) => words.get(field.number(raw)?)?.bytes,
                _ => field.number(raw),
            },
            Self::Unless(field) => (field.number(raw)? == 0).then_some(1),
        }
    }
}

impl Kind {
    /// How many bytes a value spans.
    pub fn width(self) -> usize {
        match self {
            Self::Address | Self::Text => 8,
            Self::Unsigned(width) | Self::Signed(width) => width,
            Self::Words(_) | Self::Millis => 4,
            Self::Dim3(stride) => 2 * stride + 4,
        }
    }
}

impl Field {
    fn value(&self, raw: &Raw) -> Option<Value> {
        Some(match self.kind {
            Kind::Address => Value::Address(Address(self.number(raw)?)),
            Kind::Unsigned(_) => Value::Unsigned(self.number(raw)?),
            Kind::Signed(width) => {
                let unused = 64 - 8 * width;
                Value::Signed((self.number(raw)? << unused) as i64 >> unused)
            }
            Kind::Words(words) => {
                let number = self.number(raw)?;
                words.get(number).map_or(Value::Unsigned(number), |w| Value::Text(w.text.clone()))
            }
            Kind::Dim3(stride) => {
                let bytes = self.bytes(raw)?;
                Value::Dim3([0, 1, 2].map(|i| little_endian(&bytes[i * stride..][..4]) as u32))
            }
            Kind::Millis => {
                let ns = f64::from(f32::from_bits(self.number(raw)? as u32)) * 1e6;
                Value::Signed(ns.is_finite().then_some(ns.round() as i64)?)
            }
            Kind::Text if raw.input.is_empty() => return None,
            Kind::Text => {
                let mut text = String::from_utf8_lossy(raw.input).into_owned();
                if raw.input_cut {
                    // The cut may have split a character.
                    text.truncate(text.trim_end_matches(char::REPLACEMENT_CHARACTER).len());
                    text.push('…');
                }
                Value::Text(Arc::new(text))
            }
        })
    }

    fn number(&self, raw: &Raw) -> Option<u64> {
        self.bytes(raw).map(little_endian)
    }

    fn bytes<'a>(&self, raw: &Raw<'a>) -> Option<&'a [u8]> {
        let bytes = match self.source {
            Source::Slots => bytemuck::cast_slice(raw.slots),
            Source::Input => raw.input,
            // A null pointer declines an optional output.
            Source::Output(Some(slot)) if *raw.slots.get(usize::from(slot))? == 0 => return None,
            Source::Output(_) => raw.output?,
        };
        bytes.get(self.offset..self.offset + self.kind.width())
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)),
    }
}
