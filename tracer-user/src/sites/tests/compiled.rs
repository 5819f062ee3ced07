//! `runtime.cpp`, as different compilers and flags shape it.

use super::{Subject, index_of, listing::check_sites, named, process::Process};
use crate::sites::{Live, Register};

const BUILDS: [&str; 9] = [
    "-O2",
    "-O3",
    "-O2 -fcf-protection=full",
    "-O2 -fstack-protector-all",
    "-O3 -fcf-protection=full -fstack-protector-all -fno-omit-frame-pointer -fno-plt",
    "-O2 -fno-rtti -Wl,-Bsymbolic -Wl,-z,noseparate-code",
    "-O2 -Wl,-z,pack-relative-relocs",
    "-Os -fstack-protector-strong",
    "-O0 -fstack-protector-all",
];

/// Each wanted build by each compiler, with its flags.
fn builds(wanted: fn(&&str) -> bool) -> impl Iterator<Item = (&'static str, Subject)> {
    let by_both = |flags| Subject::compile_both(flags).map(move |subject| (flags, subject));
    BUILDS.into_iter().filter(wanted).flat_map(by_both)
}

#[test]
fn each_call_gives_one_entry_and_one_exit_in_every_build() {
    for (flags, subject) in builds(|_| true) {
        let (library, functions) = (subject.library(), subject.functions());
        if !flags.contains("-O0") {
            assert!(named(&functions, "table_store").slot.is_some());
            assert!(named(&functions, "lazy_create").slot.is_some());
            let guarded = named(&functions, "guarded_create");
            assert!(guarded.sees_internal_calls && !guarded.exits.is_empty(), "{guarded:x?}");
        }
        for symbol in ["plain", "leaf", "splits", "catches", "to_export", "table_create"] {
            assert!(!named(&functions, symbol).exits.is_empty(), "{symbol}");
        }
        check_sites(&subject);
        let mut process = Process::start(&subject, &functions);
        for (index, function) in functions.iter().enumerate() {
            let takes_one = function.slot.is_some() && function.symbols != ["guarded_create"];
            let arity = if takes_one { 1 } else { 6 };
            for argument in 0..7 {
                let export = library.export(&function.symbols[0]).unwrap();
                process.call(export, argument).unwrap().check(
                    &library,
                    &functions,
                    index,
                    arity,
                    u64::MAX,
                );
            }
        }
    }
}

#[test]
fn each_ring_hits_one_doorbell_in_every_optimised_build() {
    for (flags, subject) in builds(|flags| !flags.contains("-O0")) {
        let library = subject.library();
        let (doorbells, mut process) = (library.doorbells(), Process::start(&subject, &[]));
        for how in 0..2 {
            let call = process.call(library.export("ring").unwrap(), how).unwrap();
            let rings = call.hits.iter().map(|hit| {
                let doorbell = doorbells.iter().find(|site| site.entry.address == hit.address);
                let signal =
                    hit.get(Register::RDI).wrapping_add_signed(doorbell.unwrap().signal_at);
                (signal, hit.get(Register::RSI))
            });
            assert_eq!(rings.collect::<Vec<_>>(), [(call.result, 40 + how)], "{flags}");
        }
    }
}

#[test]
fn entries_pass_endbr64_and_exits_use_the_stack_check() {
    for subject in Subject::compile_both("-O2 -fcf-protection=full -fstack-protector-all") {
        let functions = subject.functions();
        let (plain, export) =
            (named(&functions, "plain"), subject.library().export("plain").unwrap());
        assert_eq!(plain.symbols, ["plain", "plain_alias"]);
        assert!(!export.emulated && plain.entry.emulated && plain.entry.address > export.address);
        assert!(matches!(plain.exits[..], [exit] if exit.emulated && exit.displacement > 0));
        assert_eq!(plain.fallback, None);
    }
}

#[test]
fn unsure_code_is_entry_only_with_a_reason() {
    for subject in Subject::compile_both("-O2") {
        let functions = subject.functions();
        for (symbol, reason) in [
            ("to_import", "another library"),
            ("to_pointer", "indirect jump"),
            ("holds_data", "cannot be decoded"),
            ("overlaps", "cannot be decoded"),
            ("no_unwind_entry", "no unwind entry"),
        ] {
            let function = named(&functions, symbol);
            assert!(
                function.exits.is_empty() && function.fallback.unwrap().contains(reason),
                "{symbol}"
            );
            assert_eq!(function.entry, function.at_export);
        }
        assert!(!named(&functions, "switches").exits.is_empty());
    }
}

#[test]
fn a_target_is_an_entry_only_if_all_who_reach_it_are_traced() {
    for subject in Subject::compile_both("-O2") {
        let all = subject.functions();
        for (symbol, other) in
            [("table_store", "table_silent_store"), ("table_amd_create", "table_create")]
        {
            assert!(named(&all, symbol).sees_internal_calls);
            assert_eq!(named(&all, symbol).reached_by, [index_of(&all, other)]);
            let alone = subject.library().functions(&|name| name == symbol, None);
            assert!(
                matches!(&alone[..], [only] if only.entry == only.at_export && only.fallback.is_some())
            );
        }
        assert_eq!(named(&all, "plain").reached_by, [index_of(&all, "to_export")]);
    }
}

#[test]
fn a_hooked_slot_leads_to_the_original_and_a_changed_one_to_the_export() {
    for subject in Subject::compile_both("-O2") {
        let (functions, process) = (subject.functions(), Process::start(&subject, &[]));
        let slot = named(&functions, "table_create").slot.unwrap();
        let unfilled = named(&functions, "lazy_create").slot.unwrap();
        assert!(process.with_live(|live| slot.holds(live) && unfilled.holds(live)));

        let load_bias = process.load_bias;
        let word = process.read_word(load_bias + slot.table_pointer).unwrap() + slot.offset;
        let elsewhere_inside = load_bias + unfilled.target;
        let original = named(&functions, "table_create");
        for hook in [Some(0x1000), Some(elsewhere_inside), None] {
            let read_word = &|at| if at == word { hook } else { process.read_word(at) };
            let live = Live { load_bias, read_word };
            assert!(!slot.holds(&live));
            let functions = subject.library().functions(&|_| true, Some(&live));
            let hooked = named(&functions, "table_create");
            if hook == Some(0x1000) {
                assert!(hooked.is_hooked && hooked.sees_internal_calls);
                assert_eq!((hooked.entry, &hooked.exits), (original.entry, &original.exits));
            } else {
                assert_eq!(
                    (hooked.entry, hooked.slot, hooked.exits.len()),
                    (hooked.at_export, None, 0)
                );
                assert!(hooked.fallback.unwrap().contains("profiler"));
            }
        }
    }
}

#[test]
fn a_getter_tells_its_field_only_if_it_gives_just_that() {
    for flags in BUILDS.iter().filter(|flags| !flags.contains("-O0")) {
        for subject in Subject::compile_both(&format!("{flags} -DGETTERS")) {
            let getters = ["get_rank", "get_size", "get_either", "get_last", "plain"];
            let fields = getters.map(|getter| subject.library().field_of(getter));
            assert_eq!(fields, [Some(72000), Some(72004), None, None, None]);
        }
    }
}

#[test]
fn the_live_table_answers_where_the_code_does_not() {
    for subject in Subject::compile_both("-O2 -DFILL_INDIRECTLY") {
        assert_eq!(named(&subject.functions(), "table_store").slot, None);
        let process = Process::start(&subject, &[]);
        let functions =
            process.with_live(|live| subject.library().functions(&|_| true, Some(live)));
        let store = named(&functions, "table_store");
        assert!(store.sees_internal_calls && store.entry.emulated && !store.exits.is_empty());
    }
}
