//! Whether a function can be entered other than by a call that names it.
//!
//! Such a call is the only kind that tells, from its return address, which function it went to.

use super::{depth, module::Loaded};
use crate::process::Memory;

/// A larger module is not searched.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// Reading one from the process brings its pages in.
const MAX_MEMORY_BYTES: u64 = 1 << 20;
const PIECE_BYTES: usize = 64 << 10;
/// Pieces overlap, so that each word and each instruction sought is whole in one.
const WORD: usize = 8;

impl Loaded {
    /// Whether nothing in the module exports the function at `start`, takes its address or jumps
    /// to it. Bytes that only look so count too.
    pub fn is_only_called_directly(&self, start: u64) -> bool {
        let limit = if self.is_file() { MAX_FILE_BYTES } else { MAX_MEMORY_BYTES };
        let (contents, code) = (self.contents(), self.code());
        let bytes = contents.iter().map(|it| it.end.wrapping_sub(it.start));
        if !(1..=limit).contains(&bytes.fold(0, u64::saturating_add)) {
            return false;
        }
        contents.iter().all(|range| {
            let is_code = code.iter().any(|it| it.contains(&range.start));
            range.clone().step_by(PIECE_BYTES).all(|at| {
                let count = ((range.end - at) as usize).min(PIECE_BYTES + WORD);
                self.read_many(at, count).is_some_and(|bytes| {
                    !(self.has_pointer(&bytes, at, start)
                        || is_code && self.has_reference(&bytes, at, start))
                })
            })
        })
    }

    /// In a variable, a relocation or a symbol, or in the code of a program that cannot be moved.
    fn has_pointer(&self, bytes: &[u8], at: u64, start: u64) -> bool {
        let own = self.own(start);
        if own == start {
            return bytes.windows(4).any(|it| it == (own as u32).to_le_bytes());
        }
        let aligned = bytes.get(at.wrapping_neg() as usize % WORD..).unwrap_or_default();
        aligned.as_chunks().0.iter().any(|&it| [own, start].contains(&u64::from_le_bytes(it)))
    }

    /// A `lea` or a jump.
    fn has_reference(&self, bytes: &[u8], at: u64, start: u64) -> bool {
        (0..bytes.len()).any(|place| {
            let here = at + place as u64;
            let leads_there = |length: u64, distance: i32| {
                here.wrapping_add(length).wrapping_add_signed(distance.into()) == start
            };
            match bytes[place..] {
                [0xe9, a, b, c, d, ..] => leads_there(5, i32::from_le_bytes([a, b, c, d])),
                [0x8d, _, a, b, c, d, ..] | [0x0f, 0x80..=0x8f, a, b, c, d, ..] => {
                    leads_there(6, i32::from_le_bytes([a, b, c, d]))
                }
                // Two bytes too often look like a short jump, so their function is decoded.
                [0xeb | 0x70..=0x7f, distance, ..] if leads_there(2, (distance as i8).into()) => {
                    let around = self.code_around(here);
                    around.is_none_or(|(from, code)| depth::jumps_to(&code, from.start, start))
                }
                _ => false,
            }
        })
    }
}
