//! The records of hsatrace, and the file that holds them.
//!
//! Later releases add fields to the record structs. Build them with `..Default::default()`, and
//! match them with `..`. What this reference does not show is not a stable interface.

mod file;
#[doc(hidden)]
pub mod gaps;
#[doc(hidden)]
pub mod ranks;
mod record;
#[doc(hidden)]
pub mod secrets;
#[doc(hidden)]
pub mod sort;
mod status;
#[cfg(any(test, feature = "testing"))]
#[doc(hidden)]
pub mod testing;
#[doc(hidden)]
pub mod text;

pub use file::*;
pub use record::*;
#[doc(hidden)]
pub use status::is_failure;
pub use status::status_name;
