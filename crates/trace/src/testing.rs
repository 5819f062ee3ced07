//! What the tests of hsatrace's own crates share. Not a stable interface.

use std::{
    env,
    ops::Range,
    path::{Path, PathBuf},
};

use crate::Record;

/// The seeds of a property test: `count` of them, unless `HSATRACE_SEEDS=FIRST..END` gives others.
pub fn cases(count: u64) -> Range<u64> {
    let Ok(seeds) = env::var("HSATRACE_SEEDS") else { return 0..count };
    let range = || {
        let (first, end) = seeds.split_once("..")?;
        Some(first.parse().ok()?..end.parse().ok()?)
    };
    range().expect("HSATRACE_SEEDS is FIRST..END")
}

/// An empty record of each kind that the first release, and so the tests' samples, do not have.
pub fn newer_kinds() -> [Record; 9] {
    [
        Record::ThreadSample(Default::default()),
        Record::LaunchSample(Default::default()),
        Record::IdleSample(Default::default()),
        Record::VramSample(Default::default()),
        Record::GpuFault(Default::default()),
        Record::Death(Default::default()),
        Record::Incident(Default::default()),
        Record::Verdict(Default::default()),
        Record::ThreadGroup(Default::default()),
    ]
}

/// A file of the real traces and topologies, which lie beside the checkout.
pub fn shared_data(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(name);
    assert!(path.exists(), "this suite needs {}", path.display());
    path
}

/// Where the ROCm under test keeps its libraries: under `HSATRACE_TEST_ROCM`, or the system's.
pub fn rocm_lib_dir() -> PathBuf {
    let prefix = env::var_os("HSATRACE_TEST_ROCM");
    prefix.map_or("/usr/lib/x86_64-linux-gnu".into(), |prefix| Path::new(&prefix).join("lib"))
}
