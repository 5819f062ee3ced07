//! What a thread did on the host: calls and markers.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize, Serializer, ser::SerializeMap};

use super::{Address, Args, Owner};

/// The interface that a function belongs to.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Domain {
    /// The ROCr runtime.
    #[default]
    Hsa,
    /// The HIP runtime.
    Hip,
    /// The collectives library.
    Rccl,
    /// An ioctl on `/dev/kfd`.
    Kfd,
    /// CUDA's runtime or driver, in another tool's file.
    Cuda,
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What all calls of one function share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    /// Its interface.
    pub domain: Domain,
    /// Such as `hipMalloc` or `AMDKFD_IOC_CREATE_QUEUE`.
    pub name: String,
    /// The names of [`Call::args`].
    pub params: Vec<String>,
    /// Whether the result is a status code of the domain, rather than a value or nothing.
    pub returns_status: bool,
}

/// An argument of a [`Call`].
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Value {
    /// Not known, such as an output of a call that failed.
    #[default]
    Unknown,
    /// A size or count.
    Unsigned(u64),
    /// A number that may be negative.
    Signed(i64),
    /// A pointer or handle.
    Address(Address),
    /// A grid or block.
    Dim3([u32; 3]),
    /// A name, or the word for an enumerator.
    Text(Arc<String>),
}

/// How much of a call or a range was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// Both ends.
    #[default]
    Complete,
    /// It was still open when its thread or the trace ended.
    Unfinished,
    /// Its end could not be seen.
    EntryOnly,
    /// It began before the trace did. Only a [`Marker`] can be this.
    EndOnly,
}

/// A call of a ROCm function, or an ioctl.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// Its process.
    pub owner: Owner,
    /// Its thread.
    pub tid: u32,
    /// What was called.
    pub function: Arc<Function>,
    /// When it was entered.
    pub start_ns: u64,
    /// When it returned.
    pub end_ns: Option<u64>,
    /// How much of it was seen.
    pub state: State,
    /// This call's own id, which the work that it caused also carries.
    pub correlation: u64,
    /// The `correlation` of the call that made this one.
    pub parent: Option<u64>,
    /// What it returned. An ioctl that failed gives a negative errno.
    pub result: Option<i64>,
    /// One for each of [`Function::params`].
    pub args: Args,
    /// The [`Stack`](super::Stack) that it was called from.
    pub stack: Option<u32>,
}

impl Call {
    /// The argument of this name, if the function has one.
    pub fn arg(&self, name: &str) -> Option<&Value> {
        self.args.get(self.function.params.iter().position(|param| param == name)?)
    }

    /// The argument of this name, if it is an integer that is not negative.
    pub fn unsigned_arg(&self, name: &str) -> Option<u64> {
        match *self.arg(name)? {
            Value::Unsigned(number) => Some(number),
            Value::Signed(number) => number.try_into().ok(),
            _ => None,
        }
    }
}

impl Serialize for Call {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct ByName<'a>(&'a Call);
        impl Serialize for ByName<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_map(self.0.function.params.iter().zip(&self.0.args))
            }
        }
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("pid", &self.owner.pid)?;
        map.serialize_entry("process", &self.owner.process)?;
        map.serialize_entry("tid", &self.tid)?;
        map.serialize_entry("domain", &self.function.domain)?;
        map.serialize_entry("name", &self.function.name)?;
        map.serialize_entry("start_ns", &self.start_ns)?;
        map.serialize_entry("end_ns", &self.end_ns)?;
        map.serialize_entry("state", &self.state)?;
        map.serialize_entry("correlation", &self.correlation)?;
        map.serialize_entry("parent", &self.parent)?;
        map.serialize_entry("result", &self.result)?;
        map.serialize_entry("args", &ByName(self))?;
        map.serialize_entry("stack", &self.stack)?;
        map.end()
    }
}

/// A roctx range, or a mark, which starts and ends at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// The thread that began it, or that ended it if it began before the trace.
    pub tid: u32,
    /// Unique in the process.
    pub marker: u64,
    /// Which roctx calls made it.
    #[serde(rename = "type")]
    pub marker_type: MarkerType,
    /// The program's message. One that was too long ends in `…`.
    pub text: Option<Arc<String>>,
    /// When it began.
    pub start_ns: Option<u64>,
    /// When it ended.
    pub end_ns: Option<u64>,
    /// How much of it was seen.
    pub state: State,
}

/// Which roctx calls made a [`Marker`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MarkerType {
    /// `roctxMarkA`.
    Mark,
    /// Push and pop, which nest on one thread.
    #[default]
    ThreadRange,
    /// Start and stop, on any threads.
    ProcessRange,
}
