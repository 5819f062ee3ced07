//! Reads the structure of a mangled C++ symbol: what each back-reference stands for, and no text.
//!
//! It follows the Itanium C++ ABI, and numbers back-references as libstdc++ does. It refuses what
//! libstdc++'s releases read differently, or read more than once, and forms that compilers seldom emit.

/// Far deeper than any real symbol, and shallow enough for any thread's stack.
const MAX_DEPTH: usize = 128;

const UNARY_OPERATORS: &str = "ad az co de ng nt ps sz sZ";
const BINARY_OPERATORS: &str = "aa an cm ds dv eo eq ge gt ix le ls lt mi ml ne oo or pl pm rm rs";
const OPERATOR_NAMES: &str = "aN aS aa ad an aw cl cm co dV da de dl dv eO eo eq ge gt ix lS le ls \
    lt mI mL mi ml mm na ne ng nt nw oR oo or pL pl pm pp ps pt rM rS rm rs ss";

/// A place in [`Symbol::nodes`].
pub type Id = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Is printed as some text of its own, and each child once.
    Plain,
    /// A name, followed by its template arguments.
    Template,
    /// A template argument that is a list of arguments.
    Pack,
    /// Its child is printed for each element of a pack.
    Expansion,
    /// Stands for a function template's argument of this number.
    Parameter(usize),
}

pub struct Node {
    pub kind: Kind,
    /// The length of its own identifier or literal.
    pub bytes: usize,
    pub children: Vec<Id>,
}

/// A back-reference is the node that it refers to, so a node can have many parents.
#[derive(Default)]
pub struct Symbol {
    pub nodes: Vec<Node>,
    pub root: Id,
    /// The names of the function templates in it.
    pub templates: Vec<Id>,
    /// What `S_`, `S0_`, `S1_` and so on refer to.
    pub substitutions: Vec<Id>,
}

pub fn parse(symbol: &str) -> Option<Symbol> {
    let rest = symbol.strip_prefix("_Z")?.as_bytes();
    let mut parser = Parser { rest, depth: 0, longest_identifier: 0, symbol: Symbol::default() };
    let whole = parser.whole()?;
    parser.symbol.root = parser.node(Kind::Plain, "TLS wrapper function for ".len(), vec![whole]);
    matches!(parser.rest, [] | [b'.', ..]).then_some(parser.symbol)
}

/// A name, and its innermost entity, which differs from it only for a local name.
type Name = (Id, Id);

struct Parser<'a> {
    rest: &'a [u8],
    depth: usize,
    longest_identifier: usize,
    symbol: Symbol,
}

impl<'a> Parser<'a> {
    /// The rest, in a form that lets the guards of a `match` take from it.
    fn ahead(&self) -> &'a [u8] {
        self.rest
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text.as_bytes()).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Option<()> {
        self.eat(text).then_some(())
    }

    /// Takes one of the codes in a list that is split by spaces.
    fn eat_any(&mut self, codes: &str) -> bool {
        codes.split(' ').any(|code| self.eat(code))
    }

    /// Takes a number in this radix, if there is one. It saturates.
    fn number(&mut self, radix: u32) -> Option<usize> {
        let mut number = None;
        while let [byte @ (b'0'..=b'9' | b'A'..=b'Z'), rest @ ..] = self.rest
            && let Some(digit) = char::from(*byte).to_digit(radix)
        {
            let before: usize = number.unwrap_or(0);
            number = Some(before.saturating_mul(radix as usize).saturating_add(digit as usize));
            self.rest = rest;
        }
        number
    }

    /// `_` is 0, `0_` is 1, and so on.
    fn index(&mut self, radix: u32) -> Option<usize> {
        let index = self.number(radix).map_or(0, |number| number.saturating_add(1));
        self.expect("_").map(|()| index)
    }

    fn node(&mut self, kind: Kind, bytes: usize, children: Vec<Id>) -> Id {
        self.symbol.nodes.push(Node { kind, bytes, children });
        self.symbol.nodes.len() - 1
    }

    fn plain(&mut self, children: impl Into<Vec<Id>>) -> Id {
        self.node(Kind::Plain, 0, children.into())
    }

    /// Gives `id` the next number among the substitutions.
    fn remember(&mut self, id: Id) -> Id {
        self.symbol.substitutions.push(id);
        id
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let result = (self.depth <= MAX_DEPTH).then(|| read(self))?;
        self.depth -= 1;
        result
    }

    /// Items up to an `E`.
    fn list(&mut self, item: fn(&mut Self) -> Option<Id>) -> Option<Vec<Id>> {
        let mut items = Vec::new();
        while !self.eat("E") {
            items.push(item(self)?);
        }
        Some(items)
    }

    /// A function or variable, or what a compiler makes for one or for a type.
    fn whole(&mut self) -> Option<Id> {
        if self.eat_any("TI TS TT TV") {
            return self.any_type();
        } else if self.eat_any("GV TH TW") {
            return Some(self.name()?.0);
        }
        // A thunk has one offset, and a virtual one has two.
        let offsets = if self.eat("Th") { 1 } else { 2 * usize::from(self.eat("Tv")) };
        for _ in 0..offsets {
            self.eat("n");
            self.index(10)?;
        }
        self.encoding()
    }

    fn encoding(&mut self) -> Option<Id> {
        let (name, entity) = self.nested(Self::name)?;
        if self.symbol.nodes[entity].kind == Kind::Template {
            self.symbol.templates.push(entity);
        }
        let signature = self.signature()?;
        Some(self.plain([name, signature]))
    }

    fn signature(&mut self) -> Option<Id> {
        let mut types = Vec::new();
        while !matches!(self.rest, [] | [b'E' | b'.', ..] | [b'R' | b'O', b'E', ..]) {
            types.push(self.any_type()?);
        }
        Some(self.plain(types))
    }

    fn name(&mut self) -> Option<Name> {
        if self.eat("Z") {
            return self.local_name();
        }
        let name = if self.eat("N") {
            while self.eat_any("r V K") {}
            self.eat_any("R O");
            self.prefix(true)?
        } else if self.eat("St") || !matches!(self.rest, [b'S' | b'U', ..]) {
            let name = self.unqualified_name()?;
            self.remembered_template(name)?
        } else if self.eat("S") {
            let name = self.substitution()?;
            self.template(name)?
        } else {
            self.unqualified_name().filter(|_| !self.rest.starts_with(b"I"))?
        };
        Some((name, name))
    }

    fn local_name(&mut self) -> Option<Name> {
        let function = self.encoding()?;
        self.expect("E")?;
        let is_unnamed = self.rest.starts_with(b"U");
        let (name, entity) =
            if self.eat("s") { (self.plain([]), self.plain([])) } else { self.nested(Self::name)? };
        if !is_unnamed {
            self.discriminator()?;
        }
        Some((self.plain([function, name]), entity))
    }

    fn discriminator(&mut self) -> Option<()> {
        if self.eat("__") {
            self.number(10).filter(|&number| number >= 10)?;
            self.expect("_")?;
        } else if self.eat("_") {
            self.number(10)?;
        }
        Some(())
    }

    /// The parts of a qualified name, up to an `E`.
    fn prefix(&mut self, is_remembered: bool) -> Option<Id> {
        let mut is_new = !self.eat("S");
        let mut prefix = match self.ahead() {
            _ if !is_new => self.substitution().filter(|_| !self.rest.starts_with(b"E"))?,
            [b'T', ..] => self.parameter()?,
            _ => self.unqualified_name()?,
        };
        while !self.eat("E") {
            if is_new && is_remembered {
                self.remember(prefix);
            }
            is_new = true;
            prefix = if self.rest.starts_with(b"I") {
                self.template(prefix)?
            } else {
                self.eat("M");
                let name = self.unqualified_name()?;
                self.plain([prefix, name])
            };
        }
        Some(prefix)
    }

    fn unqualified_name(&mut self) -> Option<Id> {
        let mut name = match self.ahead() {
            [b'0'..=b'9', ..] => self.identifier()?,
            // A constructor or destructor repeats an identifier.
            [b'C', b'1'..=b'5', rest @ ..] | [b'D', b'0'..=b'2' | b'4' | b'5', rest @ ..] => {
                self.rest = rest;
                self.node(Kind::Plain, self.longest_identifier, Vec::new())
            }
            // A conversion to any other type can make libstdc++ backtrack.
            [b'c', b'v', b'a'..=b'j' | b'l'..=b'o', rest @ ..] => {
                self.rest = rest;
                self.plain([])
            }
            _ if self.eat_any(OPERATOR_NAMES) => self.plain([]),
            _ if self.eat("L") => {
                let name = self.identifier()?;
                self.discriminator().map(|()| name)?
            }
            _ if self.eat("Ul") => {
                let signature = self.signature()?;
                self.expect("E")?;
                self.index(10).map(|_| signature)?
            }
            _ if self.eat("Ut") => {
                let unnamed = self.index(10).map(|_| self.plain([]))?;
                self.remember(unnamed)
            }
            _ => return None,
        };
        while self.eat("B") {
            let tag = self.identifier()?;
            name = self.plain([name, tag]);
        }
        Some(name)
    }

    fn identifier(&mut self) -> Option<Id> {
        let bytes = self.number(10).filter(|&bytes| bytes > 0)?;
        self.rest.split_off(..bytes)?;
        self.longest_identifier = self.longest_identifier.max(bytes);
        Some(self.node(Kind::Plain, bytes, Vec::new()))
    }

    /// What follows an `S`.
    fn substitution(&mut self) -> Option<Id> {
        if self.eat_any("t a b s i o d") {
            let longest = "std::basic_string<char, std::char_traits<char>, std::allocator<char> >";
            return Some(self.node(Kind::Plain, longest.len(), Vec::new()));
        }
        let index = self.index(36)?;
        self.symbol.substitutions.get(index).copied()
    }

    fn parameter(&mut self) -> Option<Id> {
        self.expect("T")?;
        let index = self.index(10)?;
        Some(self.node(Kind::Parameter(index), 0, Vec::new()))
    }

    /// `name`, with its template arguments if some follow.
    fn template(&mut self, name: Id) -> Option<Id> {
        if !self.eat("I") {
            return Some(name);
        }
        let children = [vec![name], self.list(Self::argument)?].concat();
        Some(self.node(Kind::Template, 0, children))
    }

    /// The same, where a template's name is a substitution by itself.
    fn remembered_template(&mut self, name: Id) -> Option<Id> {
        if self.rest.starts_with(b"I") {
            self.remember(name);
        }
        self.template(name)
    }

    fn argument(&mut self) -> Option<Id> {
        if self.eat("X") {
            self.expression().filter(|_| self.eat("E"))
        } else if self.eat("L") {
            self.literal()
        } else if self.eat_any("I J") {
            let elements = self.nested(|parser| parser.list(Self::argument))?;
            Some(self.node(Kind::Pack, 0, elements))
        } else {
            self.any_type()
        }
    }

    /// What follows an `L`.
    fn literal(&mut self) -> Option<Id> {
        if self.eat_any("_Z Z") {
            return self.encoding().filter(|_| self.eat("E"));
        }
        let of_type = self.any_type()?;
        let bytes = self.rest.iter().position(|&byte| byte == b'E')?;
        self.rest = &self.rest[bytes + 1..];
        Some(self.node(Kind::Plain, bytes, vec![of_type]))
    }

    fn any_type(&mut self) -> Option<Id> {
        match self.ahead() {
            [b'a'..=b'j' | b'l'..=b'o' | b's' | b't' | b'v'..=b'z', rest @ ..]
            | [b'D', b'a' | b'c'..=b'f' | b'h' | b'i' | b'n' | b's' | b'u', rest @ ..]
            | [b'D', b'F', b'1', b'6', b'_', rest @ ..] => {
                self.rest = rest;
                Some(self.plain([]))
            }
            [b'S', next, ..] if *next != b't' => {
                self.eat("S");
                let name = self.substitution()?;
                let whole = self.nested(|parser| parser.template(name))?;
                Some(if whole == name { name } else { self.remember(whole) })
            }
            _ => self.nested(Self::new_type).map(|new| self.remember(new)),
        }
    }

    /// A type that becomes a substitution.
    fn new_type(&mut self) -> Option<Id> {
        let children = match self.ahead() {
            [b'0'..=b'9' | b'N' | b'Z' | b'S', ..] => return Some(self.name()?.0),
            [b'T', ..] => return self.parameter().and_then(|name| self.remembered_template(name)),
            [b'F', ..] => return self.function_type(),
            [b'r' | b'V' | b'K', ..] => {
                while self.eat_any("r V K") {}
                // Only the qualified form of a member function's type is a substitution.
                let is_function = self.rest.starts_with(b"F");
                vec![if is_function { self.function_type()? } else { self.any_type()? }]
            }
            _ if self.eat_any("P R O C G") => vec![self.any_type()?],
            _ if self.eat("M") => vec![self.any_type()?, self.any_type()?],
            _ if self.eat("u") => vec![self.identifier()?],
            _ if self.eat("U") => {
                vec![self.identifier().and_then(|name| self.template(name))?, self.any_type()?]
            }
            [b'A', ..] | [b'D', b'v', b'0'..=b'9', ..] => {
                self.eat_any("A Dv");
                let before = self.rest.len();
                let size = match self.number(10).is_some() || self.rest.starts_with(b"_") {
                    true => self.node(Kind::Plain, before - self.rest.len(), Vec::new()),
                    false => self.expression()?,
                };
                self.expect("_")?;
                vec![size, self.any_type()?]
            }
            _ if self.eat_any("DT Dt") => vec![self.expression().filter(|_| self.eat("E"))?],
            _ if self.eat("Dp") => {
                let pattern = self.any_type()?;
                return Some(self.node(Kind::Expansion, 0, vec![pattern]));
            }
            _ => return None,
        };
        Some(self.plain(children))
    }

    fn function_type(&mut self) -> Option<Id> {
        self.expect("F")?;
        self.eat("Y");
        let signature = self.signature()?;
        self.eat_any("RE OE E").then_some(signature)
    }

    fn expression(&mut self) -> Option<Id> {
        self.nested(Self::operation)
    }

    fn operation(&mut self) -> Option<Id> {
        let children = match self.ahead() {
            [b'T', ..] => return self.parameter(),
            [b'0'..=b'9', ..] => return self.member(),
            _ if self.eat("L") => return self.literal(),
            _ if self.eat("sp") => {
                let pattern = self.expression()?;
                return Some(self.node(Kind::Expansion, 0, vec![pattern]));
            }
            [b's', b'r', b'0'..=b'9', ..] => {
                self.eat("sr");
                vec![self.prefix(false)?, self.member()?]
            }
            [b's', b'r', b'N' | b'S' | b'T' | b'D', ..] => {
                self.eat("sr");
                vec![self.any_type()?, self.member()?]
            }
            _ if self.eat("fpT") => Vec::new(),
            _ if self.eat("fp") => self.index(10).map(|_| Vec::new())?,
            _ if self.eat("st") => vec![self.any_type()?],
            _ if self.eat("cl") => self.list(Self::expression)?,
            _ if self.eat("cv") => {
                let to = self.any_type()?;
                match self.eat("_") {
                    true => [vec![to], self.list(Self::expression)?].concat(),
                    false => vec![to, self.expression()?],
                }
            }
            _ if self.eat("qu") => vec![self.expression()?, self.expression()?, self.expression()?],
            _ if self.eat_any("cc dc rc sc") => vec![self.any_type()?, self.expression()?],
            _ if self.eat_any("dt pt") => vec![self.expression()?, self.member()?],
            _ if self.eat_any(UNARY_OPERATORS) => vec![self.expression()?],
            _ if self.eat_any(BINARY_OPERATORS) => vec![self.expression()?, self.expression()?],
            _ => return None,
        };
        Some(self.plain(children))
    }

    /// A name in an expression, which is no substitution.
    fn member(&mut self) -> Option<Id> {
        self.identifier().and_then(|name| self.template(name))
    }
}
