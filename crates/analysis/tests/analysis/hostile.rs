//! Records that no collector would write still give a page that fits and drives no terminal.

use std::sync::Arc;

use fastrand::Rng;
use hsatrace_analysis::diff::Diff;
use hsatrace_trace::{testing::cases, *};

use super::*;

fn spoil(record: &mut Record, rng: &mut Rng) {
    let name = format!("\x1b[2J\n{}", "very::long<name> ".repeat(rng.usize(..200)));
    let mut wild = || [0, 1, u64::MAX, u64::MAX - 1, rng.u64(..)][rng.usize(..5)];
    match record {
        Record::Session(r) => r.start_ns = wild(),
        Record::Dispatch(r) => {
            (r.packet.start_ns, r.packet.end_ns, r.packet.index) =
                (Some(wild()), Some(wild()), wild());
            r.kernel =
                Some(Kernel { symbol: name.clone(), kernel: name, ..Kernel::default() }.into());
        }
        Record::Call(r) => {
            (r.start_ns, r.end_ns, r.result) = (wild(), Some(wild()), Some(wild() as i64));
            Arc::make_mut(&mut r.function).name = name;
        }
        Record::QueueSample(r) => (r.start_ns, r.end_ns, r.index) = (wild(), wild(), Some(wild())),
        Record::Marker(r) => {
            (r.start_ns, r.end_ns, r.text) = (Some(wild()), Some(wild()), Some(name.into()))
        }
        Record::Memory(r) => (r.time_ns, r.bytes) = (wild(), Some(wild())),
        Record::Copy(r) => (r.submit_ns, r.bytes) = (Some(wild()), Some(wild())),
        _ => {
            let (start_ns, end_ns, count) = (Some(wild()), Some(wild()), Some(wild()));
            *record = Record::Loss(Loss {
                what: "dispatch".into(),
                start_ns,
                end_ns,
                count,
                cause: name,
                ..Loss::default()
            });
        }
    }
}

/// Stacks, and samples that have them, of a few of the packets among `records`.
fn wild_samples(records: &[Record], rng: &mut Rng) -> Vec<Record> {
    let mut added = Vec::new();
    for record in records.iter().step_by(7) {
        let Record::Dispatch(Dispatch { packet, .. }) = record else { continue };
        let (owner, stack, now_ns) = (packet.owner, rng.u32(..9), packet.start_ns.unwrap_or(0));
        let text =
            || Some(format!("\x1b[2J\n{}", "at::_ops::mm::call(".repeat(40 * stack as usize)));
        let kind = if rng.bool() { FrameKind::Python } else { FrameKind::Native };
        let frame = Frame { function: text(), file: text(), kind, ..Frame::default() };
        let frames = vec![frame; rng.usize(..3)];
        let weight = [1.0, 0.0, -1.0, 1e308, f64::NAN][rng.usize(..5)];
        let mut or_wild = |tame| [tame, tame, tame, 0, u64::MAX, rng.u64(..)][rng.usize(..6)];
        added.extend([
            Record::Stack(Stack { owner, stack: stack + 1, frames, cut: stack == 3 }),
            Record::LaunchSample(LaunchSample {
                owner,
                time_ns: or_wild(now_ns),
                queue: packet.queue,
                index: or_wild(packet.index),
                packets: or_wild(1),
                stack,
                weight,
                ..LaunchSample::default()
            }),
            Record::IdleSample(IdleSample {
                owner,
                gpu_id: packet.gpu_id.unwrap_or(0),
                start_ns: or_wild(now_ns),
                end_ns: or_wild(now_ns.saturating_add(9000)),
                idle_ns: or_wild(9000),
                stack: Some(stack),
                ..IdleSample::default()
            }),
        ]);
    }
    added
}

/// Deaths, faults and failed allocations of the processes among `records`.
fn wild_failures(records: &[Record], rng: &mut Rng) -> Vec<Record> {
    let name = Some(format!("\x1b[2J\n{}", "very::long<name> ".repeat(rng.usize(..200))));
    let frames = vec![Frame { function: name.clone(), file: name.clone(), ..Frame::default() }; 3];
    let mut added = Vec::new();
    for record in records.iter().step_by(17) {
        let Record::Call(call @ Call { owner, start_ns, .. }) = record else { continue };
        let mut wild = || [0, *start_ns, *start_ns, u64::MAX, rng.u64(..)][rng.usize(..5)];
        let (owner, time_ns, address) = (*owner, wild(), Address(wild()));
        let (head, kernel) = (HeadState::Kernel, name.clone());
        let look =
            LastLook { time_ns: wild(), pending: wild(), head, kernel, ..LastLook::default() };
        let queues = vec![LastLook { at_signal: wild() == 0, ..look }];
        let holders = vec![Holder { pid: owner.pid, name: name.clone(), bytes: wild() }; 2];
        let (frames, text) = (frames.clone(), name.clone().unwrap_or_default());
        let choices = [
            Record::Death(
                Death { owner, time_ns, tid: Some(1), frames, queues, ..Death::default() }.into(),
            ),
            Record::GpuFault(GpuFault { owner, time_ns, address, ..GpuFault::default() }),
            Record::VramSample(VramSample { gpu_id: 100, time_ns, bytes: wild(), holders }),
            Record::Incident(Incident { time: text.clone(), text, ..Incident::default() }.into()),
            Record::Call(Call { result: Some(2), end_ns: Some(time_ns), ..call.clone() }),
            Record::Exit(Exit { owner, time_ns, code: Some(wild() as i32), ..Exit::default() }),
        ];
        added.extend(rng.choice(choices));
    }
    added
}

fn spoilt(rng: &mut Rng) -> Part {
    let fault = rng.choice([Fault::Leak, Fault::Allocation, Fault::Copy, Fault::SlowGpu(0)]);
    let job = Job { ranks: rng.u32(1..3), ..job(VIEWS[rng.usize(..3)], fault) };
    let mut records: Vec<_> = job.steps(rng.u64(..12)).collect();
    for _ in 0..1 << rng.u32(..11) {
        let place = rng.usize(..records.len());
        spoil(&mut records[place], rng);
    }
    if rng.bool() {
        records.extend(wild_samples(&records, rng));
    }
    if rng.bool() {
        records.extend(wild_failures(&records, rng));
    }
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut records);
    }
    let mut offset = || (rng.u8(..4) == 0).then(|| u64::MAX >> rng.u32(..64));
    selected(records, Selection { from_ns: offset(), to_ns: offset() })
}

#[test]
fn property_any_records_give_a_safe_page() {
    for seed in cases(200) {
        let rng = &mut Rng::with_seed(seed);
        let report = Report::new([spoilt(rng), spoilt(rng)]);
        let page = format!("{}{}", report.text(15), Diff::new(spoilt(rng), spoilt(rng)).text(15));
        assert!(!page.contains('\x1b'), "seed {seed}");
        assert!(page.lines().all(|line| line.chars().count() <= 140), "seed {seed}\n{page}");
    }
}

#[test]
fn a_page_fits_100_columns() {
    for fault in [Fault::Leak, Fault::Copy, Fault::SlowGpu(1)] {
        let run = |fault| part(Job { ranks: 4, ..job(View::Probed, fault) }.steps(STEPS));
        let diff = Diff::new(run(None), run(Some(fault)));
        let page = format!("{}{}", Report::new([run(Some(fault))]).text(15), diff.text(15));
        assert!(page.lines().all(|line| line.chars().count() <= 100), "{page}");
    }
}

#[test]
fn what_a_full_table_leaves_out_is_counted() {
    let marker = |number: u64| {
        let text = Some(format!("request{number}").into());
        Record::Marker(Marker { text, start_ns: Some(number), ..Marker::default() })
    };
    let report = report((0..40_000).map(marker));
    assert_eq!(report.markers.len() as u64 + report.lost[0].count.unwrap(), 40_000);
}
