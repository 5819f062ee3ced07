//! The terminal, for as long as `top` has it.

use std::{io, sync::mpsc};

use log::LevelFilter;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event},
};

/// The terminal in raw mode. It is restored on a drop, or a panic.
pub struct Screen {
    pub terminal: DefaultTerminal,
    pub events: mpsc::Receiver<Event>,
    log_level: LevelFilter,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let (sender, events) = mpsc::channel();
        let terminal = ratatui::try_init().inspect_err(|_| _ = ratatui::try_restore())?;
        let screen = Self { terminal, events, log_level: log::max_level() };
        // Notices would write over the screen. The view has a line for what is not watched.
        log::set_max_level(LevelFilter::Off);
        // On a thread, since a read never returns once the terminal has hung up.
        let read = move || while event::read().is_ok_and(|event| sender.send(event).is_ok()) {};
        crate::host::spawn("keys", read)?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = ratatui::try_restore();
        log::set_max_level(self.log_level);
    }
}
