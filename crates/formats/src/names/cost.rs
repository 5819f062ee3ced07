//! Bounds the work of demangling a symbol. libstdc++ takes no limit and cannot be interrupted, and
//! 300 bytes of back-references can keep it busy for years.

use super::parse::{Id, Kind, Symbol, parse};

/// The most work that a symbol may take, in bytes that are printed or might have been.
pub const MAX_COST: usize = 2 << 20;
/// What a node costs beyond its identifier: punctuation, and a word such as `unsigned long long`.
const NODE_COST: usize = 24;
/// Far deeper than any real name, and shallow enough for any thread's stack.
const MAX_DEPTH: usize = 512;

/// At least as much as demangling `symbol` takes, unless that may be more than [`MAX_COST`].
pub fn cost(symbol: &str) -> Option<usize> {
    let rough = worst_expansion(symbol);
    if rough <= MAX_COST as f64 { Some(rough as usize) } else { expansion(symbol) }
}

/// Needs no parse, and errs far on the high side: each back-reference (`S1_`, `T_`) can double all
/// that came before it, and each pack expansion can repeat it once for every byte of the symbol.
fn worst_expansion(symbol: &str) -> f64 {
    let is_reference = |piece: &&str| {
        let number =
            piece.bytes().rev().take_while(|b| b.is_ascii_digit() || b.is_ascii_uppercase());
        number.into_iter().any(|byte| matches!(byte, b'S' | b'T'))
    };
    let references = symbol.split('_').filter(is_reference).count();
    let packs = symbol.matches("Dp").count() + symbol.matches("sp").count();
    (symbol.len() as f64).powi(1 + packs as i32) * 2f64.powi(references as i32)
}

/// Follows every back-reference, as printing the name would.
pub fn expansion(symbol: &str) -> Option<usize> {
    let parsed = parse(symbol)?;
    let mut walk = Walk::new(&parsed);
    walk.cost(parsed.root, 0)
}

struct Walk<'a> {
    symbol: &'a Symbol,
    /// By a template parameter's number: all that it might stand for. Which function's argument
    /// libstdc++ takes depends on its release, and on what it has printed before.
    arguments: Vec<Vec<Id>>,
    longest_pack: usize,
    /// How many times each argument is being printed, one within another.
    open: Vec<u8>,
    steps_left: usize,
}

impl<'a> Walk<'a> {
    fn new(symbol: &'a Symbol) -> Self {
        let (mut arguments, mut longest_pack) = (Vec::<Vec<Id>>::new(), 0);
        let mut templates = symbol.templates.clone();
        templates.sort_unstable();
        templates.dedup();
        for template in templates {
            let own = &symbol.nodes[template].children[1..];
            arguments.resize(arguments.len().max(own.len()), Vec::new());
            for (candidates, &id) in arguments.iter_mut().zip(own) {
                let argument = &symbol.nodes[id];
                if argument.kind == Kind::Pack {
                    longest_pack = longest_pack.max(argument.children.len());
                    candidates.extend(&argument.children);
                } else {
                    candidates.push(id);
                }
            }
        }
        let (open, steps_left) = (vec![0; symbol.nodes.len()], MAX_COST / NODE_COST);
        Self { symbol, arguments, longest_pack, open, steps_left }
    }

    fn cost(&mut self, id: Id, depth: usize) -> Option<usize> {
        self.steps_left = self.steps_left.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
        let node = &self.symbol.nodes[id];
        let mut inner = 0;
        for &child in &node.children {
            inner += self.cost(child, depth + 1)?;
        }
        match node.kind {
            // The pattern is first searched for its pack, even if that is empty.
            Kind::Expansion => inner *= 1 + self.longest_pack.max(1),
            Kind::Parameter(number) => inner = self.parameter_cost(number, depth)?,
            Kind::Plain | Kind::Template | Kind::Pack => {}
        }
        Some(NODE_COST + node.bytes + inner).filter(|&cost| cost <= MAX_COST)
    }

    fn parameter_cost(&mut self, number: usize, depth: usize) -> Option<usize> {
        let mut most = 0;
        for place in 0..self.arguments.get(number).map_or(0, Vec::len) {
            let argument = self.arguments[number][place];
            self.steps_left = self.steps_left.checked_sub(1)?;
            // libstdc++ gives up on a name in which something is printed within itself twice over.
            if self.open[argument] < 2 {
                self.open[argument] += 1;
                most = most.max(self.cost(argument, depth + 1)?);
                self.open[argument] -= 1;
            }
        }
        Some(most)
    }
}
