//! Chooses each export's entry and exits, so that every call is seen once, under its own name.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Entry, Function, Live,
    code::{Body, Code, TOO_COMPLEX},
    entry,
    exits::Exits,
    tables::{self, Forwards},
};

const SINGLE_STEPPED: &str = "it has no emulated instruction with the arguments intact";
const SHARED: &str = "another function has the same API table target";
const REACHED_UNSEEN: &str = "a function that is not traced jumps to its API table target";

pub(super) fn find(
    code: &Code,
    wanted: &dyn Fn(&str) -> bool,
    live: Option<&Live>,
) -> Vec<Function> {
    let exports = &code.image.exports;
    let is_wanted = |names: &Vec<&str>| names.iter().any(|name| wanted(name));
    let chosen: BTreeSet<_> = exports.iter().filter(|e| is_wanted(e.1)).map(|e| *e.0).collect();
    if chosen.is_empty() {
        return Vec::new();
    }
    let forwards = tables::forwards(code, live);
    let bodies: Vec<_> =
        chosen.iter().map(|&export| (export, code.body(export, &forwards))).collect();
    let mut exits = Exits::new(code, bodies.iter().map(|(_, body)| body));
    let mut targets = Targets::new(code, &forwards, &chosen);

    let mut functions = Vec::<Function>::new();
    // By export, the functions that are entered at their targets.
    let mut at_targets = BTreeMap::<u64, usize>::new();
    // For each fragment, the function whose entry lies in it, and the functions that run it.
    let (mut entered, mut run_by) = (Vec::new(), BTreeMap::<u64, Vec<usize>>::new());
    for (export, body) in &bodies {
        let Some(at_export) = entry::cheapest(code, *export, body) else { continue };
        let forward = forwards.get(export);
        let is_hooked = forward.is_some_and(|forward| forward.is_hooked);
        // At the target, a call is seen whole even if a tool hooks the table, now or later.
        let behind = targets.entry(*export, body, is_hooked);
        let (start, entry) = behind.unwrap_or((*export, at_export));
        let slot = match forward {
            Some(_) if is_hooked && behind.is_err() => Err(tables::HOOKED),
            _ => forward.map(|forward| forward.slot).transpose(),
        };
        let names = exports[export].iter().map(|&name| name.to_owned());
        if let Some(twin) = targets.twin(*export).and_then(|twin| at_targets.get(&twin)) {
            functions[*twin].symbols.extend(names);
            continue;
        }
        if behind.is_ok() {
            at_targets.insert(*export, functions.len());
        }
        let exits = slot.and_then(|_| exits.of(body));
        for fragment in &body.fragments {
            run_by.entry(fragment.range.start).or_default().push(functions.len());
        }
        entered.push(start);
        let why_stepped = (!entry.emulated).then(|| behind.err().unwrap_or(SINGLE_STEPPED));
        functions.push(Function {
            symbols: names.collect(),
            entry,
            at_export,
            slot: slot.ok().flatten(),
            fallback: exits.as_ref().err().copied().or(why_stepped),
            exits: exits.unwrap_or_default(),
            sees_internal_calls: start != *export,
            is_hooked,
            reached_by: Vec::new(),
        });
    }
    for (index, (function, start)) in functions.iter_mut().zip(entered).enumerate() {
        function.symbols.sort_unstable();
        function.symbols.dedup();
        function.reached_by = run_by.remove(&start).unwrap_or_default();
        function.reached_by.retain(|&other| other != index);
    }
    functions
}

/// Hands out API table targets as entries, each to one export at most.
struct Targets<'a> {
    code: &'a Code<'a>,
    forwards: &'a Forwards,
    chosen: &'a BTreeSet<u64>,
    /// The export that may enter at each target.
    owners: BTreeMap<u64, u64>,
    /// The fragments that exports run which are not traced. Worked out on first use.
    run_unseen: Option<BTreeSet<u64>>,
}

impl<'a> Targets<'a> {
    fn new(code: &'a Code<'a>, forwards: &'a Forwards, chosen: &'a BTreeSet<u64>) -> Self {
        // Silent signal stores share the ordinary stores' targets, and are much the rarer.
        let is_silent = |export| code.image.exports[export].iter().any(|n| n.contains("silent"));
        let (silent, ordinary): (Vec<_>, Vec<_>) = forwards.iter().partition(|f| is_silent(f.0));
        let mut owners = BTreeMap::new();
        for (&export, forward) in ordinary.into_iter().chain(silent) {
            if let Ok(slot) = forward.slot {
                owners.entry(slot.target).or_insert(export);
            }
        }
        Self { code, forwards, chosen, owners, run_unseen: None }
    }

    /// The export that owns this one's target, if both jump through one slot, as a function's C
    /// and C++ names do.
    fn twin(&self, export: u64) -> Option<u64> {
        let slot = self.forwards.get(&export).filter(|it| it.keeps_arguments)?.slot.ok()?;
        let owner = self.owners[&slot.target];
        (owner != export && self.forwards[&owner].slot == Ok(slot)).then_some(owner)
    }

    /// The export's target, and an entry in it. That is emulated, unless there is no other way.
    fn entry(
        &mut self,
        export: u64,
        body: &Body,
        is_hooked: bool,
    ) -> Result<(u64, Entry), &'static str> {
        let exports = &self.code.image.exports;
        let forward = self.forwards.get(&export).filter(|forward| forward.keeps_arguments);
        let target = forward.ok_or(SINGLE_STEPPED)?.slot?.target;
        if self.owners[&target] != export || exports.contains_key(&target) {
            return Err(SHARED);
        }
        let emulated = entry::emulated(self.code, target, body, &entry::ARGUMENTS);
        let stepped = || entry::first(self.code.image, target).filter(|_| is_hooked);
        let entry = emulated.or_else(stepped).ok_or(SINGLE_STEPPED)?;
        let run_unseen = self.run_unseen.get_or_insert_with(|| {
            let unseen = exports.keys().filter(|export| !self.chosen.contains(export));
            let fragments =
                unseen.flat_map(|&export| self.code.body(export, self.forwards).fragments);
            fragments.map(|fragment| fragment.range.start).collect()
        });
        self.code.spend(1).ok_or(TOO_COMPLEX)?;
        if run_unseen.contains(&target) { Err(REACHED_UNSEEN) } else { Ok((target, entry)) }
    }
}
