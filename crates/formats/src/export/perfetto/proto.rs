//! Perfetto's trace packets, and as much of Protocol Buffers as they need.

use std::{
    io::{self, Write},
    mem,
};

use hsatrace_trace::Value;
use rustc_hash::FxHashMap;

use crate::{export::line::Line, spill::put_varint};

/// Field numbers and enumerators, by message, from Perfetto's `trace_packet.proto`.
pub(super) mod packet {
    pub const CLOCK_SNAPSHOT: u32 = 6;
    pub const TIMESTAMP: u32 = 8;
    pub const SEQUENCE_ID: u32 = 10;
    pub const TRACK_EVENT: u32 = 11;
    pub const INTERNED_DATA: u32 = 12;
    pub const SEQUENCE_FLAGS: u32 = 13;
    pub const TRACK_DESCRIPTOR: u32 = 60;
    pub const STATE_CLEARED: u64 = 1;
}

pub(super) mod track {
    pub const UUID: u32 = 1;
    pub const NAME: u32 = 2;
    pub const PROCESS: u32 = 3;
    pub const THREAD: u32 = 4;
    pub const PARENT_UUID: u32 = 5;
    pub const COUNTER: u32 = 8;
    pub const PID: u32 = 1;
    pub const TID: u32 = 2;
    pub const THREAD_NAME: u32 = 5;
    pub const CMDLINE: u32 = 2;
    pub const PROCESS_NAME: u32 = 6;
}

pub(super) mod event {
    pub const CATEGORY_IID: u32 = 3;
    pub const ANNOTATION: u32 = 4;
    pub const TYPE: u32 = 9;
    pub const NAME_IID: u32 = 10;
    pub const TRACK_UUID: u32 = 11;
    pub const NAME: u32 = 23;
    pub const COUNTER_VALUE: u32 = 44;
    pub const FLOW_IDS: u32 = 47;
    pub const TERMINATING_FLOW_IDS: u32 = 48;
    pub const BEGIN: u64 = 1;
    pub const END: u64 = 2;
    pub const INSTANT: u64 = 3;
    pub const COUNTER: u64 = 4;
}

mod annotation {
    pub const NAME_IID: u32 = 1;
    pub const UNSIGNED: u32 = 3;
    pub const SIGNED: u32 = 4;
    pub const TEXT: u32 = 6;
    pub const POINTER: u32 = 7;
}

#[derive(Default)]
pub(super) struct Message(Vec<u8>);

impl Message {
    #[inline(always)]
    fn tag(&mut self, field: u32, wire_type: u64) {
        put_varint(&mut self.0, u64::from(field) << 3 | wire_type);
    }

    #[inline(always)]
    pub fn number(&mut self, field: u32, number: impl Into<u64>) -> &mut Self {
        self.tag(field, 0);
        put_varint(&mut self.0, number.into());
        self
    }

    pub fn fixed(&mut self, field: u32, bits: u64) -> &mut Self {
        self.tag(field, 1);
        self.0.extend(bits.to_le_bytes());
        self
    }

    #[inline(always)]
    fn bytes(&mut self, field: u32, bytes: &[u8]) -> &mut Self {
        self.tag(field, 2);
        put_varint(&mut self.0, bytes.len() as u64);
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn text(&mut self, field: u32, text: &str) -> &mut Self {
        self.bytes(field, text.as_bytes())
    }

    /// A field that `fill` writes in place. Nearly all are short enough for one byte of length.
    #[inline(always)]
    fn within(&mut self, field: u32, fill: impl FnOnce(&mut Self) -> &mut Self) {
        self.tag(field, 2);
        let at = self.0.len();
        self.0.push(0);
        match fill(self).0.len() - at - 1 {
            length @ ..0x80 => self.0[at] = length as u8,
            length => self.set_long_length(at, length),
        }
    }

    #[inline(never)]
    fn set_long_length(&mut self, at: usize, length: usize) {
        let end = self.0.len();
        put_varint(&mut self.0, length as u64);
        self.0[at] = self.0.remove(end);
        let more = self.0.len() - end;
        self.0[at + 1..].rotate_right(more);
    }

    /// Moves `inner` in as a field, and leaves it empty.
    pub fn nest(&mut self, field: u32, inner: &mut Self) -> &mut Self {
        self.bytes(field, &inner.0);
        inner.0.clear();
        self
    }
}

/// The tables of strings that events refer to by number, as fields of `InternedData`.
#[derive(Clone, Copy)]
enum Strings {
    Categories = 1,
    EventNames = 2,
    AnnotationNames = 3,
}

pub(super) struct Packets<'a> {
    out: &'a mut dyn Write,
    /// The track event being built.
    pub event: Message,
    strings: [FxHashMap<String, u64>; 3],
    /// The numbers of our own words, by table, address and length. That spares hashing them.
    words: FxHashMap<(u8, usize, usize), u64>,
    new_strings: Message,
    packet: Message,
    scratch: Message,
}

impl<'a> Packets<'a> {
    /// Starts a trace. `wall_clock` is one instant on the trace's clock and in Unix time.
    pub fn start(out: &'a mut dyn Write, wall_clock: Option<(u64, u64)>) -> io::Result<Self> {
        let (event, strings, words, new_strings, packet, scratch) = Default::default();
        let mut packets = Self { out, event, strings, words, new_strings, packet, scratch };
        packets.packet.number(packet::SEQUENCE_FLAGS, packet::STATE_CLEARED);
        packets.send()?;
        if let Some((boot_ns, unix_ns)) = wall_clock {
            const BOOTTIME: u64 = 6;
            const REALTIME: u64 = 1;
            let mut clocks = Message::default();
            for (clock, time_ns) in [(BOOTTIME, boot_ns), (REALTIME, unix_ns)] {
                clocks.nest(1, Message::default().number(1, clock).number(2, time_ns));
            }
            packets.packet.nest(packet::CLOCK_SNAPSHOT, &mut clocks);
            packets.send()?;
        }
        Ok(packets)
    }

    fn send(&mut self) -> io::Result<()> {
        self.scratch.nest(1, self.packet.number(packet::SEQUENCE_ID, 1u32));
        self.out.write_all(&self.scratch.0)?;
        self.scratch.0.clear();
        Ok(())
    }

    pub fn send_track(&mut self, descriptor: &mut Message) -> io::Result<()> {
        self.packet.nest(packet::TRACK_DESCRIPTOR, descriptor);
        self.send()
    }

    /// Sends [`Self::event`].
    pub fn send_event(&mut self, event_type: u64, track: u64, time_ns: u64) -> io::Result<()> {
        self.event.number(event::TYPE, event_type).number(event::TRACK_UUID, track);
        self.packet.number(packet::TIMESTAMP, time_ns).nest(packet::TRACK_EVENT, &mut self.event);
        if !self.new_strings.0.is_empty() {
            self.packet.nest(packet::INTERNED_DATA, &mut self.new_strings);
        }
        self.send()
    }

    fn intern(&mut self, table: Strings, text: &str) -> u64 {
        let strings = &mut self.strings[table as usize - 1];
        if let Some(&id) = strings.get(text) {
            return id;
        }
        let id = strings.len() as u64 + 1;
        strings.insert(text.to_owned(), id);
        self.new_strings.nest(table as u32, self.scratch.number(1, id).text(2, text));
        id
    }

    #[inline(always)]
    fn intern_word(&mut self, table: Strings, word: &'static str) -> u64 {
        let key = (table as u8, word.as_ptr().addr(), word.len());
        self.words.get(&key).copied().unwrap_or_else(|| {
            let id = self.intern(table, word);
            self.words.insert(key, id);
            id
        })
    }

    /// Names the event. Only a name from a bounded set may be `interned`.
    pub fn name(&mut self, category: &'static str, name: &str, interned: bool) {
        let category = self.intern_word(Strings::Categories, category);
        self.event.number(event::CATEGORY_IID, category);
        if interned {
            let name = self.intern(Strings::EventNames, name);
            self.event.number(event::NAME_IID, name);
        } else {
            self.event.text(event::NAME, name);
        }
    }

    #[inline(always)]
    fn annotate(&mut self, name: u64, value: impl FnOnce(&mut Message) -> &mut Message) {
        self.event.within(event::ANNOTATION, |to| value(to.number(annotation::NAME_IID, name)));
    }

    /// Adds an annotation, unless its value is not known.
    pub fn number(&mut self, name: &'static str, number: Option<impl Into<u64>>) {
        if let Some(number) = number {
            let name = self.intern_word(Strings::AnnotationNames, name);
            self.annotate(name, |value| value.number(annotation::UNSIGNED, number));
        }
    }

    pub fn text(&mut self, name: &'static str, text: &str) {
        let name = self.intern_word(Strings::AnnotationNames, name);
        self.annotate(name, |value| value.text(annotation::TEXT, text));
    }

    /// Adds an annotation whose name comes from the trace.
    pub fn argument(&mut self, name: &str, argument: &Value) {
        if *argument == Value::Unknown {
            return;
        }
        let name = self.intern(Strings::AnnotationNames, name);
        match *argument {
            Value::Unsigned(n) => self.annotate(name, |v| v.number(annotation::UNSIGNED, n)),
            Value::Signed(n) => self.annotate(name, |v| v.number(annotation::SIGNED, n as u64)),
            Value::Address(at) => self.annotate(name, |v| v.number(annotation::POINTER, at.0)),
            _ => {
                let mut text = Line(mem::take(&mut self.scratch.0));
                self.annotate(name, |v| v.bytes(annotation::TEXT, &text.argument(argument).0));
                text.0.clear();
                self.scratch.0 = text.0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_written_in_place_is_as_one_that_was_moved_in() {
        for length in [0, 125, 126, 300, 20_000] {
            let text = "ab".repeat(length)[..length].to_owned();
            let (mut in_place, mut moved) = (Message::default(), Message::default());
            in_place.within(4, |inner| inner.text(6, &text));
            moved.nest(4, Message::default().text(6, &text));
            assert_eq!(in_place.0, moved.0);
        }
    }
}
