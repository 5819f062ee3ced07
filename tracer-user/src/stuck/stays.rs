//! Reads every thread, and finds those that stay in one ROCm call all through the watch.

use std::time::Instant;

use super::{calls::Reader, source, thread::ThreadState, waits};
use crate::{host::processes, process::Target};

pub fn watch(target: &Target, reader: &mut Reader, deadline: Instant) -> Vec<ThreadState> {
    let mut threads = reader.threads(&processes::threads(target.pid), deadline);
    waits::explain(target, &mut threads);
    source::quote(target, &mut threads);
    threads
}
