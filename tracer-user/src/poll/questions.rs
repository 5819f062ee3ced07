//! What must be read from a process before one of its BPF events can be taken. The drain stops
//! for it, which is rare, since answers are kept.

use crate::process::{
    Target,
    agents::{self, Place},
    device::FileIdentity,
    maps,
};

pub enum Question {
    /// Whether the file of an ioctl is its `/dev/kfd`.
    Kfd(FileIdentity),
    /// What these agents or pools stand for.
    Places(Vec<u64>),
    /// The GPU of the doorbell at this address, where the probe could not tell.
    DoorbellGpu(u64),
}

pub enum Answer {
    Kfd { asked: FileIdentity, kfd: Option<FileIdentity> },
    Places(Vec<(u64, Place)>),
    DoorbellGpu(u32),
}

impl Question {
    /// It can block.
    pub fn answer(self, target: Option<&Target>) -> Option<Answer> {
        Some(match self {
            Self::Kfd(asked) => {
                let kfd = target.and_then(|it| FileIdentity::of_kfd(it.pid, &it.path("root")));
                Answer::Kfd { asked, kfd }
            }
            Self::Places(handles) => {
                let place = |handle| Some((handle, agents::place(target?, handle)?));
                Answer::Places(handles.into_iter().filter_map(place).collect())
            }
            Self::DoorbellGpu(address) => Answer::DoorbellGpu(
                maps::find(&maps::read(target?).ok()?, address)?.doorbell_gpu()?,
            ),
        })
    }
}
