//! Trace ROCm processes that are already running.

mod catalog;
#[doc(hidden)]
pub mod cli;
mod host;
mod sites;
mod target;
