//! hsatrace against the real ROCm libraries on the software GPU, a file for each user's job.
//!
//! These tests need root. `cargo xtask test` installs what they run.

mod exporting;
mod software_gpu;
mod support;
