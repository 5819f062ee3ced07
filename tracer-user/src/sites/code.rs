//! Decodes functions on demand, each once, within a budget.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::{fragment::Fragment, image::Image, relocations::Pointer, tables::Forwards};

/// The work that one question may take, in units of about one decoded byte. HIP has 4 MB of
/// code in all.
const BUDGET: u64 = 64 << 20;
/// What it costs to analyse one instruction.
pub(super) const STEP: u64 = 16;
const MAX_FRAGMENTS_PER_BODY: usize = 64;

const NEVER_RETURN: [&str; 5] =
    ["__stack_chk_fail", "abort", "_Unwind_Resume", "__cxa_throw", "__cxa_rethrow"];

const UNDECODABLE: &str = "its code has no unwind entry, or cannot be decoded for certain";
pub(super) const TOO_COMPLEX: &str = "its code is too large to analyse";
const INDIRECT: &str = "it leaves by an indirect jump";
const EXTERNAL: &str = "it leaves by a jump into another library";

/// Where a call or a jump goes, seen through the PLT and the GOT.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Destination<'a> {
    Local(u64),
    Import(&'a str),
    Unknown,
}

/// All the code that can run between a call and its return without a further call.
#[derive(Default)]
pub(super) struct Body {
    pub fragments: Vec<Rc<Fragment>>,
    /// Why there may be more than `fragments`.
    pub gap: Option<&'static str>,
}

pub(super) struct Code<'a> {
    pub image: &'a Image<'a>,
    fragments: RefCell<BTreeMap<u64, Option<Rc<Fragment>>>>,
    budget: Cell<u64>,
}

impl<'a> Code<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        Self { image, fragments: RefCell::default(), budget: Cell::new(BUDGET) }
    }

    /// Takes from the budget; `None` once it has run out.
    pub fn spend(&self, work: u64) -> Option<()> {
        let left = self.budget.get().checked_sub(work);
        self.budget.set(left.unwrap_or(0));
        left.map(drop)
    }

    /// The fragment in which an instruction starts at this address.
    pub fn fragment(&self, address: u64) -> Option<Rc<Fragment>> {
        self.spend(STEP)?;
        let mut fragments = self.fragments.borrow_mut();
        let cached = fragments.range(..=address).next_back().and_then(|(_, known)| known.clone());
        let fragment = cached.filter(|known| known.range.contains(&address)).or_else(|| {
            let range = self.image.fragment_around(address)?;
            let entry = fragments.entry(range.start);
            entry.or_insert_with(|| Fragment::decode(self, range).map(Rc::new)).clone()
        })?;
        fragment.starts_instruction(address).then_some(fragment)
    }

    /// Follows jumps into cold parts and tail calls, and from any of `forwards` to its target.
    pub fn body(&self, start: u64, forwards: &Forwards) -> Body {
        let (mut body, mut pending) = (Body::default(), vec![start]);
        while let Some(address) = pending.pop() {
            let Some(fragment) = self.fragment(address) else {
                body.gap = Some(if self.budget.get() == 0 { TOO_COMPLEX } else { UNDECODABLE });
                continue;
            };
            if body.fragments.iter().any(|known| Rc::ptr_eq(known, &fragment)) {
                continue;
            }
            let jumps = fragment.outward_jumps.len() + fragment.indirect_jumps.len();
            if body.fragments.len() == MAX_FRAGMENTS_PER_BODY
                || self.spend(jumps as u64 * STEP).is_none()
            {
                body.gap = Some(TOO_COMPLEX);
                break;
            }
            let direct = fragment.outward_jumps.iter().map(|jump| self.through_plt(jump.to));
            let indirect = fragment.indirect_jumps.iter().map(|&at| {
                let through_got = || Some(self.destination(&self.image.instruction(at)?));
                let slot = forwards.get(&address).and_then(|forward| forward.slot.ok());
                let forwarded = slot.map(|slot| Destination::Local(slot.target));
                forwarded.or_else(through_got).unwrap_or(Destination::Unknown)
            });
            for destination in direct.chain(indirect) {
                match destination {
                    Destination::Local(to) => pending.push(to),
                    Destination::Import(_) => body.gap = Some(EXTERNAL),
                    Destination::Unknown => body.gap = Some(INDIRECT),
                }
            }
            body.fragments.push(fragment);
        }
        body
    }

    pub fn destination(&self, branch: &Instruction) -> Destination<'a> {
        match branch.flow_control() {
            FlowControl::IndirectBranch | FlowControl::IndirectCall => {
                self.through_got(branch).unwrap_or(Destination::Unknown)
            }
            _ => self.through_plt(branch.near_branch_target()),
        }
    }

    fn through_plt(&self, address: u64) -> Destination<'a> {
        let mut code = self.image.instructions(address).take(2);
        let first = code.find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64);
        let is_export = self.image.exports.contains_key(&address);
        let jump = first.filter(|jump| jump.is_jmp_near_indirect() && !is_export);
        jump.and_then(|jump| self.through_got(&jump)).unwrap_or(Destination::Local(address))
    }

    fn through_got(&self, branch: &Instruction) -> Option<Destination<'a>> {
        let word = branch.is_ip_rel_memory_operand().then(|| branch.ip_rel_memory_address())?;
        let relocations = &self.image.relocations;
        if let Some(address) = relocations.constant(word) {
            return Some(Destination::Local(address));
        }
        let Pointer { symbol, .. } = relocations.at(word)?;
        Some(Destination::Import(self.image.symbols.get((*symbol)?)?.name))
    }

    /// Whether this is a call after which the next instruction does not run.
    pub fn never_returns(&self, instruction: &Instruction) -> bool {
        matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall)
            && NEVER_RETURN.map(Destination::Import).contains(&self.destination(instruction))
    }

    /// Whether this is a call of another library's function `name`.
    pub fn calls_import(&self, call: &Instruction, name: &str) -> bool {
        (call.is_call_near() || call.is_call_near_indirect())
            && self.destination(call) == Destination::Import(name)
    }

    /// Whether the code here ends the process because the stack protector's check failed.
    pub fn fails_stack_check(&self, address: u64) -> bool {
        // A function that saves its registers late saves up to six here.
        let mut code = self.image.instructions(address).take(8);
        let branch = code.find(|instruction| instruction.flow_control() != FlowControl::Next);
        branch.is_some_and(|call| self.calls_import(&call, "__stack_chk_fail"))
    }
}
