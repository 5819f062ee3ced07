//! The libraries that can be probed, and which of their symbols are API functions.

use hsatrace_trace::Domain;

/// The libraries that export one interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// ROCr.
    Hsa,
    /// The HIP runtime.
    Hip,
    /// roctracer's and rocprofiler-sdk's marker libraries.
    Roctx,
    /// The collectives library.
    Rccl,
}

impl Family {
    /// Every family, in the order of declaration.
    pub const ALL: [Self; 4] = [Self::Hsa, Self::Hip, Self::Roctx, Self::Rccl];

    /// An export that only this family's libraries define.
    pub fn signature_symbol(self) -> &'static str {
        match self {
            Self::Hsa => "hsa_init",
            Self::Hip => "hipLaunchKernel",
            Self::Roctx => "roctxRangePushA",
            Self::Rccl => "ncclAllReduce",
        }
    }

    /// The family that a file's name suggests. It serves only for a file that cannot be read.
    pub fn suggested_by(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next()?;
        Self::ALL.into_iter().find(|&family| {
            name.contains(["hsa-runtime", "amdhip", "roctx", "rccl"][family as usize])
        })
    }

    /// Whether an export is one of the interface's functions, known to the tables or not.
    pub fn owns(self, symbol: &str) -> bool {
        let name = self.api_name(symbol);
        // The capital tells `hipInit` from `hiprtcVersion`.
        let after = |prefix| {
            name.strip_prefix(prefix).is_some_and(|rest: &str| rest.starts_with(char::is_uppercase))
        };
        match self {
            Self::Hsa => name.starts_with("hsa_"),
            Self::Hip => after("hip") || after("__hip"),
            Self::Roctx => after("roctx"),
            Self::Rccl => after("nccl"),
        }
    }

    /// The name in the program's source. HIP exports some functions mangled, for the per-thread
    /// default stream, or once for each revision of a struct.
    pub(super) fn api_name(self, symbol: &str) -> &str {
        if self != Self::Hip {
            return symbol;
        }
        let name = unmangled(symbol).unwrap_or(symbol);
        let twin = ["_spt", "R0000", "R0600"].iter().find_map(|suffix| name.strip_suffix(suffix));
        twin.unwrap_or(name)
    }

    pub(super) fn domain(self) -> Domain {
        match self {
            Self::Hsa => Domain::Hsa,
            Self::Hip | Self::Roctx => Domain::Hip,
            Self::Rccl => Domain::Rccl,
        }
    }

    pub(super) fn table(self) -> &'static str {
        match self {
            Self::Hsa => include_str!("hsa.txt"),
            Self::Hip => include_str!("hip.txt"),
            Self::Roctx => include_str!("roctx.txt"),
            Self::Rccl => include_str!("rccl.txt"),
        }
    }
}

/// The name of a C++ function outside any namespace: `_Z`, a length, and that many characters.
fn unmangled(symbol: &str) -> Option<&str> {
    let rest = symbol.strip_prefix("_Z")?;
    let (length, name) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    name.get(..length.parse().ok()?)
}
