//! A CTF stream file: whole packets of events, in time order.

use std::{
    fs::File,
    io::{self, Write},
    path::PathBuf,
};

const MAGIC: u32 = 0xC1FC_1FC1;
const HEADER_BYTES: usize = 48;
const PACKET_BYTES: usize = 256 << 10;

pub(super) struct StreamFile {
    id: u32,
    path: PathBuf,
    /// Made when it is first needed.
    file: Option<File>,
    events: Vec<u8>,
    first_ns: u64,
    last_ns: u64,
    discarded: u64,
}

impl StreamFile {
    pub fn new(id: u32, path: PathBuf) -> Self {
        Self { id, path, file: None, events: Vec::new(), first_ns: 0, last_ns: 0, discarded: 0 }
    }

    pub fn event(&mut self, class: u32, time_ns: u64, body: &[u8]) -> io::Result<()> {
        self.reach(time_ns);
        self.events.extend(class.to_le_bytes());
        self.events.extend(time_ns.to_le_bytes());
        self.events.extend_from_slice(body);
        if self.events.len() >= PACKET_BYTES { self.write_packet() } else { Ok(()) }
    }

    /// A reader counts losses from one packet to the next, so there is one on each side.
    pub fn discard(&mut self, time_ns: u64, count: u64) -> io::Result<()> {
        self.reach(time_ns);
        self.write_packet()?;
        self.discarded = self.discarded.saturating_add(count);
        self.reach(time_ns);
        self.write_packet()
    }

    /// A stream without events leaves an empty file, which replaces that of an earlier export.
    pub fn finish(&mut self) -> io::Result<()> {
        if self.file.is_none() {
            self.file = Some(File::create_new(&self.path)?);
        }
        if self.events.is_empty() { Ok(()) } else { self.write_packet() }
    }

    fn reach(&mut self, time_ns: u64) {
        if self.events.is_empty() {
            self.first_ns = time_ns;
        }
        self.last_ns = time_ns;
    }

    fn write_packet(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(File::create_new(&self.path)?),
        };
        let bits = 8 * (HEADER_BYTES + self.events.len()) as u64;
        let context =
            [bits, bits, self.first_ns, self.last_ns, self.discarded].map(u64::to_le_bytes);
        let header = [MAGIC, self.id].map(u32::to_le_bytes);
        file.write_all(&[header.as_flattened(), context.as_flattened()].concat())?;
        file.write_all(&self.events)?;
        self.events.clear();
        Ok(())
    }
}
