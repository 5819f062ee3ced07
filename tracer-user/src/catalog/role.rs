//! What a function means beyond being called.

use hsatrace_trace::{Direction, Space, Value};
use serde::{
    Deserialize,
    de::{DeserializeOwned, value},
};
use serde_json::json;

/// What a function does. Each `usize` is an index into its decoded arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Role {
    /// Nothing that needs a record besides its call's.
    #[default]
    Plain,
    /// Launches a kernel. `grid` is as passed: in blocks, except that `hipExtModuleLaunchKernel`
    /// and `hipHccModuleLaunchKernel` take work-items.
    Launch,
    /// Launches a graph.
    GraphLaunch,
    /// Allocates memory, which a later [`Role::Free`] names by its `handle` if it has one, and
    /// else by its `address`.
    Allocate {
        address: Option<usize>,
        handle: Option<usize>,
        /// Absent where the runtime pads the size and does not say by how much.
        bytes: Option<usize>,
        /// Has no value for an HSA pool, nor for KFD's doorbell and register pages.
        #[serde(default)]
        space: Choice<Space>,
        /// The HSA pool or region.
        pool: Option<usize>,
        gpu_id: Option<usize>,
    },
    /// Frees memory. HIP accepts a null address, and does nothing.
    Free { address: Option<usize>, handle: Option<usize> },
    /// Copies memory.
    Copy(CopyArgs),
    /// Waits for a HIP stream, or an HSA signal.
    Synchronize { stream: Option<usize>, signal: Option<usize> },
    /// From here on, what is sent to the stream goes into a graph, and is not run.
    BeginCapture { stream: usize },
    /// Ends the stream's capture.
    EndCapture { stream: usize },
    /// A roctx call.
    Marker(Marker),
    /// A collective, send or receive. All but `comm` are blanks to fill in.
    Collective { comm: usize, rank: usize, world_size: usize, group: usize, comm_id: usize },
    /// Makes a communicator. One that is split from another does not say its rank or size.
    CommInit { comm: usize, rank: Option<usize>, world_size: Option<usize> },
    /// Queries a communicator's rank.
    CommRank { comm: usize, rank: usize },
    /// Queries a communicator's size.
    CommCount { comm: usize, world_size: usize },
    /// Ends a communicator.
    CommDestroy { comm: usize },
    /// Opens a group of collectives.
    GroupStart { group: usize },
    /// Closes a group. Closing the outermost group launches its collectives.
    GroupEnd { group: usize },
}

/// The arguments of a [`Role::Copy`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CopyArgs {
    /// Absent for an array or a symbol, which is no address.
    pub dst: Option<usize>,
    pub src: Option<usize>,
    pub bytes: Option<usize>,
    /// Has no value where the runtime infers it from the addresses or agents.
    pub direction: Choice<Direction>,
    /// The HSA agents.
    pub dst_agent: Option<usize>,
    pub src_agent: Option<usize>,
    /// The HSA completion signal.
    pub signal: Option<usize>,
    /// Whether the copy has ended when the call returns. That never holds for a copy of HIP's from
    /// device to device, whatever this says.
    pub synchronous: bool,
    /// Whether the call is many copies, each between places of its own.
    pub is_batch: bool,
}

/// The roctx calls. Argument 0 is the text or name, except where it is said to be otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Marker {
    Mark,
    Push,
    /// Has no argument.
    Pop,
    /// Its result is the range's id.
    Start,
    /// Argument 0 is the range's id.
    Stop,
    /// Argument 0 is a thread's id, or 0 for all threads.
    Pause,
    /// As [`Marker::Pause`].
    Resume,
    NameThread,
    /// Argument 1 is the stream.
    NameStream,
    /// Argument 1 is the HIP ordinal.
    NameDevice,
    /// Argument 1 is the agent, which is known at the exit.
    NameAgent,
}

/// Something that follows from the function, or from one of its arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(untagged)]
pub enum Choice<T> {
    #[default]
    Unknown,
    Fixed(T),
    Arg(usize),
}

impl<T: DeserializeOwned + Copy> Choice<T> {
    /// Its value in a call that has these arguments.
    pub fn of(&self, args: &[Value]) -> Option<T> {
        match *self {
            Self::Unknown => None,
            Self::Fixed(value) => Some(value),
            Self::Arg(index) => match args.get(index)? {
                Value::Text(word) => from_word(word),
                _ => None,
            },
        }
    }
}

/// The unit variant of this name.
pub(super) fn from_word<T: DeserializeOwned>(word: &str) -> Option<T> {
    T::deserialize(value::StrDeserializer::<value::Error>::new(word)).ok()
}

impl Role {
    pub fn launches(&self) -> bool {
        matches!(self, Self::Launch | Self::GraphLaunch)
    }

    /// Whether its records need its calls' ends. Most markers say all at their entry.
    pub fn needs_exit(&self) -> bool {
        !matches!(self, Self::Marker(marker) if !matches!(marker, Marker::Start | Marker::NameAgent))
    }

    /// Reads `ROLE KEY[=PARAM]...`: a variant and its fields. A key alone stands for the parameter
    /// of its own name, or else sets a flag. A value that is no parameter is a fixed choice.
    pub(super) fn parse(text: &str, params: &[String]) -> Option<Self> {
        let index = |name| params.iter().position(|param| param == name).map(|index| json!(index));
        let field = |word| match str::split_once(word, '=') {
            Some((key, value)) => (key.into(), index(value).unwrap_or(json!(value))),
            None => (word.into(), index(word).unwrap_or(json!(true))),
        };
        let (name, keys) = text.split_once(' ').unwrap_or((text, ""));
        let fields: serde_json::Map<_, _> = keys.split_whitespace().map(field).collect();
        let with_fields = || serde_json::from_value(json!({ name: fields })).ok();
        from_word(text).or_else(|| from_word(text).map(Self::Marker)).or_else(with_fields)
    }
}
