//! A process that loads, launches and unloads code as ROCr does, between any two reads of it.

use std::{cell::RefCell, collections::BTreeMap};

use tracer_common::{
    aql::{LinkNode, Packet, QueueHead},
    wire::PacketEvent,
};

use crate::{
    correlate::MILLISECOND,
    process::{
        Memory,
        code::{CodeImage, CodeObject, KernelSymbol},
        queues::Found,
    },
};

pub const USER_QUEUE: usize = 1;
const PM4_QUEUE: usize = 0;
const RING: u64 = 16;
/// Where things are in its memory.
pub const LOADER: u64 = 64;
const QUEUES: u64 = 4096;
const NODES: u64 = 4 * 4096;
const MAX_OBJECTS: u64 = 512;
const CODE: u64 = 1 << 20;
const PAGE: u64 = 4096;
const KERNEL: u64 = 64;

#[derive(Clone, Copy, Default)]
pub struct Behaviour {
    pub is_probed: bool,
    pub unloads: bool,
    /// Whether the tracer stalls, loses doorbells, and may see the process killed.
    pub stalls: bool,
}

pub enum Probed {
    Load { time_ns: u64, base: u64 },
    Packet(PacketEvent),
    Lost { time_ns: u64 },
}

/// Its name decides its size, so objects of two sizes overlap in several ways.
#[derive(Clone, Copy)]
struct Object {
    base: u64,
    name: u64,
    node: u64,
}

impl Object {
    fn end(self) -> u64 {
        self.base + PAGE * (1 + self.name % 2)
    }
}

#[derive(Default)]
pub struct Process {
    pub behaviour: Behaviour,
    random: fastrand::Rng,
    memory: Vec<u8>,
    now_ns: u64,
    /// How many chances to load or unload are passed over for each that is taken.
    calm: u8,
    is_resting: bool,
    pub has_exited: bool,
    /// In the order of the loader's list, and the one whose load is under way.
    objects: Vec<Object>,
    loading: Option<Object>,
    /// By index: the base of each packet of the user's queue that has not retired.
    waiting: BTreeMap<u64, u64>,
    /// By index: the name of each packet's kernel.
    pub launched: Vec<u64>,
    pub probed: Vec<Probed>,
    pub last_unload_ns: u64,
    pub reads: u64,
}

impl Process {
    pub fn new(seed: u64, behaviour: Behaviour) -> Self {
        let (random, memory) =
            (fastrand::Rng::with_seed(!seed), vec![0; (NODES + 32 * MAX_OBJECTS) as usize]);
        let mut process =
            Self { behaviour, random, memory, now_ns: 5000 * MILLISECOND, ..Self::default() };
        process.calm = [0, 3, 15][process.random.usize(..3)];
        for id in [PM4_QUEUE, USER_QUEUE] {
            let mut head: QueueHead = bytemuck::Zeroable::zeroed();
            (head.id, head.ring, head.size) = (id as u64, descriptor(id) + 1024, RING as u32);
            process.write(descriptor(id), head);
            process.write(descriptor(id) + QueueHead::READ_INDEX + 8, QueueHead::READ_INDEX as u32);
            (0..RING).for_each(|index| process.write(head.slot(index), 1u16));
        }
        process
    }

    fn write(&mut self, address: u64, value: impl bytemuck::Pod) {
        self.memory[address as usize..][..size_of_val(&value)]
            .copy_from_slice(bytemuck::bytes_of(&value));
    }

    pub fn queues(&self) -> [Found; 2] {
        let head = |id| self.memory.read(descriptor(id)).unwrap();
        [PM4_QUEUE, USER_QUEUE].map(|id| Found {
            address: descriptor(id),
            head: head(id),
            gpu_id: 1,
            doorbell: 0,
        })
    }

    /// No load takes this long.
    pub fn pass(&mut self, time_ns: u64) {
        self.finish_load();
        self.now_ns += time_ns;
    }

    /// Finishes its work, and does no more.
    pub fn rest(&mut self) {
        self.is_resting = true;
        self.finish_load();
        while !self.waiting.is_empty() {
            self.retire(USER_QUEUE);
        }
    }

    pub fn step(&mut self) {
        self.now_ns += self.random.u64(1000..100_000);
        match self.random.u8(..12) {
            _ if self.is_resting || self.has_exited => {}
            0 if self.objects.len() as u64 == MAX_OBJECTS => {}
            0 if self.loading.is_none() && self.random.u8(..=self.calm) == 0 => self.begin_load(),
            0..3 => self.finish_load(),
            3 if self.behaviour.unloads
                && self.random.u8(..=self.calm) == 0
                && self.objects.len() > self.random.usize(..4) =>
            {
                self.unload()
            }
            3..8 if !self.objects.is_empty() && self.waiting.len() < RING as usize => {
                let newest = self.objects.len() - 1;
                let object = self.objects
                    [if self.random.bool() { newest } else { self.random.usize(..=newest) }];
                self.waiting.insert(self.launched.len() as u64, object.base);
                self.launched.push(object.name);
                let mut packet = Packet::default();
                (packet.header, packet.kernel_object, packet.workgroup, packet.grid) =
                    (2, object.base + KERNEL, [1; 3], [1; 3]);
                self.send(USER_QUEUE, packet);
            }
            _ if !self.waiting.is_empty() => self.retire(USER_QUEUE),
            _ => {}
        }
    }

    fn send(&mut self, id: usize, packet: Packet) {
        let head = self.queues()[id].head;
        self.write(head.slot(head.write_index), packet);
        self.write(descriptor(id) + QueueHead::WRITE_INDEX, head.write_index + 1);
        let (index, time_ns) = (head.write_index, self.now_ns);
        let mut event = PacketEvent {
            queue: id as u64,
            index,
            write_index: index + 1,
            read_index: head.read_index,
            packet,
            ..Default::default()
        };
        (event.header.time_ns, event.header.flags) =
            (time_ns, PacketEvent::OWN | PacketEvent::WALKED);
        let is_lost = self.behaviour.stalls && self.random.u8(..10) == 0;
        let probed = if is_lost { Probed::Lost { time_ns } } else { Probed::Packet(event) };
        self.probed.extend(self.behaviour.is_probed.then_some(probed));
    }

    fn retire(&mut self, id: usize) {
        let head = self.queues()[id].head;
        self.write(head.slot(head.read_index), 1u16);
        self.write(descriptor(id) + QueueHead::READ_INDEX, head.read_index + 1);
        self.waiting.retain(|&index, _| id == PM4_QUEUE || index != head.read_index);
    }

    /// The lowest free address and node are taken, so a new object often has an old one's entry.
    fn begin_load(&mut self) {
        let mut new = Object { base: CODE, name: self.random.u64(..6), node: NODES };
        while let Some(old) =
            self.objects.iter().find(|old| old.base < new.end() && new.base < old.end())
        {
            new.base = old.end();
        }
        while self.objects.iter().any(|old| old.node == new.node) {
            new.node += 32;
        }
        self.loading = Some(new);
        let mut packet = Packet::default();
        packet.format = 1;
        self.send(PM4_QUEUE, packet);
        self.retire(PM4_QUEUE);
    }

    fn finish_load(&mut self) {
        let Some(new) = self.loading.take() else { return };
        self.objects.push(new);
        self.link();
        self.now_ns += 1;
        self.probed.extend(
            self.behaviour
                .is_probed
                .then_some(Probed::Load { time_ns: self.now_ns, base: new.base }),
        );
    }

    pub fn load_at_once(&mut self) {
        self.begin_load();
        self.finish_load();
    }

    fn unload(&mut self) {
        let place = self.random.usize(..self.objects.len());
        if !self.waiting.values().any(|&base| base == self.objects[place].base) {
            let gone = self.objects.remove(place);
            self.write(gone.node, LinkNode::default());
            self.link();
            self.last_unload_ns = self.now_ns;
        }
    }

    fn link(&mut self) {
        let mut next = 0;
        for object in self.objects.clone().into_iter().rev() {
            self.write(object.node, [object.base, 0, 0, next]);
            next = object.node;
        }
        self.write(LOADER + 8, next);
    }
}

fn descriptor(id: usize) -> u64 {
    QUEUES * (1 + id as u64)
}

/// A process that may take some steps before each read of it.
pub struct Racing(pub RefCell<Process>);

impl Racing {
    fn race(&self) -> Option<std::cell::RefMut<'_, Process>> {
        let mut process = self.0.borrow_mut();
        let steps = if process.random.u8(..12) == 0 { process.random.u32(..20) } else { 0 };
        (0..steps).for_each(|_| process.step());
        process.reads += 1;
        Some(process).filter(|process| !process.has_exited)
    }

    pub fn now_ns(&self) -> u64 {
        let mut process = self.0.borrow_mut();
        process.now_ns += 100;
        process.now_ns
    }

    pub fn object_at(&self, base: u64) -> Option<CodeObject> {
        let process = self.race()?;
        let object = *process.objects.iter().chain(&process.loading).find(|it| it.base == base)?;
        let kernels = vec![KernelSymbol {
            offset: KERNEL,
            symbol: format!("_Z2k{}v", object.name),
            descriptor: None,
        }];
        let image =
            CodeImage { bytes: object.end() - base, kernels, fingerprint: object.name, hash: None };
        Some(CodeObject { base, uri: None, image })
    }
}

impl Memory for Racing {
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.race()?.memory.read_into(address, buffer)
    }
}
