//! Builds a line of JSON or CSV. `write!` would take most of an export's time.

use std::io::{self, Write};

use hsatrace_trace::{Call, Value};
use serde::Serialize;

#[derive(Default)]
pub(super) struct Line(pub Vec<u8>);

impl Line {
    #[inline(always)]
    pub fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    /// `before`, and then a number.
    #[inline(always)]
    pub fn number(&mut self, before: &str, number: impl itoa::Integer) -> &mut Self {
        self.raw(before).digits(number)
    }

    fn digits(&mut self, number: impl itoa::Integer) -> &mut Self {
        match itoa::Buffer::new().format(number).as_bytes() {
            // Most are one digit, which is not worth a call of `memcpy`.
            &[digit] => self.0.push(digit),
            digits => self.0.extend_from_slice(digits),
        }
        self
    }

    /// `before`, and then a value as JSON.
    #[inline(always)]
    pub fn json(&mut self, before: &str, value: &(impl Serialize + ?Sized)) -> &mut Self {
        self.raw(before);
        serde_json::to_writer(&mut self.0, value).expect("records have only strings as keys");
        self
    }

    /// As [`Self::json`], but nothing if the value is not known.
    #[inline(always)]
    pub fn known(&mut self, before: &str, value: Option<impl Serialize>) -> &mut Self {
        if let Some(value) = value { self.json(before, &value) } else { self }
    }

    /// A call's argument as plain text, or nothing if it is not known.
    pub fn argument(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Unsigned(number) => self.number("", *number),
            Value::Signed(number) => self.number("", *number),
            Value::Dim3([x, y, z]) => self.number("[", *x).number(",", *y).number(",", *z).raw("]"),
            Value::Text(text) => self.raw(text),
            Value::Address(address) => {
                let digits = (0..=address.0.checked_ilog(16).unwrap_or(0)).rev();
                let digit =
                    |place: u32| b"0123456789abcdef"[(address.0 >> (4 * place)) as usize & 15];
                self.raw("0x").0.extend(digits.map(digit));
                self
            }
            _ => self,
        }
    }

    /// A call's arguments as a JSON object.
    pub fn arguments(&mut self, call: &Call) -> &mut Self {
        self.raw("{");
        for (place, (name, value)) in call.function.params.iter().zip(&call.args).enumerate() {
            if place > 0 {
                self.raw(",");
            }
            self.json("", name).raw(":");
            match value {
                Value::Address(_) => self.raw("\"").argument(value).raw("\""),
                Value::Unsigned(_) | Value::Signed(_) | Value::Dim3(_) => self.argument(value),
                _ => self.json("", value),
            };
        }
        self.raw("}")
    }

    /// Writes what has been built, and starts again.
    pub fn send(&mut self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        out.write_all(&self.0)?;
        self.0.clear();
        Ok(())
    }
}
