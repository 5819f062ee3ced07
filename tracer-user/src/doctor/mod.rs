//! Checks what works on this machine and in its processes, and finds the fix for what does not.

mod finding;
pub mod machine;
pub mod process;
pub mod self_test;

pub use finding::{Finding, Status};
