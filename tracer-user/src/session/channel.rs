//! How other threads reach the collector.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
};

use rustix::event::{EventfdFlags, eventfd};

use super::Config;
use crate::{host::monitor, inspect};

pub enum Message {
    /// About the program with this number.
    Program(u32, inspect::Event),
    Gpus(monitor::Event),
    /// The scanner has found a process, or with `None` that no more can come.
    Found(Option<u32>),
    Reconfigure(Box<Config>),
    /// Hand over all that is settled, at once.
    Flush,
    /// With the reason for the `end` record.
    Stop(&'static str),
}

#[derive(Clone)]
pub struct Sender {
    messages: mpsc::Sender<Message>,
    wakeup: Arc<OwnedFd>,
}

impl Sender {
    pub fn send(&self, message: Message) {
        if self.messages.send(message).is_ok() {
            let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
        }
    }
}

pub struct Channel {
    messages: mpsc::Receiver<Message>,
    /// Those that [`Self::take_code`] has passed over.
    kept: Vec<Message>,
    pub sender: Sender,
}

impl Channel {
    pub fn new() -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self { messages, kept: Vec::new(), sender: Sender { messages: sender, wakeup } })
    }

    pub fn take(&mut self) -> Vec<Message> {
        let _ = rustix::io::read(&self.sender.wakeup, &mut [0; 8]);
        self.kept.drain(..).chain(self.messages.try_iter()).collect()
    }

    /// Takes only the answers about code. The channel stays readable for the others.
    pub fn take_code(&mut self) -> Vec<Message> {
        self.kept.extend(self.messages.try_iter());
        let is_code = |it: &mut Message| matches!(it, Message::Program(_, inspect::Event::Code(_)));
        self.kept.extract_if(.., is_code).collect()
    }
}

impl AsFd for Channel {
    /// Readable when there is a message.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sender.wakeup.as_fd()
    }
}
