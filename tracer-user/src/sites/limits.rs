//! What a library's sites cannot record. `doctor` and a recording say it in the same words.

use super::{Function, Library, tables};
use crate::catalog::{self, Family, Role};

/// How many functions a sentence names.
const NAMED: usize = 3;

/// One way in which records will be poorer.
#[derive(Debug, PartialEq, Eq)]
pub struct Limit {
    /// The name of `doctor`'s check.
    pub check: &'static str,
    pub detail: String,
}

impl Library<'_> {
    /// The limits of probing these of a family's functions.
    pub fn limits(&self, family: Family, functions: &[Function]) -> Vec<Limit> {
        let spec = |function: &Function| catalog::function(family, &function.symbols);
        // Every library has a few exports that leave by a jump to another, and matter little.
        let endless: Vec<_> = functions.iter().filter(|it| it.exits.is_empty()).collect();
        let is_most = endless.len() * 2 > functions.len();
        let is_hooks_doing = |function: &Function| function.fallback == Some(tables::HOOKED);
        let matters = |function: &&Function| {
            let role = spec(function).role;
            role.needs_exit() && (is_most || is_hooks_doing(function) || role != Role::Plain)
        };
        let (hooked, unsure): (Vec<_>, Vec<_>) =
            endless.into_iter().filter(matters).partition(|function| is_hooks_doing(function));

        let mut limits = Vec::new();
        let by_hook = ", since a tool has hooked them";
        for (check, functions, cause) in [("sites", unsure, ""), ("api-table", hooked, by_hook)] {
            let name = |function: &Function| spec(function).function.name.clone();
            let mut names: Vec<_> = functions.into_iter().map(name).collect();
            names.sort_unstable();
            names.dedup();
            let more = match names.len().saturating_sub(NAMED) {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            names.truncate(NAMED);
            let detail =
                format!("calls of {}{more} have no end or result{cause}", names.join(", "));
            limits.extend((!names.is_empty()).then_some(Limit { check, detail }));
        }
        if family == Family::Rccl && !functions.is_empty() && self.rank_offset().is_none() {
            let detail =
                "collectives on a communicator from before the attach have no rank or size";
            limits.push(Limit { check: "communicators", detail: detail.into() });
        }
        limits
    }

    /// The limits of probing ROCr's dispatches.
    pub fn dispatch_limits(&self) -> impl Iterator<Item = Limit> {
        let limit = |check, detail: &str| Limit { check, detail: detail.into() };
        let costly = "ROCr's doorbell function is not found, so every signal store is probed, \
                      which costs more";
        let unnamed = "the kernels of code that is soon unloaded may have no names";
        let doorbell = self.doorbells().is_empty().then(|| limit("doorbell", costly));
        let loader = self.loader_hook().is_none().then(|| limit("loader-hook", unnamed));
        doorbell.into_iter().chain(loader)
    }
}
