//! Turns what was seen into records: calls, one queue tracker for both ways in, names, GPU time.
//! Nothing here does I/O or reads a clock, so it is tested on values.

mod calls;
pub mod counts;
mod effects;
mod names;
mod overhead;
mod queue;
mod registers;
mod signals;
mod work;

pub use calls::{Calls, Entered};
pub use effects::{Communicator, CopySignal, Handles, Place};
pub use names::{Change, CodeImage, CodeObject, KernelSymbol, Names};
pub use overhead::{Activity, Estimate, Overhead};
pub use queue::{Doorbell, Ending, Pace, Producer, Sighting, Tracker, UNSEEN_TAIL};
pub use signals::SignalReading;
pub use work::{TickConverter, Work};

pub const MILLISECOND: u64 = 1_000_000;
