//! Other tools' trace files, in and out, and hsatrace's audit log and lines of text. Not a stable
//! interface.

#[doc(hidden)]
pub mod audit;
mod error;
pub mod export;
pub mod import;
#[doc(hidden)]
pub mod input;
mod kineto;
#[doc(hidden)]
pub mod lines;
pub mod names;
mod rocprofv3;
mod spill;
#[doc(hidden)]
pub mod table;

pub use error::Error;

/// The records of one trace.
pub type Records = Box<dyn Iterator<Item = Result<hsatrace_trace::Record, Error>>>;
