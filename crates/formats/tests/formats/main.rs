//! Imports on real and hostile files, and each export as its own reader sees it.
//!
//! `cargo xtask test` installs the readers.
#![cfg(test)]

mod estimates;
mod exports;
mod imports;
mod readers;
mod round_trips;
mod sample;
