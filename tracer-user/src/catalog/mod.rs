//! Which functions exist, their arguments, and which are hot.
//!
//! The facts are in the text tables beside this file, whose syntax [`parse`] describes. A new
//! release of ROCm adds rows to them.

mod decode;
mod family;
mod gaps;
mod parse;
mod role;
mod selection;
#[cfg(test)]
mod tests;
mod tier;
mod trace;
mod words;

use std::sync::{Arc, LazyLock};

pub use decode::Raw;
use decode::{Param, Returns};
pub use family::Family;
pub use gaps::catalog_gaps;
use hsatrace_trace::{Domain, Function};
pub use role::{CopyArgs, Marker, Role};
use rustc_hash::FxHashMap;
pub use selection::Selection;
pub use tier::{Probed, Tier, Traps};
pub use trace::Trace;

/// How to capture and decode the calls of one function or ioctl.
#[derive(Debug, Default)]
pub struct Spec {
    /// What its `call` records share.
    pub function: Arc<Function>,
    /// Whether programs call it so often that it is traced only on request.
    pub hot: bool,
    /// Whether it is probed by default even where each site is expensive.
    pub essential: bool,
    /// What to copy at entry and exit. An ioctl needs only its argument struct.
    pub capture: Capture,
    /// What it does, beyond being called.
    pub role: Role,
    /// Whether its `function` is an address in the program, and not a handle of HIP's.
    has_host_function: bool,
    params: Vec<Param>,
    returns: Returns,
}

/// What the kernel side copies. Slots 0 to 5 are `rdi` to `r9`, and the rest are stack words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capture {
    /// How many argument words, at most [`Capture::MAX_SLOTS`].
    pub slots: u8,
    /// What is read at entry, through one pointer argument.
    pub input: Option<Input>,
    /// The slots whose pointees, of 8 bytes each, are read at exit.
    pub outputs: [Option<u8>; 2],
    /// The slot of the HIP stream, or with `IN_INPUT` its word in the input.
    pub stream: Option<u8>,
}

impl Capture {
    /// The most argument words that any function needs.
    pub const MAX_SLOTS: u8 = 12;
}

/// What a pointer argument points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// A struct of at most 168 bytes.
    Bytes { slot: u8, len: u8 },
    /// A C string.
    Text { slot: u8 },
    /// As many 64-bit sizes as the next slot says. Only their sum is sent.
    Sum { slot: u8 },
}

/// Specs by every name in a row's first column.
type Table = FxHashMap<&'static str, Arc<Spec>>;

static LIBRARIES: LazyLock<[Table; 4]> =
    LazyLock::new(|| Family::ALL.map(|family| parse::table(family.domain(), family.table())));

static IOCTLS: LazyLock<Table> =
    LazyLock::new(|| parse::table(Domain::Kfd, include_str!("kfd.txt")));

/// The function that a library exports under `symbols`, which are aliases for one address.
///
/// One that is not in the tables is [`unknown`].
pub fn function(family: Family, symbols: &[String]) -> Arc<Spec> {
    let names = symbols.iter().map(|symbol| family.api_name(symbol));
    let known = names.clone().filter_map(|name| LIBRARIES[family as usize].get(name));
    match known.min_by_key(|spec| &spec.function.name) {
        Some(spec) => spec.clone(),
        None => unknown(family, names.min().unwrap_or_default().to_owned()),
    }
}

/// An export of a newer library. Most return a status, but some return a number or nothing, and no
/// register tells which. So its result is kept, `as_status` names it, and it never counts as failed.
fn unknown(family: Family, name: String) -> Arc<Spec> {
    let domain = family.domain();
    // roctx has no statuses.
    if family == Family::Roctx {
        return bare(domain, name, Returns::Void);
    }
    let function =
        Function { domain, name, params: vec!["as_status".into()], ..Default::default() };
    let (params, returns) = (vec![Param::AsStatus(domain)], Returns::Unknown);
    Arc::new(Spec { function: Arc::new(function), params, returns, ..Default::default() })
}

/// The slot in which a launch is passed the address of its kernel's host function.
pub fn host_function_slot(function: &str) -> Option<usize> {
    let spec = LIBRARIES[Family::Hip as usize].get(function).filter(|it| it.has_host_function)?;
    spec.slot_of(spec.function.params.iter().position(|name| name == "function")?).map(usize::from)
}

/// The KFD ioctl of this number.
pub fn ioctl(number: u8) -> Arc<Spec> {
    static BY_NUMBER: LazyLock<Vec<Arc<Spec>>> = LazyLock::new(|| {
        let spec = |number: u8| {
            let hex = format!("0x{number:02X}");
            let unknown = || bare(Domain::Kfd, format!("AMDKFD_IOC_{hex}"), Returns::Status);
            IOCTLS.get(hex.as_str()).cloned().unwrap_or_else(unknown)
        };
        (0..=u8::MAX).map(spec).collect()
    });
    BY_NUMBER[usize::from(number)].clone()
}

/// The name of every known function and ioctl, once each, in no order.
pub fn names() -> impl Iterator<Item = &'static str> {
    let rows = LIBRARIES.iter().chain([&*IOCTLS]).flatten();
    rows.filter(|(name, spec)| **name == spec.function.name).map(|(name, _)| *name)
}

fn bare(domain: Domain, name: String, returns: Returns) -> Arc<Spec> {
    let returns_status = matches!(returns, Returns::Status);
    let function = Arc::new(Function { domain, name, returns_status, ..Default::default() });
    Arc::new(Spec { function, returns, ..Default::default() })
}
