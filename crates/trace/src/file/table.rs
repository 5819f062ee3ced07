//! Tables: how the rows of one frequent kind are laid out in columns.
//!
//! What repeats goes in two dictionaries, and what changes is stored as a difference. Each lane
//! remembers the last of each value, and a new value is told against the nearest of three: its
//! own, the one before it (an end against its start), or the one after (a start against the last
//! end).

use std::{
    array,
    hash::{Hash, Hasher},
    hint::select_unpredictable,
};

use rustc_hash::FxHashMap;

use super::{
    chunk::MAX_RECORDS,
    column::{Column, Columns, Cursor, unzigzag, zigzag},
};

const LANES: u8 = 0;
const SHAPES: u8 = 1;
const LANE: u8 = 2;
const SHAPE: u8 = 3;
const FLAGS: u8 = 4;
const BASES: u8 = 5;
const EXTRA: u8 = 6;
const FIRST_VALUE: u8 = 16;

/// A loop over a row's values. The compiler would not unroll it, and that halves its cost.
macro_rules! for_each_value {
    ($i:ident < $count:ident, $body:block) => {
        const { assert!($count <= 6) };
        for_each_value!($i, $count, $body, 0 1 2 3 4 5)
    };
    ($i:ident, $count:ident, $body:block, $($place:literal)*) => {{
        $(if $place < $count {
            let $i: usize = $place % $count;
            $body
        })*
    }};
}

/// A record as numbers.
pub struct Row<const L: usize, const S: usize, const V: usize> {
    /// Whose it is: a thread or a queue.
    pub lane: [u64; L],
    /// What it is: a function, or a kernel and its grid.
    pub shape: [u64; S],
    pub flags: u64,
    pub values: [Option<u64>; V],
}

/// An array's own comparison calls `memcmp`, which costs more than the rest of a look-up.
#[derive(Clone, Copy, Eq)]
struct Entry<const N: usize>([u64; N]);

impl<const N: usize> PartialEq for Entry<N> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (0..N).fold(0, |differences, i| differences | self.0[i] ^ other.0[i]) == 0
    }
}

impl<const N: usize> Hash for Entry<N> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.iter().for_each(|&number| hasher.write_u64(number));
    }
}

#[derive(Default)]
struct Dictionary<const N: usize> {
    places: FxHashMap<Entry<N>, u32>,
    /// By place: each entry, and the one that last came after it. Programs loop, so that is
    /// nearly always the next, and lies next to it in memory.
    known: Vec<(Entry<N>, u32)>,
    last: usize,
    entries: Column,
    uses: Column,
}

impl<const N: usize> Dictionary<N> {
    #[inline(always)]
    fn refer(&mut self, entry: &[u64; N]) -> usize {
        let guess = self.known.get(self.last).map_or(0, |last| last.1 as usize);
        let is_right = self.known.get(guess).is_some_and(|known| known.0 == Entry(*entry));
        self.last = if is_right { guess } else { self.look_up(entry) };
        self.uses.number(self.last as u64);
        self.last
    }

    #[inline(never)]
    fn look_up(&mut self, entry: &[u64; N]) -> usize {
        let place = self.places.get(&Entry(*entry)).copied().unwrap_or_else(|| self.define(entry));
        self.known[self.last].1 = place;
        place as usize
    }

    fn clear(&mut self) {
        self.places.clear();
        self.known.clear();
        self.last = 0;
    }

    #[cold]
    fn define(&mut self, entry: &[u64; N]) -> u32 {
        let place = self.places.len() as u32;
        self.places.insert(Entry(*entry), place);
        self.known.push((Entry(*entry), place));
        self.entries.number(N as u64);
        entry.iter().for_each(|&number| self.entries.number(number));
        place
    }
}

/// Numbers past the `N` that we know are a later release's, and are skipped.
fn read_entries<const N: usize>(mut column: Cursor) -> Option<Vec<[u64; N]>> {
    let mut entries = Vec::new();
    while !column.is_empty() && entries.len() < MAX_RECORDS {
        let mut entry = [0; N];
        for place in 0..column.number()? {
            let number = column.number()?;
            if let Some(known) = entry.get_mut(place as usize) {
                *known = number;
            }
        }
        entries.push(entry);
    }
    Some(entries)
}

pub struct TableWriter<const L: usize, const S: usize, const V: usize> {
    lanes: Dictionary<L>,
    shapes: Dictionary<S>,
    last: Vec<[u64; V]>,
    flags: Column,
    bases: Column,
    values: [Column; V],
    /// For what has no fixed length.
    pub extra: Column,
}

impl<const L: usize, const S: usize, const V: usize> Default for TableWriter<L, S, V> {
    fn default() -> Self {
        Self {
            lanes: Dictionary::default(),
            shapes: Dictionary::default(),
            last: Vec::new(),
            flags: Column::default(),
            bases: Column::default(),
            values: array::from_fn(|_| Column::default()),
            extra: Column::default(),
        }
    }
}

impl<const L: usize, const S: usize, const V: usize> TableWriter<L, S, V> {
    #[inline(always)]
    pub fn push(&mut self, row: Row<L, S, V>) {
        let lane = self.lanes.refer(&row.lane);
        if lane == self.last.len() {
            self.last.push([0; V]);
        }
        if S > 0 {
            self.shapes.refer(&row.shape);
        }
        self.flags.number(row.flags);
        let last = &mut self.last[lane];
        let mut bases = 0;
        for_each_value!(i < V, {
            if let Some(value) = row.values[i] {
                let from = |base: usize| zigzag(value.wrapping_sub(last[base]) as i64);
                let (own, before, after) = (from(i), from((i + V - 1) % V), from((i + 1) % V));
                let nearest = own.min(before).min(after);
                let base = 1 + u64::from(nearest != own) * (1 + u64::from(nearest != before));
                bases |= base << (2 * i);
                self.values[i].number(nearest);
                last[i] = value;
            }
        });
        self.bases.number(bases);
    }

    pub fn drain_into(&mut self, body: &mut Column, kind: u8) {
        self.lanes.entries.drain_into(body, kind, LANES);
        self.shapes.entries.drain_into(body, kind, SHAPES);
        self.lanes.uses.drain_into(body, kind, LANE);
        self.shapes.uses.drain_into(body, kind, SHAPE);
        self.flags.drain_into(body, kind, FLAGS);
        self.bases.drain_into(body, kind, BASES);
        self.extra.drain_into(body, kind, EXTRA);
        for (number, column) in (FIRST_VALUE..).zip(&mut self.values) {
            column.drain_into(body, kind, number);
        }
        self.lanes.clear();
        self.shapes.clear();
        self.last.clear();
    }
}

pub struct TableReader<const L: usize, const S: usize, const V: usize> {
    lanes: Vec<([u64; L], [u64; V])>,
    shapes: Vec<[u64; S]>,
    lane: Cursor,
    shape: Cursor,
    flags: Cursor,
    bases: Cursor,
    values: [Cursor; V],
    pub extra: Cursor,
}

impl<const L: usize, const S: usize, const V: usize> TableReader<L, S, V> {
    pub fn new(columns: &mut Columns, kind: u8) -> Option<Self> {
        let lanes = read_entries(columns.take(kind, LANES))?;
        Some(Self {
            lanes: lanes.into_iter().map(|lane| (lane, [0; V])).collect(),
            shapes: read_entries(columns.take(kind, SHAPES))?,
            lane: columns.take(kind, LANE),
            shape: columns.take(kind, SHAPE),
            flags: columns.take(kind, FLAGS),
            bases: columns.take(kind, BASES),
            values: array::from_fn(|i| columns.take(kind, FIRST_VALUE + i as u8)),
            extra: columns.take(kind, EXTRA),
        })
    }

    #[inline(always)]
    pub fn row(&mut self) -> Option<Row<L, S, V>> {
        let (lane, last) = self.lanes.get_mut(self.lane.number()? as usize)?;
        let shape = if S > 0 { *self.shapes.get(self.shape.number()? as usize)? } else { [0; S] };
        let bases = self.bases.number()?;
        let mut values = [None; V];
        for_each_value!(i < V, {
            let base = (bases >> (2 * i)) as usize & 3;
            if base != 0 {
                let neighbour =
                    select_unpredictable(base == 2, last[(i + V - 1) % V], last[(i + 1) % V]);
                let base = select_unpredictable(base == 1, last[i], neighbour);
                last[i] = base.wrapping_add_signed(unzigzag(self.values[i].number()?));
                values[i] = Some(last[i]);
            }
        });
        Some(Row { lane: *lane, shape, flags: self.flags.number()?, values })
    }
}
