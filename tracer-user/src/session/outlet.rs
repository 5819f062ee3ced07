//! Where the collector's records go.

use std::sync::mpsc;

use hsatrace_trace::Record;

pub enum Delivery {
    Records(Vec<Record>),
    /// A flush was asked for, and all that came before it has been delivered.
    Flush,
}

/// Takes records on the collector's own thread, at half the cost of passing them to another core.
/// It is called several times a second, with records or none, and gives false to end the session.
pub type Sink = Box<dyn FnMut(&[Record]) -> bool + Send>;

pub struct Outlet {
    pub deliveries: mpsc::SyncSender<Delivery>,
    /// If there is one, no records are delivered.
    pub sink: Option<Sink>,
}

impl Outlet {
    /// Empties `records`, and gives whether more are wanted. It waits for a slow reader. The ring
    /// then fills, and what does not fit is counted.
    pub fn give(&mut self, records: &mut Vec<Record>) -> bool {
        if let Some(sink) = &mut self.sink {
            let wants_more = sink(records);
            records.clear();
            return wants_more;
        }
        records.is_empty() || {
            let batch = std::mem::replace(records, Vec::with_capacity(records.len()));
            self.deliveries.send(Delivery::Records(batch)).is_ok()
        }
    }

    pub fn flush(&self) {
        let _ = self.deliveries.send(Delivery::Flush);
    }
}
