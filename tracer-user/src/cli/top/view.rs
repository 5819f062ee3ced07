//! What `top` shows, and how keys change it.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::ControlFlow,
};

use ratatui::crossterm::event::{Event, KeyCode, KeyModifiers};

use crate::{
    activity::{Client, Monitor},
    cli::ps::{self, Row},
};

/// Longer than any sparkline.
const HISTORY: usize = 120;
/// The columns that can be sorted by, as places in [`ps::HEADINGS`], in the order that `s` takes.
const SORTS: [usize; 6] = [GPU, BUSY, RATE, VRAM, PID, USER];
const GPU: usize = 1;
const PID: usize = 2;
const USER: usize = 3;
const VRAM: usize = 6;
const RATE: usize = 7;
const BUSY: usize = 8;

/// Busy shares, the latest last.
pub type History = VecDeque<Option<f64>>;
/// A row's GPU and pid.
type Key = (Option<u32>, u32);

#[derive(Default)]
pub struct View {
    /// `None` until the first window is over.
    pub clients: Option<Vec<Client>>,
    pub of_gpus: BTreeMap<u32, History>,
    pub of_rows: BTreeMap<Key, History>,
    /// The process whose queues and kernels are shown, and how many lines those are scrolled by.
    pub opened: Option<(u32, usize)>,
    /// Where its launching threads are, a line each.
    pub threads: Vec<String>,
    /// A key and not a place, so that the selection follows its row through updates and sorts.
    selected: Option<Key>,
    sort: usize,
    is_reversed: bool,
}

impl View {
    pub fn update(&mut self, clients: Vec<Client>, monitor: &Monitor) {
        let rows = ps::rows(&clients);
        let busy = |row: &Row| (row.key(), row.load.and_then(|load| load.busy_percent));
        extend(&mut self.of_rows, rows.iter().map(busy));
        extend(&mut self.of_gpus, monitor.gpus.iter().map(|(&id, gpu)| (id, gpu.1.busy_percent)));
        self.clients = Some(clients);
    }

    /// The place in [`ps::HEADINGS`] of the column that is sorted by, and whether it descends.
    pub fn order(&self) -> (usize, bool) {
        let column = SORTS[self.sort];
        (column, matches!(column, VRAM | RATE | BUSY) != self.is_reversed)
    }

    pub fn rows(&self) -> Vec<Row<'_>> {
        let mut rows = ps::rows(self.clients.as_deref().unwrap_or_default());
        let (column, descends) = self.order();
        let figure = |row: &Row| match column {
            PID => Some(row.key().1.into()),
            VRAM => Some(row.load?.vram_bytes? as f64),
            RATE => row.load?.dispatches_per_s,
            BUSY => row.load?.busy_percent,
            _ => {
                Some(row.load.map_or(u32::MAX, |load| load.gpu_index.unwrap_or(load.gpu_id)).into())
            }
        };
        rows.sort_by(|a, b| {
            let order = match column {
                USER => a.client.user.cmp(&b.client.user),
                _ => figure(a).unwrap_or(-1.0).total_cmp(&figure(b).unwrap_or(-1.0)),
            };
            if descends { order.reverse() } else { order }
        });
        rows
    }

    /// The place of the selected row among `rows`.
    pub fn selection(&self, rows: &[Row]) -> usize {
        rows.iter().position(|row| Some(row.key()) == self.selected).unwrap_or(0)
    }

    /// Breaks if the user quits.
    pub fn handle(&mut self, event: &Event) -> ControlFlow<()> {
        let Event::Key(key) = event else { return ControlFlow::Continue(()) };
        let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match key.code {
            KeyCode::Char('q' | 'Q') => return ControlFlow::Break(()),
            KeyCode::Char('c') if has_control => return ControlFlow::Break(()),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-10),
            KeyCode::PageDown => self.step(10),
            KeyCode::Enter | KeyCode::Right if self.opened.is_none() => {
                self.step(0);
                self.opened = self.selected.map(|(_, pid)| (pid, 0));
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => self.opened = None,
            KeyCode::Char('s') => self.sort = (self.sort + 1) % SORTS.len(),
            KeyCode::Char('r') => self.is_reversed ^= true,
            _ => {}
        }
        ControlFlow::Continue(())
    }

    pub fn client(&self, pid: u32) -> Option<&Client> {
        self.clients.iter().flatten().find(|client| client.process.owner.pid == pid)
    }

    fn step(&mut self, by: isize) {
        let moved = |place: usize, count: usize| {
            place.saturating_add_signed(by).min(count.saturating_sub(1))
        };
        if let Some((pid, scroll)) = self.opened {
            let gpus = self.client(pid).into_iter().flat_map(|client| &client.gpus);
            self.opened = Some((pid, moved(scroll, gpus.map(|gpu| gpu.kernels.len()).sum())));
        } else {
            let rows = self.rows();
            self.selected = rows.get(moved(self.selection(&rows), rows.len())).map(Row::key);
        }
    }
}

/// Adds the latest values, and forgets the histories that have none.
fn extend<K: Ord>(all: &mut BTreeMap<K, History>, latest: impl Iterator<Item = (K, Option<f64>)>) {
    let mut earlier = std::mem::take(all);
    for (key, value) in latest {
        let mut history = earlier.remove(&key).unwrap_or_default();
        history.drain(..history.len().saturating_sub(HISTORY - 1));
        history.push_back(value);
        all.insert(key, history);
    }
}
