//! Records of every kind, with values at and near their limits.

use std::{array, sync::Arc};

use fastrand::Rng;

use crate::*;

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn long(rng: &mut Rng) -> u64 {
    let any = rng.u64(..) >> rng.u32(..64);
    pick(rng, &[0, 1, u64::MAX, 1 << 63, u32::MAX.into(), any, any])
}

fn short(rng: &mut Rng) -> u32 {
    long(rng) as u32
}

fn address(rng: &mut Rng) -> Address {
    Address(long(rng))
}

fn sizes(rng: &mut Rng) -> [u32; 3] {
    array::from_fn(|_| short(rng))
}

fn text(rng: &mut Rng) -> String {
    (0..rng.usize(..8)).map(|_| pick(rng, &['a', '"', '\\', '\n', '\0', 'é', '🙂'])).collect()
}

fn maybe<T>(rng: &mut Rng, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    rng.bool().then(|| make(rng))
}

fn owner(rng: &mut Rng) -> Owner {
    Owner { pid: pick(rng, &[0, u32::MAX]), process: pick(rng, &[1, u32::MAX]) }
}

fn timing(rng: &mut Rng) -> Timing {
    pick(rng, &[Timing::None, Timing::Measured, Timing::Bounded])
}

fn domain(rng: &mut Rng) -> Domain {
    pick(rng, &[Domain::Hsa, Domain::Hip, Domain::Rccl, Domain::Kfd])
}

fn kernel(rng: &mut Rng) -> Arc<Kernel> {
    let (owner, kernel_id, vgprs) = (owner(rng), short(rng), maybe(rng, short));
    let (symbol, kernel) = (text(rng), text(rng));
    Kernel { owner, kernel_id, symbol, kernel, vgprs, ..Kernel::default() }.into()
}

fn packet(rng: &mut Rng) -> Packet {
    use BoundBy::*;
    Packet {
        owner: owner(rng),
        tid: maybe(rng, |_| u32::MAX),
        gpu_id: maybe(rng, |_| 0),
        queue: pick(rng, &[0, u64::MAX]),
        index: long(rng),
        stream: maybe(rng, address),
        correlation: maybe(rng, long),
        source: pick(rng, &[Source::Probe, Source::Poll, Source::Import]),
        recovered: rng.bool(),
        submit_ns: maybe(rng, long),
        start_ns: maybe(rng, long),
        end_ns: maybe(rng, long),
        timing: timing(rng),
        bound_by: maybe(rng, |rng| pick(rng, &[Signal, LaterPacket, LaterReadIndex, ReadIndex])),
    }
}

fn call(rng: &mut Rng) -> Call {
    let arg = |rng: &mut Rng| match rng.u8(..6) {
        0 => Value::Unknown,
        1 => Value::Unsigned(long(rng)),
        2 => Value::Signed(long(rng).cast_signed()),
        3 => Value::Address(address(rng)),
        4 => Value::Dim3(sizes(rng)),
        _ => Value::Text(text(rng).into()),
    };
    let params: Vec<_> = (0..rng.usize(..10)).map(|_| text(rng)).collect();
    Call {
        owner: owner(rng),
        tid: short(rng),
        args: params.iter().map(|_| arg(rng)).collect(),
        function: Function { domain: domain(rng), name: text(rng), params, returns_status: true }
            .into(),
        start_ns: long(rng),
        end_ns: maybe(rng, long),
        state: pick(rng, &[State::Complete, State::EntryOnly]),
        correlation: long(rng),
        parent: maybe(rng, long),
        result: maybe(rng, |rng| long(rng).cast_signed()),
        stack: maybe(rng, short),
    }
}

fn frequent(rng: &mut Rng) -> Record {
    use {Direction::*, MarkerType::*, Space::*};
    match rng.u8(..7) {
        0 => Record::Call(call(rng)),
        1 => Record::Dispatch(Dispatch {
            packet: packet(rng),
            kernel: maybe(rng, kernel),
            grid: maybe(rng, sizes),
            workgroup: maybe(rng, sizes),
            lds_bytes: maybe(rng, short),
            scratch_bytes: maybe(rng, short),
        }),
        2 => Record::Barrier(Barrier {
            packet: packet(rng),
            waits_on: (0..rng.usize(..6)).map(|_| address(rng)).collect(),
        }),
        3 => Record::QueueSample(QueueSample {
            owner: owner(rng),
            queue: long(rng),
            start_ns: long(rng),
            end_ns: long(rng),
            samples: short(rng),
            index: maybe(rng, long),
            pending: long(rng),
        }),
        4 => Record::Marker(Marker {
            owner: owner(rng),
            tid: short(rng),
            marker: long(rng),
            marker_type: pick(rng, &[Mark, ThreadRange, ProcessRange]),
            text: maybe(rng, |rng| text(rng).into()),
            start_ns: maybe(rng, long),
            end_ns: maybe(rng, long),
            state: pick(rng, &[State::Complete, State::EndOnly]),
        }),
        5 => Record::Copy(MemoryCopy {
            owner: owner(rng),
            tid: maybe(rng, short),
            correlation: maybe(rng, long),
            stream: maybe(rng, address),
            bytes: maybe(rng, long),
            direction: maybe(rng, |rng| {
                pick(rng, &[HostToHost, HostToDevice, DeviceToHost, DeviceToDevice])
            }),
            src_gpu_id: maybe(rng, short),
            dst_gpu_id: maybe(rng, short),
            submit_ns: maybe(rng, long),
            start_ns: maybe(rng, long),
            end_ns: maybe(rng, long),
            timing: timing(rng),
        }),
        _ => Record::Memory(Memory {
            owner: owner(rng),
            tid: maybe(rng, short),
            correlation: maybe(rng, long),
            domain: maybe(rng, domain),
            time_ns: long(rng),
            op: pick(rng, &[MemoryOp::Allocate, MemoryOp::Free]),
            space: maybe(rng, |rng| pick(rng, &[Device, Host, Managed, Scratch])),
            address: maybe(rng, address),
            bytes: maybe(rng, long),
            gpu_id: maybe(rng, short),
        }),
    }
}

fn rare(rng: &mut Rng) -> Record {
    let (some, owner, time_ns, name) = (maybe(rng, owner), owner(rng), long(rng), text(rng));
    let (number, ring) = (maybe(rng, short), maybe(rng, address));
    match rng.u8(..15) {
        0 => Record::Session(Session { start_ns: time_ns, id: name, ..Default::default() }.into()),
        1 => Record::Clock(Clock { time_ns, time: name }),
        2 => {
            Record::Agent(Agent { properties: [(name, time_ns)].into(), ..Agent::default() }.into())
        }
        3 => Record::Process(Process { owner, command: vec![name], ..Default::default() }.into()),
        4 => Record::Thread(Thread { owner, tid: short(rng), name: Some(name) }),
        5 => Record::Exit(Exit { owner, time_ns, code: Some(i32::MIN), ..Exit::default() }),
        6 => Record::Queue(Queue { owner, queue: time_ns, ring, ..Queue::default() }),
        7 => Record::CodeObject(CodeObject { owner, address: ring, ..CodeObject::default() }),
        8 => Record::Kernel(kernel(rng)),
        9 if rng.bool() => match rng.bool() {
            true => Record::LaunchSample(LaunchSample { owner, weight: 2.5, ..Default::default() }),
            false => Record::IdleSample(IdleSample { owner, stack: number, ..Default::default() }),
        },
        9 => Record::Stack(Stack { owner, frames: vec![Frame::default()], ..Stack::default() }),
        10 => Record::Name(Name { owner, name, handle: address(rng), ..Name::default() }),
        11 if rng.bool() => match rng.u8(..4) {
            0 => Record::GpuFault(GpuFault {
                owner,
                time_ns,
                address: address(rng),
                ..GpuFault::default()
            }),
            1 => {
                let queues = vec![LastLook { symbol: Some(name), ..LastLook::default() }];
                Record::Death(Death { owner, address: ring, queues, ..Death::default() }.into())
            }
            2 => {
                Record::Incident(Incident { owner: some, text: name, ..Default::default() }.into())
            }
            _ => {
                let holders = vec![Holder { pid: owner.pid, name: Some(name), bytes: time_ns }];
                Record::VramSample(VramSample { holders, ..VramSample::default() })
            }
        },
        11 => {
            Record::GpuEvent(GpuEvent { owner: some, time_ns, event: name, ..Default::default() })
        }
        12 => {
            let power_watts = number.map(|number| f64::from(number) / 4.0);
            Record::GpuSample(GpuSample { time_ns, power_watts, ..GpuSample::default() })
        }
        13 if rng.u8(..4) == 0 => {
            Record::Verdict(Verdict { time_ns, text: vec![name], ..Verdict::default() })
        }
        13 if rng.u8(..4) == 0 => {
            Record::ThreadGroup(ThreadGroup { time_ns, title: name, ..ThreadGroup::default() })
        }
        13 if rng.bool() => {
            Record::ThreadSample(ThreadSample { owner, end_ns: time_ns, ..Default::default() })
        }
        13 => {
            Record::Coverage(Coverage { owner: some, time_ns, cause: name, ..Default::default() })
        }
        _ => Record::Loss(Loss { owner: some, count: maybe(rng, long), ..Loss::default() }),
    }
}

/// None of them is one that a reader moves to the end.
pub fn records(rng: &mut Rng, count: usize) -> Vec<Record> {
    (0..count).map(|_| if rng.u8(..4) == 0 { rare(rng) } else { frequent(rng) }).collect()
}
