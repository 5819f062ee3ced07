//! Other tools' trace files, in and out.

mod error;
pub mod import;
pub mod names;
mod rocprofv3;
mod spill;

pub use error::Error;
