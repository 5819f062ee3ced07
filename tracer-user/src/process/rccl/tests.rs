use std::time::{Duration, Instant};

use hsatrace_trace::testing::cases;

use super::{Operation::*, launch::Collective, *};
use crate::process::{Target, maps};

const DEVICE: u64 = 0x7fb2_ca68_c000;
const BUFFER: u64 = 0x7fb2_e040_0000;
const ALL: u64 = 0xffff_ffff << 32;

/// The arguments that RCCL 2.27.7 gave to a kernel of four channels, for an all-reduce of 2^20
/// floats with function 778.
#[rustfmt::skip]
const ALL_REDUCE: [u64; 30] = [
    DEVICE, 0xf, 0, ALL, 0, 0,
    0x70_0614_8000, 1, 0x70_0614_8000, 1, 0x70_0614_8000, 1, 0x70_0614_8000, 1,
    0x1_0804_0300, 0, BUFFER, BUFFER, 0, 0, 0, 0, 0,
    0x40000, 0x40000, 0x40000, 0x40_0002_0000_1000, 0xffff_ffff, 6, 0,
];

fn memory(words: &[u64]) -> Vec<u8> {
    [bytemuck::cast_slice(words), &[0; 4096]].concat()
}

fn functions() -> Functions {
    Functions([(778, (AllReduce, 4))].into_iter().collect())
}

#[test]
fn a_collective_has_its_size_wherever_its_counts_are() {
    for more_fields in 0..4 {
        let words = [&ALL_REDUCE[..18], &vec![0; more_fields], &ALL_REDUCE[18..]].concat();
        let launch = Launch::read(&memory(&words), 0, 4, &functions()).unwrap();
        assert_eq!(launch.collectives, [Collective { operation: AllReduce, bytes: 4 << 20 }]);
        assert_eq!((launch.communicator, launch.ordinal), (DEVICE, Some(6)));
    }
}

#[test]
fn arguments_that_fail_a_check_give_only_their_communicator() {
    let bare = Some(Launch { communicator: DEVICE, ..Launch::default() });
    assert_eq!(Launch::read(&memory(&ALL_REDUCE), 0, 3, &functions()), bare);
    assert_eq!(Launch::read(&memory(&ALL_REDUCE), 0, 4, &Functions::default()), bare);
}

#[test]
fn property_damaged_arguments_give_a_bounded_answer() {
    let (clean, mut understood) = (memory(&ALL_REDUCE), 0);
    for seed in cases(2000) {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), clean.clone());
        for _ in 0..random.usize(1..8) {
            bytes[random.usize(..400)] =
                random.choice([0, 1, 0x80, 0xff, random.clone().u8(..)]).unwrap();
        }
        let Some(launch) = Launch::read(&bytes, 0, 4, &functions()) else { continue };
        assert!(launch.collectives.len() + launch.transfers.len() <= 2048, "seed {seed}");
        understood += launch.collectives.len();
    }
    assert!(understood > 0);
}

/// A map of libstdc++ at word 8, with these keys and numbers.
fn map_of(entries: &[(u64, u64)]) -> Vec<u64> {
    let count = entries.len() as u64;
    let mut words = vec![0; 8];
    words.extend([count + 3, 8 * 12, count, 1f32.to_bits().into()]);
    for (place, &(key, number)) in (1..).zip(entries) {
        words.extend([if place == count { 0 } else { 8 * (12 + 3 * place) }, key, number]);
    }
    words
}

#[test]
fn property_only_a_sound_map_names_the_functions() {
    let entries =
        [(0, 0), (0x70011, 1), (0x12, 2), (0x90013, 3), (0x40114, 4), (0x50114, 4), (5, 5)];
    let find = |words: &[u64]| Functions::among(&memory(words), words).0;
    let clean = map_of(&entries);
    assert_eq!([find(&clean)[&3], find(&clean)[&4]], [(ReduceScatter, 2), (AllReduce, 8)]);
    assert!(find(&map_of(&entries[..6])).is_empty());
    for seed in cases(300) {
        let (mut random, mut words) = (fastrand::Rng::with_seed(seed), clean.clone());
        // A link to any node makes a cycle, or leaves a node out.
        let link = 12 + 3 * random.usize(..entries.len());
        words[link] = 8 * (12 + 3 * random.u64(..entries.len() as u64));
        assert_eq!(find(&words).is_empty(), words != clean, "seed {seed}");
        words[random.usize(8..clean.len())] = random.u64(..) >> random.u32(..64);
        assert!(find(&words).len() <= entries.len(), "seed {seed}");
    }
}

#[test]
fn property_communicators_are_found_wherever_they_lie_in_any_heap() {
    let us = Target::open(std::process::id()).unwrap();
    for seed in cases(12) {
        let mut random = fastrand::Rng::with_seed(seed);
        let end = if seed % 4 == 0 { 70_000 } else { 0xdab30 };
        let (layout, words) = (Layout { end, ..Layout::default() }, end as usize / 8);
        let mut heap = vec![0u64; 8 * words];
        for piece in heap.chunks_mut(1 << random.u32(6..15)) {
            piece.fill(random.u64(..2));
        }
        let starts = [0, 3, 6].map(|place| place * words + random.usize(..words / 2));
        for start in starts {
            heap[start..start + words].fill(0);
            (0..128).for_each(|channel| heap[start + 53 * channel + 48] = ALL);
            (heap[start], heap[start + words]) = (MAGIC, MAGIC);
        }
        // The second has been freed.
        heap[starts[1] + words] = 0;
        let (first, last) = (heap.as_ptr().addr() as u64, heap.as_ptr_range().end.addr() as u64);
        let mut own = maps::find(&maps::read(&us).unwrap(), first).unwrap().clone();
        own.range = first / 4096 * 4096..last.next_multiple_of(4096);
        let (own, soon) = ([own], Instant::now() + Duration::from_secs(600));
        let expected = [starts[0], starts[2]].map(|start| first + 8 * start as u64);
        assert_eq!(search(&us, &own, &layout, soon).unwrap(), expected, "seed {seed}");
        assert_eq!(search(&us, &own, &layout, Instant::now()), None);
        std::hint::black_box(heap);
    }
}
