//! What each thread waits for, by its system call.

use super::thread::ThreadState;
use crate::process::Target;

/// Fills in `waits_for`, where the stack has not told already.
pub fn explain(_target: &Target, _threads: &mut [ThreadState]) {}
