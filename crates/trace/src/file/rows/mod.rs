//! Each frequent kind of record as a row of a table, and back.
//!
//! A `read` function gives `None` for a row that is malformed or has a word that we do not know.
//! The most frequent kinds are read in place, since moving a record costs as much as decoding it.

pub mod host;
pub mod memory;
pub mod queue;

use crate::{Address, Owner, Timing};

const TIMINGS: [Timing; 3] = [Timing::None, Timing::Measured, Timing::Bounded];

/// An enumerator's place in its list. These lists are the format: only ever append to them.
#[inline(always)]
fn code<T: PartialEq>(list: &[T], value: T) -> u64 {
    list.iter().position(|known| *known == value).expect("every enumerator is listed") as u64
}

/// The enumerator in the four bits of `flags` at `place`.
#[inline(always)]
fn flag<T: Copy>(list: &[T], flags: u64, place: u32) -> Option<T> {
    list.get((flags >> (4 * place)) as usize & 15).copied()
}

#[inline(always)]
fn flags<const N: usize>(codes: [u64; N]) -> u64 {
    codes.iter().rev().fold(0, |flags, code| flags << 4 | code)
}

#[inline(always)]
fn from_optional(value: Option<u32>) -> u64 {
    value.map_or(0, |value| u64::from(value) + 1)
}

#[inline(always)]
fn to_optional(number: u64) -> Option<u32> {
    number.checked_sub(1).map(|value| value as u32)
}

#[inline(always)]
fn from_owner(owner: Owner) -> u64 {
    u64::from(owner.process) << 32 | u64::from(owner.pid)
}

#[inline(always)]
fn to_owner(number: u64) -> Owner {
    Owner { pid: number as u32, process: (number >> 32) as u32 }
}

#[inline(always)]
fn from_address(address: Option<Address>) -> Option<u64> {
    address.map(|address| address.0)
}
