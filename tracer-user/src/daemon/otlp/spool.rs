//! The events that wait for their receiver, in order. They go to disk when it fails, and so outlast
//! a long outage and a restart.

use std::{
    collections::VecDeque,
    fs,
    io::{self, Write},
};

use opentelemetry_proto::tonic::logs::v1::LogRecord;
use prost::Message;

use crate::daemon::directory::{Directory, numbered};

const ENDING: &str = ".pb";
const FILE_BYTES: usize = 512 << 10;
/// Beyond 64 MiB on disk, the oldest events go.
const MAX_FILES: usize = 128;
/// While the disk takes nothing, the oldest events beyond this go.
const MAX_MEMORY_BYTES: usize = 2 << 20;

/// A record with its length in front, which is also how a file holds it.
type Event = Vec<u8>;

pub struct Spool {
    folder: Directory,
    /// The numbers of the files, oldest first.
    files: VecDeque<u64>,
    /// The size of the last file, if more may be added to it.
    room: Option<usize>,
    /// What is left to send of the first file, once that has been read.
    front: VecDeque<Event>,
    /// Events that are newer than all those in the files.
    memory: VecDeque<Event>,
}

impl Spool {
    pub fn open(folder: Directory) -> io::Result<Self> {
        let files = folder.numbers(ENDING)?.into();
        Ok(Self { folder, files, room: None, front: VecDeque::new(), memory: VecDeque::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.memory.is_empty()
    }

    /// Whether events come faster than they are sent.
    pub fn has_backlog(&self) -> bool {
        !self.files.is_empty() || self.memory.iter().map(Vec::len).sum::<usize>() > FILE_BYTES
    }

    pub fn push(&mut self, record: &LogRecord) {
        self.memory.push_back(record.encode_length_delimited_to_vec());
    }

    /// The first events, in at most `max_bytes` unless the very first is larger.
    pub fn batch(&mut self, max_bytes: usize) -> Vec<LogRecord> {
        while self.front.is_empty() && !self.files.is_empty() {
            self.front = self.read_first();
            self.room = self.room.filter(|_| self.files.len() > 1);
            if self.front.is_empty() {
                self.remove_first();
            }
        }
        let (events, mut bytes) =
            (if self.files.is_empty() { &self.memory } else { &self.front }, 0);
        let fits = |event: &&Event| {
            bytes += event.len();
            bytes <= max_bytes || bytes == event.len()
        };
        let decode = |event: &Event| LogRecord::decode_length_delimited(&event[..]);
        events.iter().take_while(fits).flat_map(decode).collect()
    }

    /// Removes the events of the last batch.
    pub fn remove(&mut self, count: usize) {
        if self.files.is_empty() {
            self.memory.drain(..count);
        } else if count < self.front.len() {
            self.front.drain(..count);
        } else {
            self.remove_first();
        }
    }

    /// Moves what is in memory to disk. Returns how many events there was no room for.
    pub fn save(&mut self) -> usize {
        let mut dropped = 0;
        while let Some(event) = self.memory.pop_front() {
            if self.append(&event).is_err() {
                self.memory.push_front(event);
                break;
            }
        }
        while self.files.len() > MAX_FILES {
            dropped +=
                if self.front.is_empty() { self.read_first().len() } else { self.front.len() };
            self.remove_first();
        }
        let mut bytes: usize = self.memory.iter().map(Vec::len).sum();
        while let Some(oldest) = self.memory.pop_front_if(|_| bytes > MAX_MEMORY_BYTES) {
            (bytes, dropped) = (bytes - oldest.len(), dropped + 1);
        }
        dropped
    }

    /// How many events would be lost with the process.
    pub fn unsaved(&self) -> usize {
        self.memory.len()
    }

    fn append(&mut self, event: &Event) -> io::Result<()> {
        let last = self.files.back().copied().unwrap_or(0);
        // Nothing is added after a write that failed, which may have left half an event.
        let bytes = self.room.take().filter(|bytes| bytes + event.len() <= FILE_BYTES);
        let number = last + u64::from(bytes.is_none());
        let mut file = self.folder.append(&name(number))?;
        if bytes.is_none() {
            file.set_len(0)?;
        }
        file.write_all(event)?;
        self.files.extend(bytes.is_none().then_some(number));
        self.room = Some(bytes.unwrap_or(0) + event.len());
        Ok(())
    }

    fn read_first(&self) -> VecDeque<Event> {
        let path = self.folder.path(&name(self.files[0]));
        let (bytes, mut events) = (fs::read(path).unwrap_or_default(), VecDeque::new());
        let mut rest = &bytes[..];
        while let Ok(record) = LogRecord::decode_length_delimited(&mut rest) {
            events.push_back(record.encode_length_delimited_to_vec());
        }
        if events.iter().map(Vec::len).sum::<usize>() != bytes.len().max(1) {
            let file = self.folder.name.join(name(self.files[0]));
            log::warn!("{} is damaged, and some of its events are lost", file.display());
        }
        events
    }

    fn remove_first(&mut self) {
        if let Some(number) = self.files.pop_front() {
            let _ = fs::remove_file(self.folder.path(&name(number)));
        }
        self.front.clear();
    }
}

fn name(number: u64) -> String {
    numbered(number, ENDING)
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;
    use tempfile::TempDir;

    use super::*;

    fn open(top: &TempDir) -> Spool {
        Spool::open(Directory::create(top.path(), "otlp").unwrap()).unwrap()
    }

    fn record(number: u64, bytes: usize) -> LogRecord {
        LogRecord { time_unix_nano: number, event_name: "x".repeat(bytes), ..LogRecord::default() }
    }

    #[test]
    fn property_every_event_is_sent_in_order_through_outages_and_restarts() {
        for seed in cases(30) {
            let (mut random, top) = (fastrand::Rng::with_seed(seed), TempDir::new().unwrap());
            let (mut spool, mut pushed, mut sent) = (open(&top), 0, 0);
            for step in 0.. {
                match if step < 100 { random.u8(..8) } else { 7 } {
                    0..4 => {
                        spool.push(&record(pushed, random.usize(..200_000)));
                        pushed += 1;
                    }
                    4 => assert_eq!(spool.save(), 0),
                    5 => spool = (spool.save(), open(&top)).1,
                    6 => drop(spool.batch(1)),
                    _ if step >= 100 && spool.is_empty() => break,
                    _ => {
                        let batch = spool.batch(300_000);
                        spool.remove(batch.len());
                        // After a restart, a file that was sent in part is sent again.
                        for number in batch.iter().map(|record| record.time_unix_nano) {
                            assert!(number <= sent, "seed {seed}");
                            sent = sent.max(number + 1);
                        }
                    }
                }
            }
            assert_eq!(sent, pushed, "seed {seed}");
        }
    }

    #[test]
    fn the_oldest_events_are_dropped_and_counted_past_the_limit() {
        let top = TempDir::new().unwrap();
        let mut spool = open(&top);
        (0..MAX_FILES as u64 + 3).for_each(|number| spool.push(&record(number, FILE_BYTES / 2)));
        assert_eq!((spool.save(), spool.batch(1)[0].time_unix_nano), (3, 3));
    }
}
