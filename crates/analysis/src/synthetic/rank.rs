//! One process of the made-up job: a thread, a queue, and the records that they give.

use std::{mem, sync::Arc};

use fastrand::Rng;
use hsatrace_trace::*;

use super::{COLLECTIVE, Job, KERNELS, START_NS, View};

const SAMPLE_US: f64 = 1000.0;
const STREAM: Address = Address(0x55d0_c0de_4a10);

/// Each function's name and parameters.
const FUNCTIONS: [(&str, &[&str]); 6] = [
    ("hipLaunchKernel", &["function", "grid", "block", "shared_bytes", "stream"]),
    ("hipStreamSynchronize", &["stream"]),
    ("hipMalloc", &["bytes"]),
    ("hipFree", &["address"]),
    ("hipMemcpy", &["bytes"]),
    ("ncclAllReduce", &["count", "bytes", "world_size"]),
];

pub struct Rank {
    job: Job,
    pub rank: u32,
    /// How far the thread has come, and when the GPU will have done all that it was given.
    pub host_ns: u64,
    pub gpu_ns: u64,
    owner: Owner,
    gpu_id: Option<u32>,
    rng: Rng,
    kernels: Vec<Arc<Kernel>>,
    functions: Vec<Arc<Function>>,
    /// The last correlation, marker or address that was given out.
    ids: u64,
    packets: u64,
    step_start: u64,
    sampled_until: u64,
    next_sample: u64,
    host: Vec<Record>,
    /// This step's packets with their true times. A barrier has no kernel.
    queue: Vec<(Packet, Option<usize>)>,
}

impl Rank {
    pub fn new(job: Job, rank: u32) -> Self {
        let (owner, gpu_id) = (Owner { pid: 4000 + rank, process: rank + 1 }, Some(100 + rank));
        let kernels = (0..).zip(KERNELS).map(|(kernel_id, name)| {
            Arc::new(Kernel {
                owner,
                kernel_id,
                symbol: name.into(),
                kernel: name.into(),
                ..Kernel::default()
            })
        });
        let functions = FUNCTIONS.iter().map(|&(name, params)| {
            let domain = if name.starts_with("hip") { Domain::Hip } else { Domain::Rccl };
            let params = params.iter().map(|&param| param.into()).collect();
            Arc::new(Function { domain, name: name.into(), params, returns_status: true })
        });
        let (command, world_size) = (vec!["python".into(), "train.py".into()], Some(job.ranks));
        let process =
            Process { owner, command, rank: Some(rank), world_size, ..Process::default() };
        let agent =
            Agent { node: rank + 1, gpu_id, name: Some("gfx942".into()), ..Agent::default() };
        let queue = Queue { owner, queue: 1, gpu_id, ..Queue::default() };
        let kernels: Vec<_> = kernels.collect();
        let mut host = vec![
            Record::Agent(agent.into()),
            Record::Process(process.into()),
            Record::Queue(queue),
        ];
        host.extend(kernels.iter().cloned().map(Record::Kernel));
        Self {
            job,
            rank,
            host_ns: START_NS,
            gpu_ns: START_NS,
            owner,
            gpu_id,
            rng: Rng::with_seed(job.seed << 16 | u64::from(rank)),
            kernels,
            functions: functions.collect(),
            ids: 0,
            packets: 0,
            step_start: START_NS,
            sampled_until: START_NS,
            next_sample: START_NS + 1,
            host,
            queue: Vec::new(),
        }
    }

    fn about(&mut self, microseconds: f64) -> u64 {
        (microseconds * (900.0 + 200.0 * self.rng.f64())) as u64
    }

    fn id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    pub fn think(&mut self, microseconds: f64) {
        self.host_ns += self.about(microseconds);
    }

    /// Records what probes alone can see.
    fn probed(&mut self, record: Record) {
        if self.job.view != View::Polled {
            self.host.push(record);
        }
    }

    /// A call from `start_ns` until now.
    fn call(&mut self, function: usize, start_ns: u64, ids: (u64, Option<u64>), args: &[Value]) {
        self.probed(Record::Call(Call {
            owner: self.owner,
            tid: self.owner.pid,
            function: self.functions[function].clone(),
            start_ns,
            end_ns: Some(self.host_ns),
            correlation: ids.0,
            parent: ids.1,
            result: Some(0),
            args: args.iter().cloned().collect(),
            ..Call::default()
        }));
    }

    fn blocking_call(&mut self, function: usize, microseconds: f64, arg: Value) -> Option<u64> {
        let (start, id) = (self.host_ns, self.id());
        self.think(microseconds);
        self.call(function, start, (id, None), &[arg]);
        Some(id)
    }

    fn range(&mut self, text: String, start: u64) {
        let (owner, marker, text) = (self.owner, self.id(), Some(text.into()));
        let (start_ns, end_ns) = (Some(start), Some(self.host_ns));
        let range =
            Marker { owner, tid: owner.pid, marker, text, start_ns, end_ns, ..Marker::default() };
        self.probed(Record::Marker(range));
    }

    pub fn load(&mut self, microseconds: f64) {
        let start = self.host_ns;
        self.think(microseconds);
        self.range("load_batch".into(), start);
    }

    pub fn copy(&mut self, bytes: u64, microseconds: f64) {
        let (owner, submit_ns) = (self.owner, Some(self.host_ns));
        let correlation = self.blocking_call(4, microseconds, Value::Unsigned(bytes));
        let (bytes, direction) = (Some(bytes), Some(Direction::HostToDevice));
        let copy =
            MemoryCopy { owner, correlation, bytes, direction, submit_ns, ..Default::default() };
        self.probed(Record::Copy(copy));
    }

    pub fn allocate(&mut self, bytes: u64, frees: bool) {
        let address = Address(0x7f00_0000_0000 + self.id() * bytes);
        let allocation = Memory {
            owner: self.owner,
            correlation: self.blocking_call(2, 200.0, Value::Unsigned(bytes)),
            time_ns: self.host_ns,
            space: Some(Space::Device),
            address: Some(address),
            bytes: Some(bytes),
            gpu_id: self.gpu_id,
            ..Memory::default()
        };
        self.probed(Record::Memory(allocation));
        if frees {
            let correlation = self.blocking_call(3, 100.0, Value::Address(address));
            let time_ns = self.host_ns;
            self.probed(Record::Memory(Memory {
                op: MemoryOp::Free,
                correlation,
                time_ns,
                ..allocation
            }));
        }
    }

    fn submit(&mut self, kernel: Option<usize>, id: u64, not_before: u64, microseconds: f64) {
        let start = self.gpu_ns.max(self.host_ns) + self.about(1.0);
        self.gpu_ns = start.max(not_before) + self.about(microseconds);
        let packet = Packet {
            owner: self.owner,
            tid: Some(self.owner.pid),
            gpu_id: self.gpu_id,
            queue: 1,
            index: self.packets,
            stream: Some(STREAM),
            correlation: Some(id),
            submit_ns: Some(self.host_ns),
            start_ns: Some(start),
            end_ns: Some(self.gpu_ns),
            timing: Timing::Measured,
            ..Packet::default()
        };
        self.packets += 1;
        self.queue.push((packet, kernel));
    }

    fn launch_in(
        &mut self,
        parent: Option<u64>,
        kernel: usize,
        not_before: u64,
        microseconds: f64,
    ) {
        self.think(4.0);
        let (start, id) = (self.host_ns, self.id());
        self.think(3.0);
        self.submit(Some(kernel), id, not_before, microseconds);
        self.think(1.0);
        let function = Value::Address(Address(0x7fe0_0000_1000 + 64 * kernel as u64));
        let (grid, block) = (Value::Dim3([16 << kernel, 1, 1]), Value::Dim3([256, 1, 1]));
        self.call(
            0,
            start,
            (id, parent),
            &[function, grid, block, Value::Unsigned(0), Value::Address(STREAM)],
        );
    }

    pub fn launch(&mut self, kernel: usize, microseconds: f64) {
        self.launch_in(None, kernel, 0, microseconds);
    }

    pub fn all_reduce(&mut self, bytes: u64, all_ready: u64, microseconds: f64) {
        let (start, id) = (self.host_ns, self.id());
        self.launch_in(Some(id), COLLECTIVE, all_ready, microseconds);
        self.call(
            5,
            start,
            (id, None),
            &[bytes / 2, bytes, self.job.ranks.into()].map(Value::Unsigned),
        );
    }

    pub fn synchronize(&mut self) {
        let (start, id) = (self.host_ns, self.id());
        self.submit(None, id, 0, 1.0);
        self.host_ns = self.gpu_ns + self.about(5.0);
        self.call(1, start, (id, None), &[Value::Address(STREAM)]);
    }

    pub fn end_step(&mut self, step: u64, records: &mut Vec<Record>) {
        let start = mem::replace(&mut self.step_start, self.host_ns);
        self.range(format!("step {step}"), start);
        records.append(&mut self.host);
        let (runs, polls) = self.sample();
        let runs =
            runs.into_iter().filter(|_| self.job.view != View::Measured).map(Record::QueueSample);
        let packets = self.queue.iter().map(|&(packet, kernel)| self.seen(packet, kernel, &polls));
        // A run of samples may come before its packet, or after.
        match step % 2 {
            0 => records.extend(runs.chain(packets)),
            _ => records.extend(packets.chain(runs)),
        }
        self.queue.clear();
    }

    /// The runs of samples until now, and the times of the polls up to the next one.
    fn sample(&mut self) -> (Vec<QueueSample>, Vec<u64>) {
        let (mut runs, mut polls) = (Vec::<QueueSample>::new(), vec![self.sampled_until]);
        while self.next_sample <= self.host_ns {
            let (start_ns, end_ns) = (self.sampled_until, self.next_sample);
            let packets = self.queue.iter().map(|(packet, _)| packet);
            let mut open =
                packets.filter(|p| p.submit_ns <= Some(end_ns) && p.end_ns > Some(end_ns));
            let index = open.next().map(|packet| packet.index);
            let pending = u64::from(index.is_some()) + open.count() as u64;
            let run = QueueSample {
                owner: self.owner,
                queue: 1,
                start_ns,
                end_ns,
                samples: 1,
                index,
                pending,
            };
            match runs.last_mut() {
                Some(last) if last.index == index => {
                    *last =
                        QueueSample { start_ns: last.start_ns, samples: last.samples + 1, ..run };
                }
                _ => runs.push(run),
            }
            polls.push(end_ns);
            (self.sampled_until, self.next_sample) = (end_ns, end_ns + self.about(SAMPLE_US));
        }
        polls.push(self.next_sample);
        (runs, polls)
    }

    /// A packet as the view shows it.
    fn seen(&self, mut packet: Packet, kernel: Option<usize>, polls: &[u64]) -> Record {
        let has_signal = kernel.is_none_or(|kernel| kernel == COLLECTIVE);
        let poll_after = |time| polls.partition_point(|&poll| Some(poll) < time);
        if self.job.view == View::Polled || (self.job.view == View::Probed && !has_signal) {
            (packet.start_ns, packet.end_ns) =
                (packet.submit_ns, Some(polls[poll_after(packet.end_ns)]));
            (packet.timing, packet.bound_by) = (Timing::Bounded, Some(BoundBy::ReadIndex));
        }
        if self.job.view == View::Polled {
            packet.start_ns = Some(polls[poll_after(packet.submit_ns) - 1]);
            (packet.tid, packet.correlation, packet.stream) = (None, None, None);
            (packet.submit_ns, packet.source) = (None, Source::Poll);
        }
        let Some(kernel) = kernel else {
            return Record::Barrier(Barrier { packet, ..Barrier::default() });
        };
        Record::Dispatch(Dispatch {
            packet,
            kernel: Some(self.kernels[kernel].clone()),
            grid: Some([4096 << kernel, 1, 1]),
            workgroup: Some([256, 1, 1]),
            lds_bytes: Some(0),
            scratch_bytes: Some(0),
        })
    }
}
