//! Compares sites with an independent disassembler.

use std::{
    collections::{HashMap, HashSet},
    process::Command,
};

use super::{Subject, address_of, all_entries};

/// Each site starts an instruction of the kind claimed, and has one meaning.
pub fn check_sites(subject: &Subject) {
    let output = Command::new("objdump").args(["-d", "-w", "-Mintel"]).arg(&subject.path).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let listing: HashMap<_, _> = text.lines().filter_map(parse_line).collect();
    let check = |offset: u64, address: u64, emulated: bool| {
        let Some(&(bytes, text)) = listing.get(&address) else {
            panic!("{address:#x} is inside an instruction");
        };
        assert!(bytes.starts_with(&format!("{:02x}", subject.bytes[offset as usize])), "{text}");
        assert_eq!(emulated, is_emulated(text), "{address:#x}: {text}");
        text
    };

    let (library, functions) = (subject.library(), subject.functions());
    assert!(!functions.is_empty());
    for entry in all_entries(&library, &functions) {
        check(entry.offset, entry.address, entry.emulated);
    }
    let entries: HashSet<_> = functions.iter().map(|function| function.entry.offset).collect();
    assert_eq!(entries.len(), functions.len());
    let mut meanings = HashMap::new();
    for exit in functions.iter().flat_map(|function| &function.exits) {
        let text = check(exit.offset, address_of(&library, exit.offset), exit.emulated);
        assert!(text.starts_with(if exit.emulated { "j" } else { "ret" }), "{text}");
        assert_eq!(*meanings.entry(exit.offset).or_insert(exit), exit);
    }
}

fn parse_line(line: &str) -> Option<(u64, (&str, &str))> {
    let (address, rest) = line.split_once(":\t")?;
    Some((u64::from_str_radix(address.trim(), 16).ok()?, rest.split_once('\t')?))
}

fn is_emulated(text: &str) -> bool {
    let words: Vec<_> = text.trim_start_matches("addr32 ").split_whitespace().collect();
    match words[..] {
        ["nop"] => true,
        ["push", operand] => operand.starts_with('r'),
        [branch, to, ..] if branch == "call" || branch.starts_with('j') => {
            u64::from_str_radix(to, 16).is_ok()
        }
        _ => false,
    }
}
