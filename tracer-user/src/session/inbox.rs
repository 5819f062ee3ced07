//! How other threads reach the collector.

use std::{
    collections::BTreeSet,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
};

use hsatrace_trace::{GpuEvent, Library, Record};
use rustix::event::{EventfdFlags, eventfd};

use super::{Policy, Trace, event_owner::Named, traced::FileIdentity};
use crate::{catalog::Tier, process::queues::Found};

pub enum Message {
    /// From a process's scout, with the process's number.
    News(u32, News),
    /// This process is one to trace.
    Adopt(u32),
    /// Nothing is left that the selector could match.
    Exhausted,
    GpuEvent(Named, GpuEvent),
    /// GPUs have been partitioned, added or removed.
    NewTopology,
    Record(Record),
    Policy(Policy),
    /// Hand over all that is settled, at once.
    Flush,
    /// With the reason for the `end` record.
    Stop(&'static str),
}

pub enum News {
    /// Every ROCm library that it has mapped, and what comes with them.
    Libraries {
        all: Vec<Library>,
        loader_state: Option<u64>,
    },
    /// Its own `/dev/kfd`, which cannot be looked up once it has gone.
    Kfd(FileIdentity),
    /// Probes are in place for these. They came late if the library was mapped after `late_from_ns`.
    Probed {
        traces: Vec<Trace>,
        sees_loads: bool,
        late_from_ns: Option<u64>,
        time_ns: u64,
    },
    Unprobed {
        traces: Vec<Trace>,
        cause: String,
    },
    /// These probes are off, and the others are in place.
    Tiers {
        shed: BTreeSet<Tier>,
        sees_loads: bool,
    },
    /// `is_first_search` if they may be older than our watch.
    Queues {
        found: Vec<Found>,
        is_first_search: bool,
    },
    /// It holds a GPU that it opened itself. Only in a session of the whole machine.
    Opened,
    /// Its probes have been removed, and only polls are left.
    Released,
    /// It has ROCm loaded, and has mapped or unmapped code.
    Code,
    /// Why a file of code cannot be read, or `None` once all can again.
    Unread(Option<String>),
    /// The first look is over, or the last.
    Ready,
    /// It has called exec. Only without BPF, which says so sooner.
    Replaced,
}

#[derive(Clone)]
pub struct Sender {
    messages: mpsc::Sender<Message>,
    bell: Arc<OwnedFd>,
}

impl Sender {
    /// Gives false if the session has ended.
    pub fn send(&self, message: Message) -> bool {
        self.messages.send(message).is_ok()
            && rustix::io::write(&self.bell, &1u64.to_ne_bytes()).is_ok()
    }
}

pub struct Inbox {
    messages: mpsc::Receiver<Message>,
    pub sender: Sender,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self { messages, sender: Sender { messages: sender, bell } })
    }

    pub fn take(&self) -> Vec<Message> {
        let _ = rustix::io::read(&self.sender.bell, &mut [0; 8]);
        self.messages.try_iter().collect()
    }
}

impl AsFd for Inbox {
    /// Readable when there is a message.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sender.bell.as_fd()
    }
}
