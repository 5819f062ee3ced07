//! Where the collector's records go.

use std::sync::mpsc;

use hsatrace_trace::Record;

use super::processes::Processes;
use crate::{correlate::Regions, inspect::Stacks};

pub enum Batch {
    Records(Vec<Record>),
    /// A flush was asked for, and all that came before it has been sent.
    Flush,
}

/// Takes records on the collector's own thread, at half the cost of passing them to another core.
/// It is called several times a second, with records or none, and gives false to end the session.
pub type Sink = Box<dyn FnMut(&[Record]) -> bool + Send>;

pub struct Output {
    pub stacks: Option<Stacks>,
    pub regions: Option<Regions>,
    pub batches: mpsc::SyncSender<Batch>,
    /// If there is one, it takes the records in place of `batches`.
    sink: Option<Sink>,
}

impl Output {
    pub fn new(of: &Processes, batches: mpsc::SyncSender<Batch>, sink: Option<Sink>) -> Self {
        let Processes { config, table, .. } = of;
        let samples_idle = config.samples_idle && config.sample_rate > 0;
        let stacks = config.takes_stacks().then(|| Stacks::new(samples_idle));
        let regions = config.selected_regions.then(|| Regions::new(&config.trace, table.start_ns));
        Self { stacks, regions, batches, sink }
    }

    /// Sends the records, and gives whether more are wanted. It waits for a slow reader. The BPF
    /// ring then fills, and what does not fit is counted.
    pub fn send(&mut self, records: &mut Vec<Record>) -> bool {
        self.stacks.iter_mut().for_each(|stacks| stacks.complete(records));
        self.regions.iter_mut().for_each(|regions| regions.select(records));
        if let Some(sink) = &mut self.sink {
            let wants_more = sink(records);
            records.clear();
            return wants_more;
        }
        records.is_empty() || {
            let batch = std::mem::replace(records, Vec::with_capacity(records.len()));
            self.batches.send(Batch::Records(batch)).is_ok()
        }
    }
}
