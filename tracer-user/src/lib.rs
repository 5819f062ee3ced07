//! Trace ROCm processes that are already running, with no relaunch, preload or ptrace.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use hsatrace::{Config, Session, Targets, records::Record};
//!
//! let session = Session::start(Config::new(Targets::Pids(vec![40211])))?;
//! session.for_each(|record| {
//!     if let Record::Dispatch(dispatch) = record {
//!         println!("{:?}", dispatch.kernel.as_ref().map(|kernel| &kernel.kernel));
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), hsatrace::Error>(())
//! ```
//!
//! Notices go to the [`log`] crate. A session raises the process's limit on open files to the hard
//! limit. Probes need root; see [`Config::probes`].

mod activity;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod bench;
mod catalog;
#[doc(hidden)]
pub mod cli;
mod correlate;
mod daemon;
mod discover;
mod doctor;
mod host;
mod inspect;
mod poll;
mod probe;
mod process;
mod session;
mod signals;
mod sites;
mod stack;
mod stuck;
mod units;

pub use catalog::Trace;
#[doc(hidden)]
pub use catalog::catalog_gaps;
/// The records, and the reader and writer of trace files.
pub use hsatrace_trace as records;
pub use session::{Config, Error, Handle, InProcess, Session, Targets};

/// The version of this library.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The time on the clock of every record: nanoseconds of `CLOCK_BOOTTIME`.
pub fn timestamp_ns() -> u64 {
    host::clock::now_ns()
}

/// This machine's CPUs and GPUs. There are none where the KFD driver is not loaded.
pub fn agents() -> Result<Vec<records::Agent>, Error> {
    host::agents("/".as_ref()).map_err(|error| Error::Io(std::io::Error::other(error)))
}
