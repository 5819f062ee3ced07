//! What each of RCCL's device functions does. One kernel runs them all, by number.
//!
//! The numbers differ from build to build. RCCL looks them up in a `std::unordered_map` among its
//! variables, whose keys hold the collective and the type, and so that map is read backwards.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Operation;
use crate::process::{Memory, Target};

const MAX_VARIABLE_BYTES: u64 = 16 << 20;
/// A function's number has 15 bits.
const MAX_FUNCTIONS: u64 = 1 << 15;
const MAX_CANDIDATES: usize = 16;
/// The key of the function for sends and receives.
const SEND_RECV: u64 = 5;
/// By `ncclDataType_t`.
const TYPE_BYTES: [u64; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];

/// By number: the collective, and the size of the elements that it counts.
#[derive(Debug, Default)]
pub struct Functions(pub(super) FxHashMap<u32, (Operation, u64)>);

impl Functions {
    /// Empty if no map among `variables` is the one.
    pub fn find(target: &Target, variables: Range<u64>) -> Self {
        let end = variables.end.min(variables.start.saturating_add(MAX_VARIABLE_BYTES));
        Self::among(target, &super::words(target, variables.start..end).unwrap_or_default())
    }

    pub(super) fn among(memory: &impl Memory, words: &[u64]) -> Self {
        let maps = words.array_windows().filter_map(|&[buckets, first, count, load_factor]| {
            let is_map = load_factor as u32 == 1f32.to_bits() && count <= buckets;
            let is_large = count > Operation::COUNTED.len() as u64;
            (is_map && is_large && buckets <= 4 * MAX_FUNCTIONS).then_some((first, count))
        });
        let mut maps = maps.take(MAX_CANDIDATES);
        maps.find_map(|(first, count)| Self::read(memory, first, count)).unwrap_or_default()
    }

    fn read(memory: &impl Memory, mut node: u64, count: u64) -> Option<Self> {
        let (mut functions, mut has_send_recv) = (FxHashMap::default(), false);
        for _ in 0..count {
            let [next, key, value]: [u64; 3] = memory.read(node).filter(|_| node != 0)?;
            let number =
                Some(value as u32).filter(|&it| u64::from(it) < count && key >> 32 == 0)?;
            if let Some(&operation) = Operation::COUNTED.get(key as usize & 15) {
                let function = (operation, *TYPE_BYTES.get(key as usize >> 16 & 15)?);
                // Signed and unsigned types share a function.
                (*functions.entry(number).or_insert(function) == function).then_some(())?;
            }
            (node, has_send_recv) = (next, has_send_recv || key == SEND_RECV);
        }
        let has = |&kind: &Operation| functions.values().any(|function| function.0 == kind);
        (node == 0 && has_send_recv && Operation::COUNTED.iter().all(has))
            .then_some(Self(functions))
    }
}
