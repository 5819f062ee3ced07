//! A process that has loaded a library, and calls into it under breakpoints (`driver.c`).

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufRead, BufReader, Lines, Write},
    os::unix::fs::FileExt,
    process::{Child, ChildStdout, Command, Stdio},
};

use super::{Subject, address_of, all_entries, build};
use crate::sites::{Entry, Function, Library, Live, Register};

/// As a first argument: a pointer to zeros.
pub const ZEROS: u64 = u64::MAX;

pub struct Process {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    memory: File,
    pub load_bias: u64,
}

pub struct Hit {
    pub address: u64,
    registers: Vec<u64>,
}

impl Hit {
    pub fn get(&self, register: Register) -> u64 {
        self.registers[register.number()]
    }
}

/// A call that returned.
pub struct Call {
    pub hits: Vec<Hit>,
    return_slot: u64,
    pub result: u64,
    arguments: Vec<u64>,
}

impl Process {
    /// Starts with a breakpoint for every site of `functions`, and for the doorbells.
    pub fn start(subject: &Subject, functions: &[Function]) -> Self {
        let (_directory, driver) = build("gcc", "driver.c", "-O1 -ldl");
        let mut child = Command::new(driver)
            .arg(&subject.path)
            // Keeps made-up arguments away from a real GPU.
            .envs([("ROCR_VISIBLE_DEVICES", ""), ("HIP_VISIBLE_DEVICES", "-1")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        let load_bias = u64::from_str_radix(&output.next().unwrap().unwrap(), 16).unwrap();
        let memory = File::open(format!("/proc/{}/mem", child.id())).unwrap();
        let mut process = Self { child, output, memory, load_bias };

        let library = subject.library();
        let exits = functions.iter().flat_map(|function| &function.exits);
        let entries = all_entries(&library, functions).into_iter().map(|entry| entry.address);
        let sites = exits.map(|exit| address_of(&library, exit.offset)).chain(entries);
        for site in sites.collect::<BTreeSet<_>>() {
            process.send("site", site, 0);
        }
        process
    }

    pub fn read_word(&self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        self.memory.read_exact_at(&mut word, address).ok().map(|()| u64::from_le_bytes(word))
    }

    pub fn with_live<T>(&self, ask: impl FnOnce(&Live) -> T) -> T {
        ask(&Live { load_bias: self.load_bias, read_word: &|address| self.read_word(address) })
    }

    fn send(&mut self, command: &str, address: u64, argument: u64) {
        let line = format!("{command} {address:x} {argument:x}\n");
        self.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }

    /// Calls an export for its effect on the process.
    pub fn run(&mut self, export: Entry) {
        self.send("run", export.address, ZEROS);
        assert!(self.output.any(|line| line.unwrap() == "done"));
    }

    /// Calls an export in a fork. `None` if it does not return.
    pub fn call(&mut self, export: Entry, argument: u64) -> Option<Call> {
        self.send("call", export.address, argument);
        let (mut hits, mut returned) = (Vec::new(), None);
        loop {
            let line = self.output.next().unwrap().unwrap();
            let mut words = line.split(' ');
            let kind = words.next().unwrap();
            let mut numbers = words.map(|word| u64::from_str_radix(word, 16).unwrap());
            match kind {
                "hit" => {
                    hits.push(Hit {
                        address: numbers.next().unwrap(),
                        registers: numbers.collect(),
                    });
                }
                "returned" => returned = Some(numbers.collect::<Vec<_>>()),
                "done" => break,
                _ => {}
            }
        }
        returned.map(|r| Call { hits, return_slot: r[0], result: r[1], arguments: r[2..].to_vec() })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.child.wait().unwrap();
    }
}

impl Call {
    /// Applies the kernel side's rules to the hits, and expects one entry and one exit of
    /// `functions[called]`, with the caller's arguments and the bits of `mask` in the result.
    /// A forwarding export may use the registers past its `arity` for its own ends.
    pub fn check(
        &self,
        library: &Library,
        functions: &[Function],
        called: usize,
        arity: usize,
        mask: u64,
    ) {
        use Register::{R8, R9, RCX, RDI, RDX, RSI, RSP};
        let function = &functions[called];
        let name = &function.symbols[0];
        let (mut entries, mut exits, mut previous) = (Vec::new(), Vec::new(), None);
        for hit in &self.hits {
            let entered = functions.iter().position(|function| {
                function.entry.address == hit.address
                    && hit.get(RSP) + u64::from(function.entry.depth) == self.return_slot
            });
            if let Some(entered) = entered {
                if previous.is_none_or(|outer| !functions[entered].reached_by.contains(&outer)) {
                    entries.push(entered);
                    // A forwarding export widens its narrow arguments.
                    let bits = if function.sees_internal_calls { 0xff } else { u64::MAX };
                    for (register, sent) in
                        [RDI, RSI, RDX, RCX, R8, R9].iter().zip(&self.arguments).take(arity)
                    {
                        assert_eq!(hit.get(*register) & bits, sent & bits, "{name}: {register:?}");
                    }
                }
                previous = Some(entered);
            }
            let offset = library.image.offset(hit.address).unwrap();
            let exit = functions.iter().flat_map(|f| &f.exits).find(|exit| exit.offset == offset);
            if let Some(exit) = exit
                && hit.get(exit.base).wrapping_add_signed(exit.displacement.into())
                    == self.return_slot
            {
                assert_eq!(entries, [called], "{name}: an exit before the entry");
                exits.push((function.exits.contains(exit), hit.get(exit.result) & mask));
            }
        }
        assert_eq!(entries, [called], "{name}");
        if !function.exits.is_empty() {
            assert_eq!(exits, [(true, self.result & mask)], "{name}");
        }
    }
}
