use std::sync::Arc;

use hsatrace_trace::{Direction, MemoryOp, Record, State, Timing, testing::cases};

use tracer_common::aql::Stamps;

use super::{
    CopySignal, Place,
    markers::{MAX_DEPTH, MAX_STARTED},
};
use crate::correlate::Span;
use crate::{
    catalog::Probed,
    catalog::{self, Family},
    correlate::{Calls, Entered, TickConverter},
};

const CPU: u64 = 1;
const GPU: u64 = 7;

/// A runtime whose every signal has dropped by time 900, with these stamps.
struct Runtime;

impl TickConverter for Runtime {
    fn to_host_ns(&self, _: u32, ticks: u64) -> Option<u64> {
        Some(ticks)
    }
}

/// One thread. Each entry and exit takes 10 ns, and a call's correlation is its start.
struct Program {
    calls: Calls,
    /// Those of every copy's signal.
    stamps: Stamps,
    open: Vec<u64>,
    now_ns: u64,
    is_sdk_roctx: bool,
    out: Vec<Record>,
}

impl Program {
    fn new(stamps: [u64; 2]) -> Self {
        let mut calls = Calls::default();
        (calls.effects.wants_markers, calls.effects.wants_memory) = (true, true);
        let place =
            |handle| if handle == CPU { Place::Host } else { Place::Gpu(Some(handle as u32)) };
        calls.effects.places = (0..64).map(|handle| (handle, place(handle))).collect();
        let stamps = Stamps { start: stamps[0], end: stamps[1] };
        Self { calls, stamps, open: Vec::new(), now_ns: 0, is_sdk_roctx: false, out: Vec::new() }
    }

    fn function(&self, name: &str) -> Arc<Probed> {
        let family = Family::ALL.into_iter().find(|family| family.owns(name)).unwrap();
        let (spec, is_sdk_roctx) = (catalog::function(family, &[name.into()]), self.is_sdk_roctx);
        Arc::new(Probed { spec, is_recorded: false, is_sdk_roctx, traps: Default::default() })
    }

    /// Its text, if it takes one, is its start.
    fn enter(&mut self, name: &str, slots: &[u64]) {
        self.enter_with(name, slots, format!("{}\0", self.now_ns + 10).into());
    }

    fn enter_with(&mut self, name: &str, slots: &[u64], input: Vec<u8>) {
        self.now_ns += 10;
        let call = Entered {
            function: self.function(name),
            tid: 1,
            start_ns: self.now_ns,
            correlation: self.now_ns,
            parent: self.open.last().copied(),
            slots: slots.into(),
            input,
            is_announced: false,
        };
        self.open.push(self.now_ns);
        self.calls.enter(call, true, &mut self.out);
    }

    fn exit(&mut self, result: u64, output: u64) {
        self.now_ns += 10;
        let call = self.open.pop().unwrap();
        self.calls.exit(1, call, self.now_ns, result, &output.to_le_bytes(), &mut self.out);
    }

    fn call(&mut self, name: &str, slots: &[u64], result: u64) {
        self.enter(name, slots);
        self.exit(result, 0);
    }

    fn end(mut self) -> Vec<Record> {
        for _ in 0..2 {
            let effects = &mut self.calls.effects;
            effects.copies.settle(1000, &Runtime, &mut self.out);
            let signal = Some(CopySignal { value: 0, stamps: self.stamps, time_ns: 900 });
            effects.copies.readings =
                effects.copies.due_signals().into_iter().map(|it| (it, signal)).collect();
        }
        self.calls.end(&mut self.out);
        self.out
    }
}

macro_rules! of {
    ($kind:ident, $records:expr) => {
        $records.iter().filter_map(|record| match record {
            Record::$kind(record) => Some(record),
            _ => None,
        })
    };
}

#[test]
fn each_library_has_its_own_ids_and_a_lasting_range_is_announced_once() {
    let mut program = Program::new([0; 2]);
    program.call("roctxRangeStartA", &[1], 5);
    program.is_sdk_roctx = true;
    program.call("roctxRangeStop", &[5], 0);
    for now_ns in [1 << 30, 1 << 31] {
        program.calls.settle(now_ns, now_ns, &mut program.out);
    }
    let out = program.end();
    let states: Vec<_> = of!(Marker, out).map(|marker| marker.state).collect();
    assert_eq!((states, of!(Begun, out).count()), (vec![State::EndOnly, State::Unfinished], 1));
}

#[test]
fn ranges_that_never_close_are_evicted_and_counted() {
    let mut program = Program::new([0; 2]);
    (0..MAX_STARTED as u64 + 3).for_each(|id| program.call("roctxRangeStartA", &[1], id));
    (0..MAX_DEPTH + 2).for_each(|_| program.call("roctxRangePushA", &[1], 0));
    (0..MAX_DEPTH + 2).for_each(|_| program.call("roctxRangePop", &[], 0));
    let out = program.end();
    assert_eq!(of!(Marker, out).count(), MAX_STARTED + MAX_DEPTH + 5);
    assert_eq!(of!(Marker, out).filter(|marker| marker.state == State::EntryOnly).count(), 5);
    assert_eq!(of!(Loss, out).map(|loss| loss.count).collect::<Vec<_>>(), [Some(5)]);
}

#[test]
fn property_lost_calls_never_pair_a_range_wrongly() {
    for seed in cases(200) {
        let (mut rng, mut program) = (fastrand::Rng::with_seed(seed), Program::new([0; 2]));
        let (mut stack, mut ranges, mut seen) = (Vec::new(), Vec::new(), 0);
        for _ in 0..60 {
            let (time_ns, pushes) = (program.now_ns + 10, stack.is_empty() || rng.bool());
            let name = if pushes { "roctxRangePushA" } else { "roctxRangePop" };
            if pushes {
                stack.push(time_ns);
            } else {
                ranges.push((stack.pop(), Some(time_ns)));
            }
            if rng.u8(..10) == 0 {
                let function = program.function(name);
                program.calls.effects.note_lost_calls(&function, 1, Span::at(time_ns));
                program.now_ns += 20;
            } else {
                program.call(name, &[1], 0);
                seen += usize::from(pushes);
            }
        }
        let out = program.end();
        assert_eq!(of!(Marker, out).count(), seen, "seed {seed}");
        for marker in of!(Marker, out).filter(|marker| marker.state == State::Complete) {
            assert!(ranges.contains(&(marker.start_ns, marker.end_ns)), "seed {seed}");
        }
    }
}

#[test]
fn only_the_outermost_allocation_that_succeeds_is_a_record() {
    let mut program = Program::new([0; 2]);
    program.enter("hipMalloc", &[8, 100]);
    program.enter("hsa_amd_memory_pool_allocate", &[GPU, 4096, 0, 8]);
    program.exit(0, 0x1000);
    program.exit(0, 0x1000);
    program.call("hipMalloc", &[8, 100], 2);
    for address in [0x1000, 0, 0x9000] {
        program.call("hipFree", &[address], 0);
    }
    let out = program.end();
    let seen: Vec<_> = of!(Memory, out).map(|m| (m.op, m.bytes, m.gpu_id)).collect();
    let known = |op| (op, Some(100), Some(7));
    assert_eq!(
        seen,
        [known(MemoryOp::Allocate), known(MemoryOp::Free), (MemoryOp::Free, None, None)]
    );
}

#[test]
fn a_copy_is_measured_only_by_stamps_of_its_own() {
    for (stamps, expected) in [
        ([100, 200], (Timing::Measured, Some(100), Some(200))),
        ([3, 5], (Timing::Bounded, Some(10), Some(900))),
        ([0, 0], (Timing::Bounded, Some(10), Some(900))),
    ] {
        let mut program = Program::new(stamps);
        program.enter("hipMemcpyAsync", &[0x10, 0x20, 64, 4, 0x30]);
        program.call("hsa_amd_memory_async_copy", &[0x10, GPU, 0x20, CPU, 64, 0, 0, 0x40], 0);
        program.exit(0, 0);
        let [Record::Copy(copy)] = program.end()[..] else { panic!("not one copy") };
        assert_eq!((copy.timing, copy.start_ns, copy.end_ns), expected);
        assert_eq!((copy.direction, copy.dst_gpu_id), (Some(Direction::HostToDevice), Some(7)));
    }
}

#[test]
fn a_return_bounds_no_copy_between_devices_and_a_captured_one_is_no_copy() {
    let mut program = Program::new([0; 2]);
    program.call("hipMemcpy", &[0x10, 0x20, 64, 2], 0);
    program.call("hipMemcpy", &[0x10, 0x20, 64, 3], 0);
    program.call("hipStreamBeginCapture", &[0x30, 0], 0);
    program.call("hipMemcpyAsync", &[0x10, 0x20, 64, 1, 0x30], 0);
    let out = program.end();
    assert_eq!(of!(Copy, out).map(|copy| copy.end_ns).collect::<Vec<_>>(), [Some(20), None]);
}

#[test]
fn a_batch_is_one_copy_and_has_a_direction_only_if_all_its_bytes_took_it() {
    let (up, down, elsewhere) = ([GPU, CPU], [CPU, GPU], [GPU + 1, CPU]);
    for (bytes, transfers, direction) in [
        (Some(192u64), &[up, up, up][..], Some(Direction::HostToDevice)),
        (Some(128), &[down, down], Some(Direction::DeviceToHost)),
        (Some(192), &[up, down, up], None),
        (Some(128), &[up, elsewhere], None),
        (Some(200), &[up, up, up], None),
        (None, &[up], None),
    ] {
        let mut program = Program::new([0; 2]);
        let sum = bytes.iter().flat_map(|bytes| bytes.to_le_bytes()).collect();
        program.enter_with("hipMemcpyBatchAsync", &[1, 1, 1, 3, 0, 0, 0, 1, 0x30], sum);
        for (&[dst, src], signal) in transfers.iter().zip(0x40..) {
            program.call("hsa_amd_memory_async_copy", &[1, dst, 1, src, 64, 0, 0, signal], 0);
        }
        program.exit(0, 0);
        let [Record::Copy(copy)] = program.end()[..] else { panic!("not one copy") };
        assert_eq!((copy.bytes, copy.direction), (bytes, direction), "{transfers:?}");
        assert_eq!(copy.src_gpu_id.or(copy.dst_gpu_id), direction.map(|_| GPU as u32));
    }
}

#[test]
fn a_copy_that_rocr_batches_in_part_is_not_timed_by_its_other_parts() {
    let mut program = Program::new([100, 200]);
    program.enter("hipMemcpyAsync", &[0x10, 0x20, 128, 1, 0x30]);
    program.call("hsa_amd_memory_async_copy", &[0x10, GPU, 0x20, CPU, 64, 0, 0, 0x40], 0);
    program.call("hsa_amd_memory_async_batch_copy", &[1, 2], 0);
    program.exit(0, 0);
    program.call("hsa_amd_memory_async_batch_copy", &[1, 2], 0);
    let out = program.end();
    let copies: Vec<_> = of!(Copy, out).map(|copy| (copy.bytes, copy.timing)).collect();
    assert_eq!(copies, [(Some(128), Timing::None), (None, Timing::None)]);
}
