//! The process table, on a machine and a clock that the test gives.

use std::collections::{BTreeMap, BTreeSet};

use hsatrace_trace::{gaps::CoverageKind, testing::cases};

use super::*;

/// What the BPF programs send, in order.
enum Control {
    New { pid: u32, number: u32, origin: Origin },
    Exit { pid: u32, number: Option<u32>, time_ns: u64 },
}

#[derive(Default)]
struct Machine {
    random: fastrand::Rng,
    now_ns: u64,
    follows_children: bool,
    /// By pid: the name of the program that it runs, and its number if it is a target.
    running: BTreeMap<u32, (String, Option<u32>)>,
    pids: u32,
    numbers: u32,
    control: VecDeque<Control>,
    /// Opens come by another way than the control events, and so in any order with them.
    opens: VecDeque<u32>,
    opened: BTreeSet<u32>,
    /// By number: the name of each program that has been a target.
    names: BTreeMap<u32, String>,
    /// The programs that are yet to be opened, and the answers that are on their way.
    inspections: Vec<(u32, u32)>,
    answers: Vec<(u32, Option<Process>)>,
    workers: BTreeSet<u32>,
    kept: BTreeSet<u32>,
    /// By `process`: the number of each tracee.
    owners: BTreeMap<u32, u32>,
    table: ProcessTable,
}

impl Machine {
    fn any_pid(&mut self) -> Option<u32> {
        self.random.choice(self.running.keys().copied())
    }

    /// `origin` is `None` for a process that no target has begun.
    fn begin(&mut self, pid: u32, name: String, origin: Option<Origin>) {
        self.numbers += 1;
        let number = origin.map(|_| self.numbers);
        self.names.extend(number.map(|number| (number, name.clone())));
        self.control.extend(origin.map(|origin| Control::New {
            pid,
            number: self.numbers,
            origin,
        }));
        self.running.insert(pid, (name, number));
    }

    fn fork(&mut self, parent: Option<u32>) {
        self.pids += 1;
        let (name, number) =
            parent.map_or((format!("p{}", self.now_ns), None), |it| self.running[&it].clone());
        let parent = number.filter(|_| self.follows_children);
        self.begin(
            self.pids,
            name,
            parent.map(|parent| Origin::Fork { parent, time_ns: self.now_ns }),
        );
    }

    fn exit(&mut self, pid: u32) {
        let number = self.running.remove(&pid).and_then(|it| it.1);
        self.control.push_back(Control::Exit { pid, number, time_ns: self.now_ns });
    }

    fn run_process(&mut self) -> Option<()> {
        let pid = self.any_pid();
        match self.random.u8(..5) {
            0 => self.fork(pid),
            1 => self.exit(pid?),
            // A program that calls exec has closed its GPU.
            2 if !self.opened.contains(&pid?) => {
                let span = Span::at(self.now_ns);
                let origin =
                    self.running[&pid?].1.map(|old| Origin::Exec { old, by_leader: true, span });
                self.begin(pid?, format!("p{}", self.now_ns), origin);
            }
            3 if !self.follows_children => {
                self.opened.insert(pid?);
                self.opens.push_back(pid?);
            }
            _ => self.fork(None),
        }
        Some(())
    }

    fn take_control(&mut self) {
        for event in std::mem::take(&mut self.control) {
            match event {
                Control::New { pid, number, origin } => {
                    self.table.add(pid, number, origin, self.now_ns)
                }
                Control::Exit { pid, number, time_ns } => {
                    if !self.follows_children {
                        let mut exit = AnyExit { pid, time_ns, ..AnyExit::default() };
                        (exit.exit.end.status, exit.exit.name[0]) =
                            (7 << 8, u64::from_le_bytes(*b"gone\0\0\0\0"));
                        self.table.any_exit(exit);
                    }
                    number.inspect(|&number| self.table.exited(number, time_ns, Some(7 << 8)));
                }
            }
        }
    }

    /// As the session does with a pid that it has found.
    fn add(&mut self, pid: u32, origin: Origin) -> u32 {
        self.table.number_of(pid).unwrap_or_else(|| {
            self.numbers += 1;
            let mut number = self.numbers | ADDED_BY_COLLECTOR;
            if let Some((name, its_number)) = self.running.get_mut(&pid) {
                number = *its_number.get_or_insert(number);
                self.names.insert(number, name.clone());
            }
            self.table.add(pid, number, origin, self.now_ns);
            number
        })
    }

    fn run_tracer(&mut self, part: u8) -> Option<()> {
        match part {
            0 => self.take_control(),
            1 => {
                let pid = self.opens.pop_front()?;
                self.take_control();
                let number = self.add(pid, Origin::Found { is_rocm: true });
                self.table.opened(number, self.now_ns);
            }
            2 => {
                let place = self.random.choice(0..self.inspections.len())?;
                let (pid, number) = self.inspections.swap_remove(place);
                let name = self.running.get(&pid).filter(|it| it.1 == Some(number));
                let seen =
                    name.map(|it| Process { command: vec![it.0.clone()], ..Process::default() });
                self.answers.push((number, seen));
            }
            3 => {
                let place = self.random.choice(0..self.answers.len())?;
                match self.answers.swap_remove(place) {
                    (number, None) => self.table.gone(number, self.now_ns),
                    (number, seen) => self.table.described(number, seen),
                }
            }
            _ => {
                self.take_control();
                self.table.settle(self.now_ns, 0);
                for number in self.table.ended(self.now_ns) {
                    self.table.remove(number, self.now_ns)?.end(
                        self.now_ns,
                        &mut |_| None,
                        &mut self.table.out,
                    );
                }
            }
        }
        self.owners
            .extend(self.table.tracees.iter().map(|(&number, it)| (it.owner().process, number)));
        for action in std::mem::take(&mut self.table.actions) {
            match action {
                Action::ReadGpus | Action::ReadFault { .. } => {}
                Action::Inspect { program, .. } => {
                    let Program { pid, number, .. } = *program;
                    self.inspections.push((pid, number));
                    self.workers.insert(pid);
                    assert!(self.kept.insert(number));
                }
                Action::StopWorker { pid } => assert!(self.workers.remove(&pid)),
                Action::Forget { number, .. } => assert!(self.kept.remove(&number)),
            }
        }
        Some(())
    }

    /// Runs at random, with stalls of the tracer, until every process has ended and been dealt with.
    fn run(seed: u64, follows_children: bool) -> Self {
        let (random, table) =
            (fastrand::Rng::with_seed(seed), ProcessTable::new(u32::MAX, 0, !follows_children));
        let mut machine = Self { random, follows_children, table, ..Self::default() };
        machine.fork(None);
        if follows_children {
            machine.add(1, Origin::Earlier);
            [4, 2, 3].into_iter().for_each(|part| _ = machine.run_tracer(part));
        }
        let tracer_share = machine.random.u8(1..9);
        for _ in 0..machine.random.u32(..300) {
            machine.now_ns += machine.random.u64(1..2 * MILLISECOND);
            let part = machine.random.u8(..5);
            if machine.random.u8(..10) < tracer_share {
                machine.run_tracer(part)
            } else {
                machine.run_process()
            };
        }
        while let Some(pid) = machine.any_pid() {
            machine.exit(pid);
        }
        (0..1000).for_each(|round| _ = machine.run_tracer((round % 5) as u8));
        machine.table.expire_opens(machine.now_ns, true);
        assert!(
            machine.table.tracees.is_empty()
                && machine.workers.is_empty()
                && machine.kept.is_empty(),
            "seed {seed}"
        );
        machine
    }

    /// Checks that each program's records lie between its own and its one exit, and name it rightly.
    /// Gives the exits.
    fn exits(&self, seed: u64) -> Vec<&Exit> {
        let (mut open, mut exits) = (BTreeSet::new(), Vec::<&Exit>::new());
        for record in &self.table.out {
            let process = record.owner().unwrap().process;
            match record {
                Record::Process(it) => {
                    assert!(exits.iter().all(|exit| exit.owner.process != process), "seed {seed}");
                    let name = self.owners.get(&process).and_then(|number| self.names.get(number));
                    let is_right = |word: &String| Some(word) == name || word == "gone";
                    assert!(it.command.iter().all(is_right), "seed {seed}: {it:?}");
                    open.insert(process);
                }
                Record::Exit(exit) => {
                    assert!(open.remove(&process), "seed {seed}");
                    assert!(exit.reason == ExitReason::Exec || exit.code == Some(7), "seed {seed}");
                    exits.push(exit);
                }
                _ => assert!(open.contains(&process), "seed {seed}"),
            }
        }
        assert!(open.is_empty(), "seed {seed}");
        exits
    }
}

#[test]
fn property_every_program_of_a_tree_is_recorded_once_and_never_under_another_name() {
    for seed in cases(1000) {
        let machine = Machine::run(seed, true);
        assert_eq!(machine.exits(seed).len(), machine.names.len(), "seed {seed}");
    }
}

#[test]
fn property_every_process_that_opens_a_gpu_is_reported_once_however_brief_it_is() {
    for seed in cases(1000) {
        let machine = Machine::run(seed, false);
        machine.exits(seed);
        let opener = |record: &Record| match record {
            Record::Coverage(it) if CoverageKind::of(it) == CoverageKind::GpuUse => {
                Some(it.owner?.pid)
            }
            _ => None,
        };
        let mut pids: Vec<_> = machine.table.out.iter().filter_map(opener).collect();
        pids.sort_unstable();
        assert_eq!(pids, Vec::from_iter(machine.opened), "seed {seed}");
    }
}

#[test]
fn a_process_that_a_search_found_too_late_is_a_loss_unless_it_was_traced() {
    let mut table = ProcessTable::new(1, 0, false);
    table.add(8, 1, Origin::Earlier, 0);
    table.tracees.get_mut(&1).unwrap().record.libraries.push(Default::default());
    table.exited(1, 0, None);
    table.remove(1, 0);
    for pid in [7, 8] {
        table.add(pid, pid | ADDED_BY_COLLECTOR, Origin::Found { is_rocm: true }, 1);
        table.gone(pid | ADDED_BY_COLLECTOR, 2);
    }
    assert!(
        matches!(&table.out[..], [Record::Loss(it)] if (LossKind::of(it), it.count) == (LossKind::Process, Some(1)))
    );
}

#[test]
fn after_lost_events_the_table_agrees_with_the_targets() {
    let mut table = ProcessTable::new(1, 0, false);
    [7, 8, 9].into_iter().for_each(|pid| table.add(pid, pid, Origin::Earlier, 0));
    table.resynchronize(&[(7, 7), (8, 20), (10, 21)], 0, 1);
    assert_eq!([7, 8, 9, 10].map(|pid| table.number_of(pid)), [Some(7), Some(20), None, Some(21)]);
    assert_eq!(table.live().count(), 3);
}
