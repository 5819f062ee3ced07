//! Other tools' trace files, in and out.

pub mod names;
