//! The kinds of collective, under RCCL's names and PyTorch's.

/// What a collective does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are RCCL's")]
pub enum Operation {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Send,
    Recv,
    /// A one-sided put, signal or wait.
    Signal,
}

/// The first row with a word that a name holds gives its kind. The last column is PyTorch's name.
const NAMES: [(&[&str], Operation, &str); 11] = [
    (&["allreduce", "barrier"], Operation::AllReduce, "allreduce"),
    (&["reducescatter"], Operation::ReduceScatter, "reduce_scatter"),
    (&["allgather"], Operation::AllGather, "all_gather"),
    (&["alltoall"], Operation::AllToAll, "all_to_all"),
    (&["broadcast", "bcast"], Operation::Broadcast, "broadcast"),
    (&["reduce"], Operation::Reduce, "reduce"),
    (&["gather"], Operation::Gather, "gather"),
    (&["scatter"], Operation::Scatter, "scatter"),
    (&["send"], Operation::Send, "send"),
    (&["recv"], Operation::Recv, "recv"),
    (&["signal"], Operation::Signal, "signal"),
];

impl Operation {
    /// That of a name such as `ncclAllGather` or `_allgather_base`.
    pub fn of(name: &str) -> Option<Self> {
        let joined = name.replace('_', "").to_lowercase();
        NAMES.iter().find(|row| row.0.iter().any(|word| joined.contains(word))).map(|row| row.1)
    }

    /// What PyTorch's profiler calls it.
    pub fn torch_name(self) -> &'static str {
        NAMES[self as usize].2
    }

    /// Whether it is between two ranks, and not one that the whole communicator calls.
    pub(crate) fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv | Self::Signal)
    }

    /// Whether no rank can finish it before the last has come.
    pub(crate) fn waits_for_all(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::AllGather | Self::AllToAll)
    }

    /// Whether every rank must give the same size.
    pub(crate) fn has_one_size(self) -> bool {
        !matches!(self, Self::AllToAll | Self::Gather | Self::Scatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_is_known_by_both_its_names() {
        for (_, operation, torch_name) in NAMES {
            assert_eq!(Operation::of(&format!("nccl{operation:?}")), Some(operation));
            assert_eq!(
                (Operation::of(torch_name), operation.torch_name()),
                (Some(operation), torch_name)
            );
        }
        assert_eq!(Operation::of("_reduce_scatter_base"), Some(Operation::ReduceScatter));
    }
}
