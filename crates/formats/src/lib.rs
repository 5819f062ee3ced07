//! Other tools' trace files, in and out. Not a stable interface.

mod error;
pub mod export;
pub mod import;
pub mod names;
mod rocprofv3;
mod spill;
#[doc(hidden)]
pub mod table;

pub use error::Error;

/// The records of one trace.
pub type Records = Box<dyn Iterator<Item = Result<hsatrace_trace::Record, Error>>>;
