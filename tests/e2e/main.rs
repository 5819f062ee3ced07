//! hsatrace against the real ROCm libraries on the software GPU, a file for each user's job.
//!
//! These tests need root. `cargo xtask test` installs what they run.

mod agents;
mod calls;
mod dispatches;
mod errors;
mod exporting;
mod harmless;
mod ioctls;
mod software_gpu;
mod support;
mod targets;
mod trace_file;
