//! Other tools' trace files, in and out.
