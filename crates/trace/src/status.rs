//! What the results of calls mean.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::{Deserialize, de::value};

use crate::{Call, Domain};

const HSA_STATUS_INFO_BREAK: i64 = 1;
const HSA_STATUS_CU_MASK_REDUCED: i64 = 44;
const HIP_ERROR_NOT_READY: i64 = 600;
const NCCL_IN_PROGRESS: i64 = 7;

/// A line a status: its domain, its number and its name.
const TABLE: &str = include_str!("statuses.txt");

static NAMES: LazyLock<BTreeMap<(Domain, i64), &str>> = LazyLock::new(|| {
    let row = |line: &'static str| {
        let mut words = line.split(' ');
        let domain = value::StrDeserializer::<value::Error>::new(words.next()?);
        Some(((Domain::deserialize(domain).ok()?, words.next()?.parse().ok()?), words.next()?))
    };
    TABLE.lines().filter_map(row).collect()
});

/// The name of a status, such as `hipErrorOutOfMemory`, or `ENOMEM` for an ioctl that gave -12.
pub fn status_name(domain: Domain, status: i64) -> Option<&'static str> {
    NAMES.get(&(domain, status)).copied()
}

/// Whether a status is an error, rather than success or an answer such as "not ready yet".
pub fn is_failure(domain: Domain, status: i64) -> bool {
    match domain {
        Domain::Hsa => !matches!(status, 0 | HSA_STATUS_INFO_BREAK | HSA_STATUS_CU_MASK_REDUCED),
        Domain::Hip | Domain::Cuda => !matches!(status, 0 | HIP_ERROR_NOT_READY),
        Domain::Rccl => !matches!(status, 0 | NCCL_IN_PROGRESS),
        Domain::Kfd => status < 0,
    }
}

impl Call {
    /// Whether it returned an error, rather than success or an answer such as "not ready yet".
    pub fn failed(&self) -> bool {
        self.function.returns_status
            && self.result.is_some_and(|status| is_failure(self.function.domain, status))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Function;

    #[test]
    fn every_row_is_read_and_each_domain_has_its_own_names() {
        assert_eq!(NAMES.len(), TABLE.lines().count());
        assert_eq!(status_name(Domain::Hsa, 0x1008), Some("HSA_STATUS_ERROR_OUT_OF_RESOURCES"));
        assert_eq!(status_name(Domain::Hsa, 43), Some("HSA_STATUS_ERROR_MEMORY_FAULT"));
        assert_eq!(status_name(Domain::Hip, 2), Some("hipErrorOutOfMemory"));
        assert_eq!(status_name(Domain::Rccl, 2), Some("ncclSystemError"));
        assert_eq!(status_name(Domain::Kfd, -12), Some("ENOMEM"));
        assert_eq!(status_name(Domain::Kfd, 12), None);
    }

    #[test]
    fn answers_and_values_are_not_failures() {
        let failed = |domain, returns_status, result| {
            let function = Function { domain, returns_status, ..Default::default() }.into();
            Call { function, result, ..Default::default() }.failed()
        };
        for (domain, answer, error) in [
            (Domain::Hsa, 1, 0x1000),
            (Domain::Hip, 600, 1),
            (Domain::Rccl, 7, 1),
            (Domain::Kfd, 3, -22),
        ] {
            assert!(failed(domain, true, Some(error)));
            assert!(!failed(domain, false, Some(error)));
            assert!([None, Some(0), Some(answer)].iter().all(|&ok| !failed(domain, true, ok)));
        }
    }
}
