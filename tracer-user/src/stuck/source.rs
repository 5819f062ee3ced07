//! The user's own line in each stack.

use super::thread::ThreadState;
use crate::process::Target;

/// Fills in `source`.
pub fn quote(_target: &Target, _threads: &mut [ThreadState]) {}
