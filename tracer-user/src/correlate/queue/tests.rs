use hsatrace_trace::{BoundBy, Packet, Record, Source, Timing, testing::cases};

use super::*;

const LONG_AFTER: u64 = 1_000_000 * MILLISECOND;
/// The thread that is slow to ring.
const HELD_UP: u32 = 99;
const WITH_BARRIER_BIT: u16 = 0x100;

fn packet(header: u16) -> aql::Packet {
    let mut packet = aql::Packet::default();
    (packet.header, packet.kernel_object) = (header, 4096);
    if header & 0xff != 3 {
        (packet.workgroup, packet.grid) = ([64, 1, 1], [64, 1, 1]);
    }
    packet
}

/// A queue as the doorbell probe sees it.
struct Queue {
    tracker: Tracker,
    cursor: u64,
    time_ns: u64,
}

impl Queue {
    fn new() -> Self {
        Self { tracker: Tracker::new(Owner::default(), 1, Some(7), 0, 0), cursor: 0, time_ns: 0 }
    }

    /// Thread `tid` rings with `value`, when all below `published` is, and all below `reserved` is taken.
    fn ring(&mut self, tid: u32, value: u64, published: u64, reserved: u64) {
        self.time_ns += MILLISECOND;
        let walked = self.cursor..published.max(self.cursor);
        self.cursor = walked.end;
        for index in walked.clone().chain((!walked.contains(&value)).then_some(value)) {
            let producer = Producer { tid, correlation: Some(self.time_ns), ..Producer::default() };
            let doorbell = Doorbell {
                producer,
                write_index: reserved,
                is_own: index == value,
                is_walked: walked.contains(&index),
                is_held_up: tid == HELD_UP,
            };
            let packet = Some(packet(2 | WITH_BARRIER_BIT));
            self.tracker.see(
                Sighting { index, packet, time_ns: self.time_ns, doorbell: Some(doorbell) },
                Name::Unknown,
            );
        }
    }

    fn records(mut self) -> Vec<Record> {
        let mut out = Vec::new();
        self.tracker.read_by(self.cursor, self.time_ns + MILLISECOND);
        self.tracker.settle(
            Horizon { now_ns: LONG_AFTER, announce_ns: 0, expects_doorbells: true },
            &mut out,
        );
        self.tracker.end(Ending::Gone { is_tail_known: true }, LONG_AFTER, &mut out);
        out
    }

    fn packets(self) -> Vec<Packet> {
        let packet = |record| {
            if let Record::Dispatch(dispatch) = record { Some(dispatch.packet) } else { None }
        };
        self.records().into_iter().filter_map(packet).collect()
    }

    fn tids(self) -> Vec<Option<u32>> {
        self.packets().iter().map(|packet| packet.tid).collect()
    }
}

#[test]
fn batches_go_to_their_own_threads_though_the_later_one_rings_first() {
    let mut queue = Queue::new();
    queue.ring(2, 3, 4, 4);
    queue.ring(1, 1, 4, 4);
    assert_eq!(queue.tids(), [1, 1, 2, 2].map(Some));
}

#[test]
fn batches_that_are_rung_by_their_first_index_go_to_their_own_threads() {
    let mut queue = Queue::new();
    queue.ring(1, 0, 2, 2);
    queue.ring(2, 2, 6, 6);
    queue.ring(1, 4, 6, 6);
    assert_eq!(queue.tids(), [1, 1, 2, 2, 1, 1].map(Some));
}

#[test]
fn a_packet_that_could_be_either_threads_goes_to_neither() {
    let mut queue = Queue::new();
    queue.ring(1, 0, 3, 3);
    queue.ring(2, 2, 3, 3);
    assert_eq!(queue.tids(), [Some(1), None, Some(2)]);
}

#[test]
fn a_later_batch_settles_whose_such_a_packet_is() {
    let mut queue = Queue::new();
    queue.ring(1, 0, 3, 3);
    queue.ring(2, 2, 3, 3);
    queue.ring(2, 4, 5, 5);
    queue.ring(1, 5, 6, 6);
    assert_eq!(queue.tids(), [1, 2, 2, 2, 2, 1].map(Some));
}

#[test]
fn a_packet_consumed_before_its_doorbell_has_a_thread_only_between_two_of_one_call() {
    for (second_call, expected) in [(1, Some(7)), (2, None)] {
        let mut queue = Queue::new();
        for (index, header, call) in [(0, 2, 1), (1, 1, second_call), (2, 2, second_call)] {
            let producer = Producer { tid: 7, correlation: Some(call), ..Producer::default() };
            let write_index = if index == 0 { 1 } else { 3 };
            let doorbell = Some(Doorbell {
                producer,
                write_index,
                is_own: index != 1,
                is_walked: true,
                is_held_up: false,
            });
            queue.tracker.see(
                Sighting { index, packet: Some(packet(header)), time_ns: write_index, doorbell },
                Name::Unknown,
            );
        }
        assert_eq!(queue.tids(), [Some(7), expected, Some(7)]);
    }
}

#[test]
fn at_a_detach_a_silent_thread_casts_doubt_on_a_batch_unless_one_call_rang_on_both_sides() {
    for (second_call, expected) in [(1, Some(7)), (2, None)] {
        let mut queue = Queue::new();
        queue.ring(8, 0, 1, 1);
        for (index, call, write_index) in [(1, 1, 2), (2, second_call, 4), (3, second_call, 4)] {
            let producer = Producer { tid: 7, correlation: Some(call), ..Producer::default() };
            let (is_own, time_ns) = (index != 2, MILLISECOND + write_index);
            let doorbell = Some(Doorbell {
                producer,
                write_index,
                is_own,
                is_walked: true,
                is_held_up: false,
            });
            let packet = Some(packet(2));
            queue.tracker.see(Sighting { index, packet, time_ns, doorbell }, Name::Unknown);
        }
        let mut out = Vec::new();
        queue.tracker.end(Ending::Detached, 2 * MILLISECOND, &mut out);
        assert!(matches!(&out[2], Record::Dispatch(it) if it.packet.tid == expected), "{out:?}");
    }
}

#[test]
fn at_a_detach_a_thread_that_sent_only_barriers_casts_no_doubt_on_batches_of_kernels() {
    // Each batch is rung by its last index: thread 8's, then thread 7's. `k` is a kernel, `b` a
    // barrier and `c` a kernel that was consumed first. The packet in question is 7's first.
    for (batches, expected) in [
        ("b kk kk", Some(7)),
        ("bb kk", Some(7)),
        ("b kk", None),
        ("b bk kk", None),
        ("k kk kk", None),
        ("kb kk kk", None),
        ("cb kk kk", None),
    ] {
        let (mut tracker, mut write_index) = (Queue::new().tracker, 0);
        for batch in batches.split(' ') {
            let first = write_index;
            write_index += batch.len() as u64;
            for (index, kind) in (first..).zip(batch.chars()) {
                let doorbell = Some(Doorbell {
                    producer: Producer {
                        tid: if first == 0 { 8 } else { 7 },
                        ..Default::default()
                    },
                    write_index,
                    is_own: index + 1 == write_index,
                    is_walked: true,
                    is_held_up: false,
                });
                let packet = "_ckb".find(kind).map(|header| packet(header as u16));
                tracker
                    .see(Sighting { index, packet, time_ns: write_index, doorbell }, Name::Unknown);
            }
        }
        let mut out = Vec::new();
        tracker.end(Ending::Detached, MILLISECOND, &mut out);
        let tid = match &out[batches.find(' ').unwrap()] {
            Record::Dispatch(dispatch) => dispatch.packet.tid,
            Record::Barrier(barrier) => barrier.packet.tid,
            other => panic!("{other:?}"),
        };
        assert_eq!(tid, expected, "{batches}");
    }
}

#[test]
fn a_packet_that_its_doorbells_walk_missed_still_has_that_doorbells_thread_and_time() {
    for is_polled in [true, false] {
        let mut queue = Queue::new();
        // The GPU has reset the first header, and not yet moved the read index.
        queue.ring(1, 1, 0, 2);
        if is_polled {
            let (packet, time_ns) = (Some(packet(1)), 2 * MILLISECOND);
            queue
                .tracker
                .see(Sighting { index: 0, packet, time_ns, ..Sighting::default() }, Name::Unknown);
        } else {
            queue.ring(1, 2, 3, 3);
        }
        let first = &queue.packets()[0];
        let expected = (0, Source::Probe, Some(1), Some(MILLISECOND));
        assert_eq!((first.index, first.source, first.tid, first.submit_ns), expected);
    }
}

#[test]
fn a_window_starts_before_the_doorbell_if_its_thread_was_held_up() {
    let mut queue = Queue::new();
    queue.tracker.unwritten_at(0, 5);
    queue.ring(1, 1, 2, 2);
    queue.ring(HELD_UP, 0, 2, 2);
    let starts: Vec<_> = queue.packets().iter().map(|packet| packet.start_ns).collect();
    assert_eq!(starts, [Some(5), Some(MILLISECOND)]);
}

#[test]
fn a_packet_waits_for_a_doorbell_that_is_late() {
    let (mut queue, mut out) = (Queue::new(), Vec::new());
    queue.ring(2, 1, 2, 2);
    queue.tracker.read_by(2, 2 * MILLISECOND);
    queue.tracker.settle(
        Horizon { now_ns: 500 * MILLISECOND, announce_ns: 0, expects_doorbells: true },
        &mut out,
    );
    queue.ring(1, 0, 2, 2);
    assert_eq!((out, queue.tids()), (vec![], vec![Some(1), Some(2)]));
}

#[test]
fn property_every_packet_comes_once_in_order_and_never_with_another_thread() {
    for seed in cases(500) {
        let (mut random, mut queue) = (fastrand::Rng::with_seed(seed), Queue::new());
        let rings_first = random.bool();
        // Each thread reserves a batch, publishes it and rings, in any interleaving.
        let (mut owners, mut batches) =
            (Vec::new(), [const { None::<(std::ops::Range<u64>, bool)> }; 4]);
        while owners.len() < 100 || batches.iter().any(Option::is_some) {
            let (tid, reserved) = (random.usize(..batches.len()), owners.len() as u64);
            batches[tid] = match batches[tid].take() {
                None if reserved >= 100 => None,
                None => {
                    owners.resize(owners.len() + random.usize(1..5), tid as u32);
                    Some((reserved..owners.len() as u64, false))
                }
                Some((batch, false)) => Some((batch, true)),
                Some((batch, true)) => {
                    let unpublished = batches
                        .iter()
                        .flatten()
                        .filter(|batch| !batch.1)
                        .map(|batch| batch.0.start);
                    let value = if rings_first { batch.start } else { batch.end - 1 };
                    queue.ring(tid as u32, value, unpublished.min().unwrap_or(reserved), reserved);
                    None
                }
            };
        }
        let packets = queue.packets();
        assert!(
            packets.iter().map(|packet| packet.index).eq(0..owners.len() as u64),
            "seed {seed}"
        );
        assert!(
            packets
                .iter()
                .zip(&owners)
                .all(|(packet, &owner)| packet.tid.is_none_or(|tid| tid == owner)),
            "seed {seed}"
        );
        assert!(
            packets.iter().filter(|packet| packet.tid.is_some()).count() > owners.len() / 3,
            "seed {seed}"
        );
    }
}

#[test]
fn a_gap_is_counted_by_kind_less_what_a_poll_found_again() {
    let mut queue = Queue::new();
    queue.ring(1, 0, 1, 1);
    queue.cursor = 10;
    queue.tracker.note_lost_doorbells(1);
    queue.tracker.walked(10, 3, 1);
    queue
        .tracker
        .see(Sighting { index: 9, packet: Some(packet(3)), ..Sighting::default() }, Name::Unknown);
    let loss =
        |record| if let Record::Loss(loss) = record { Some((loss.what, loss.count)) } else { None };
    let losses: Vec<_> = queue.records().into_iter().filter_map(loss).collect();
    assert_eq!(losses, [("dispatch".into(), Some(5)), ("barrier".into(), Some(2))]);
}

#[test]
fn stamps_may_precede_the_doorbell_but_not_the_slots_reservation() {
    for (start_ms, timing) in [(6, Timing::Measured), (2, Timing::Bounded)] {
        let mut queue = Queue { time_ns: 9 * MILLISECOND, ..Queue::new() };
        queue.tracker.unwritten_at(0, 5 * MILLISECOND);
        queue.ring(1, 0, 1, 1);
        queue.tracker.stamp(0, Some(start_ms * MILLISECOND), Some(11 * MILLISECOND));
        assert_eq!(queue.packets()[0].timing, timing);
    }
}

#[test]
fn a_stamp_tightens_the_windows_on_both_sides_of_it() {
    let mut queue = Queue::new();
    (0..4).for_each(|index| queue.ring(1, index, index + 1, index + 1));
    queue.tracker.stamp(1, Some(5 * MILLISECOND), Some(6 * MILLISECOND));
    queue.time_ns = 9 * MILLISECOND;
    let times: Vec<_> =
        queue.packets().iter().map(|p| (p.timing, p.start_ns, p.end_ns, p.bound_by)).collect();
    let bounded = |start, end, rule| (Timing::Bounded, Some(start), Some(end), Some(rule));
    let expected = [
        bounded(1_000_000, 5_050_000, BoundBy::LaterPacket),
        (Timing::Measured, Some(5_000_000), Some(6_000_000), None),
        bounded(5_950_000, 10_000_000, BoundBy::LaterReadIndex),
        bounded(5_950_000, 10_000_000, BoundBy::ReadIndex),
    ];
    assert_eq!(times, expected);
}

#[test]
fn a_read_index_that_moves_early_bounds_only_the_packets_before_the_last() {
    let mut queue = Queue::new();
    queue.tracker.distrust_read_index();
    (0..2).for_each(|index| queue.ring(1, index, index + 1, index + 1));
    let timings: Vec<_> = queue.packets().iter().map(|packet| packet.timing).collect();
    assert_eq!(timings, [Timing::Bounded, Timing::None]);
}

#[test]
fn a_queue_that_never_retires_holds_a_bounded_number_and_gives_the_rest_untimed() {
    let (mut queue, mut out) = (Queue::new(), Vec::new());
    let count = emit::MAX_HELD as u64 + 10;
    (0..count).for_each(|index| queue.ring(1, index, index + 1, index + 1));
    queue.tracker.settle(Horizon { expects_doorbells: true, ..Horizon::default() }, &mut out);
    let is_untimed =
        |record: &Record| matches!(record, Record::Dispatch(d) if d.packet.timing == Timing::None);
    assert!(out.len() == 10 && out.iter().all(is_untimed), "{out:?}");
    assert_eq!(queue.tracker.held.len(), emit::MAX_HELD);
}
