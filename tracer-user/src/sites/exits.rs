//! Finds the sites of which exactly one fires when a function returns.
//!
//! A `ret` always serves, but is single-stepped. So walk back from it along every path, through
//! the epilogue, to an emulated branch that cannot go anywhere else: a plain jump, or the stack
//! protector's check. Undoing each instruction on the way shows where the return address and the
//! result are at that branch. If any path has no such branch, the `ret` itself is the site.

use std::collections::BTreeMap;

use iced_x86::{
    FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, Register as Reg,
};

use super::{
    Exit,
    code::{Body, Code, STEP, TOO_COMPLEX},
    entry::{is_emulated, is_write, written},
    fragment::Fragment,
};

const MAX_EXITS: usize = 256;
const MAX_STEPS: usize = 96;

/// Where the return address and the result are, just before an instruction runs.
#[derive(Clone, Copy)]
struct Frame {
    base: Reg,
    displacement: i32,
    result: Reg,
}

impl Frame {
    const AT_RETURN: Self = Self { base: Reg::RSP, displacement: 0, result: Reg::RAX };

    /// The frame before an instruction, given this one after it.
    fn undo(mut self, instruction: &Instruction, info: &InstructionInfo) -> Option<Self> {
        if info.used_memory().iter().any(|used| is_write(used.access())) {
            // A store may fill in an argument that is read at the exit.
            return None;
        }
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        if written(info).any(|register| register == self.result) {
            let is_copy =
                instruction.mnemonic() == Mnemonic::Mov && (from.is_gpr64() || from.is_gpr32());
            self.result = is_copy.then_some(from.full_register())?;
        }
        if written(info).any(|register| register == self.base) {
            let (base, distance) = match (self.base, instruction.mnemonic(), to) {
                (Reg::RSP, Mnemonic::Pop, _) if to.is_gpr64() && to != Reg::RSP => (Reg::RSP, 8),
                (Reg::RSP, Mnemonic::Leave, _) => (Reg::RBP, 8),
                (_, Mnemonic::Add, _) if to == self.base => (to, immediate(instruction)?),
                (_, Mnemonic::Sub, _) if to == self.base => {
                    (to, immediate(instruction)?.checked_neg()?)
                }
                (_, Mnemonic::Mov, Reg::RSP) => (from, 0),
                (_, Mnemonic::Lea, Reg::RSP) if instruction.memory_index() == Reg::None => {
                    (instruction.memory_base(), instruction.memory_displacement64() as i32)
                }
                _ => return None,
            };
            self.base = matches!(base, Reg::RSP | Reg::RBP).then_some(base)?;
            self.displacement = self.displacement.checked_add(distance)?;
        }
        Some(self)
    }
}

fn immediate(instruction: &Instruction) -> Option<i32> {
    i32::try_from(instruction.try_immediate(1).ok()? as i64).ok()
}

/// Remembers the sites of each `ret`, so that functions that share code agree on them.
pub(super) struct Exits<'a> {
    code: &'a Code<'a>,
    /// The jumps between fragments, by destination.
    far_jumps: BTreeMap<u64, Vec<u64>>,
    by_return: BTreeMap<u64, Vec<Exit>>,
    info: InstructionInfoFactory,
}

impl<'a> Exits<'a> {
    /// `bodies` are all that will be asked about.
    pub fn new<'b>(code: &'a Code<'a>, bodies: impl Iterator<Item = &'b Body>) -> Self {
        let fragments: BTreeMap<_, _> =
            bodies.flat_map(|body| &body.fragments).map(|f| (f.range.start, f)).collect();
        let mut far_jumps = BTreeMap::<_, Vec<_>>::new();
        for jump in fragments.values().flat_map(|fragment| &fragment.outward_jumps) {
            far_jumps.entry(jump.to).or_default().push(jump.from);
        }
        Self { code, far_jumps, by_return: BTreeMap::new(), info: InstructionInfoFactory::new() }
    }

    pub fn of(&mut self, body: &Body) -> Result<Vec<Exit>, &'static str> {
        if let Some(gap) = body.gap {
            return Err(gap);
        }
        let mut exits = Vec::new();
        for fragment in &body.fragments {
            for &address in &fragment.returns {
                if !self.by_return.contains_key(&address) {
                    let emulated = self.emulated_sites(fragment, address);
                    let at_return = || Some(vec![self.site(address, Frame::AT_RETURN, false)?]);
                    let sites = emulated.or_else(at_return);
                    self.by_return.insert(address, sites.ok_or(TOO_COMPLEX)?);
                }
                let sites = &self.by_return[&address];
                exits.extend(sites);
                if exits.len() > MAX_EXITS || self.code.spend(sites.len() as u64 * STEP).is_none() {
                    return Err(TOO_COMPLEX);
                }
            }
        }
        if exits.is_empty() { Err("it never returns") } else { Ok(exits) }
    }

    fn site(&self, address: u64, frame: Frame, emulated: bool) -> Option<Exit> {
        let Frame { base, displacement, result } = frame;
        Some(Exit {
            offset: self.code.image.offset(address)?,
            base,
            displacement,
            result,
            emulated,
        })
    }

    fn emulated_sites(&mut self, fragment: &Fragment, ret: u64) -> Option<Vec<Exit>> {
        let (code, image) = (self.code, self.code.image);
        let (mut sites, mut frame, mut address) = (Vec::new(), Frame::AT_RETURN, ret);
        for previous in fragment.before(image, ret).take(MAX_STEPS) {
            if image.exports.contains_key(&address) {
                return None;
            }
            let far = self.far_jumps.get(&address).into_iter().flatten().copied();
            for from in fragment.jumps_to(address).chain(far) {
                code.spend(STEP)?;
                let jump = image.instruction(from).filter(|jump| is_emulated(image, jump))?;
                if jump.is_jcc_short_or_near() && !code.fails_stack_check(jump.next_ip()) {
                    return None;
                }
                sites.push(self.site(from, frame, true)?);
            }
            code.spend(STEP)?;
            match previous.flow_control() {
                FlowControl::Next => frame = frame.undo(&previous, self.info.info(&previous))?,
                FlowControl::ConditionalBranch => {
                    let is_check = code.fails_stack_check(previous.near_branch_target());
                    (is_check && is_emulated(image, &previous)).then_some(())?;
                    sites.push(self.site(previous.ip(), frame, true)?);
                    return Some(sites);
                }
                FlowControl::UnconditionalBranch
                | FlowControl::IndirectBranch
                | FlowControl::Return => return (!sites.is_empty()).then_some(sites),
                _ => return (code.never_returns(&previous) && !sites.is_empty()).then_some(sites),
            }
            address = previous.ip();
        }
        None
    }
}
