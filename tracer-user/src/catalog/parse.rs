//! Reads the tables, and places each argument as the x86-64 System V ABI does.
//!
//! A row is `NAME[,ALIAS...] RESULT PARAM... [| FLAG]... [| ROLE KEY[=PARAM]...]`. RESULT is
//! `status`, `void`, `ptr`, or an integer type. The flags are `hot`, `essential` and
//! `host-function`, in that order: see [`Spec`]. Parameters come in the prototype's order, and the
//! last ones may be left out. One whose name starts with `_` is not shown.
//!
//! | PARAM | Meaning |
//! |---|---|
//! | `name` | a pointer or a handle |
//! | `name:u32` | an integer: `u8`, `u16`, `u32`, `u64`, `i32` or `i64`; or a row of `words.txt` |
//! | `name:text` | a C string |
//! | `name:sum` | an array of `size_t`, as long as the next parameter says, shown as its sum |
//! | `name:dim3`, `name:xyz` | a `dim3` by value; three arguments that are shown as one |
//! | `name:>TYPE` | a pointer to an output. `>ms` is a float of milliseconds |
//! | `_:float` | takes no slot |
//! | `_:struct24`, `_:*24` | a struct of 24 bytes by value; a pointer to one, which is read |
//! | `name:TYPE@8` | at that offset in the parameter before it, or in an ioctl's struct |
//! | `name=a*b*4*!c` | a product, known only if `c` is null. A data type stands for its size |
//! | `name=?` | unknown |

use std::sync::Arc;

use hsatrace_trace::{Domain, Function};
use tracer_common::maps::IN_INPUT;

use super::{
    Capture, Input, Role, Spec, Table,
    decode::{Factor, Field, Kind, Param, Returns, Source},
    role::from_word,
    words::{Words, with_number},
};

const REGISTERS: u8 = 6;

/// Parses each line but the comments. The tables are built in, so a bad row is a bug.
pub fn rows<T>(
    text: &'static str,
    parse: impl Fn(&'static str) -> Option<T>,
) -> impl Iterator<Item = T> {
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(move |line| parse(line).unwrap_or_else(|| panic!("bad catalog row: {line}")))
}

pub fn table(domain: Domain, text: &'static str) -> Table {
    rows(text, |line| row(domain, line))
        .flat_map(|(names, spec)| names.split(',').map(move |name| (name, spec.clone())))
        .collect()
}

fn row(domain: Domain, line: &'static str) -> Option<(&'static str, Arc<Spec>)> {
    let mut parts = line.split(" | ").peekable();
    let mut columns = parts.next()?.split_whitespace();
    let names = columns.next()?;
    let returns = from_word(columns.next()?)?;
    let mut prototype = Prototype::default();
    columns.try_for_each(|column| prototype.add(column))?;
    let Prototype { capture, names: param_names, params, .. } = prototype;
    let [hot, essential, has_host_function] =
        ["hot", "essential", "host-function"].map(|flag| parts.next_if_eq(&flag).is_some());
    let role = parts.next().map_or(Some(Role::Plain), |text| Role::parse(text, &param_names))?;
    let function = Arc::new(Function {
        domain,
        name: names.split(',').next()?.to_owned(),
        params: param_names,
        returns_status: matches!(returns, Returns::Status),
    });
    let spec = Spec { function, hot, essential, capture, role, has_host_function, params, returns };
    (capture.slots <= Capture::MAX_SLOTS).then(|| (names, Arc::new(spec)))
}

/// The parameters of a row so far.
#[derive(Default)]
struct Prototype {
    registers: u8,
    stack_words: u8,
    /// The slot that `@` counts from. With none, it counts from the input.
    base: Option<u8>,
    /// Hidden ones too, for products to refer to.
    fields: Vec<(&'static str, Field)>,
    names: Vec<String>,
    params: Vec<Param>,
    capture: Capture,
}

impl Prototype {
    fn add(&mut self, column: &'static str) -> Option<()> {
        if let Some((name, product)) = column.split_once('=') {
            let factors = product.split('*').map(|term| self.factor(term));
            let param = match product {
                "?" => Param::Blank,
                _ => Param::Product(factors.collect::<Option<_>>()?),
            };
            self.show(name, param);
            return Some(());
        }
        let (column, offset) = with_number(column, '@')?;
        let (name, ty) = column.split_once(':').unwrap_or((column, "ptr"));
        if let Some(bytes) = ty.strip_prefix("struct") {
            self.base = Some(self.on_stack(bytes.parse::<u8>().ok()?.div_ceil(8)));
        } else if let Some(len) = ty.strip_prefix('*') {
            let slot = self.place(1);
            self.read(Input::Bytes { slot, len: len.parse().ok()? }, slot)?;
        } else if ty == "sum" {
            let slot = self.place(1);
            self.read(Input::Sum { slot }, slot + 1)?;
            self.name(name, Field { source: Source::Input, offset: 0, kind: Kind::Unsigned(8) });
        } else if ty != "float" {
            let (is_output, kind) = (ty.starts_with('>'), kind(ty.trim_start_matches('>'))?);
            let field = match offset {
                Some(offset) => self.member(offset as usize, kind, is_output),
                None => self.argument(kind, is_output)?,
            };
            self.name(name, field);
        }
        Some(())
    }

    fn name(&mut self, name: &'static str, field: Field) {
        self.fields.push((name, field));
        if name == "_" {
            return;
        }
        let slot = (field.source == Source::Slots).then_some((field.offset / 8) as u8);
        if slot.is_some() {
            self.need(((field.offset + field.kind.width() - 1) / 8) as u8);
        }
        if name == "stream" && !matches!(field.source, Source::Output(_)) {
            self.capture.stream = slot.or(Some(IN_INPUT | (field.offset / 8) as u8));
        }
        if !name.starts_with('_') {
            self.show(name, Param::Field(field));
        }
    }

    fn show(&mut self, name: &str, param: Param) {
        self.names.push(name.to_owned());
        self.params.push(param);
    }

    fn factor(&self, term: &str) -> Option<Factor> {
        let field = |name| self.fields.iter().find(|field| field.0 == name).map(|field| field.1);
        match term.strip_prefix('!') {
            Some(name) => field(name).map(Factor::Unless),
            None => field(term).map(Factor::Field).or(term.parse().ok().map(Factor::Constant)),
        }
    }

    fn member(&self, offset: usize, kind: Kind, is_output: bool) -> Field {
        let (source, start) = match self.base {
            Some(slot) => (Source::Slots, usize::from(slot) * 8),
            None if is_output => (Source::Output(None), 0),
            None => (Source::Input, 0),
        };
        Field { source, offset: start + offset, kind }
    }

    fn argument(&mut self, kind: Kind, is_output: bool) -> Option<Field> {
        let slot = match kind {
            Kind::Dim3(4) => self.place(2),
            Kind::Dim3(_) => [self.place(1), self.place(1), self.place(1)][0],
            _ => self.place(1),
        };
        self.base = Some(slot);
        if is_output {
            let free = self.capture.outputs.iter().position(Option::is_none)?;
            self.capture.outputs[free] = Some(slot);
            self.need(slot);
            return Some(Field { source: Source::Output(Some(slot)), offset: free * 8, kind });
        }
        if matches!(kind, Kind::Text) {
            self.read(Input::Text { slot }, slot)?;
        }
        Some(Field { source: Source::Slots, offset: usize::from(slot) * 8, kind })
    }

    /// Takes the first slot of an argument, which goes wholly into registers or wholly to the stack.
    fn place(&mut self, words: u8) -> u8 {
        if self.registers + words > REGISTERS {
            return self.on_stack(words);
        }
        self.registers += words;
        self.registers - words
    }

    fn on_stack(&mut self, words: u8) -> u8 {
        self.stack_words += words;
        REGISTERS + self.stack_words - words
    }

    /// Fails if there already is an input.
    fn read(&mut self, input: Input, slot: u8) -> Option<()> {
        self.base = None;
        self.need(slot);
        self.capture.input.replace(input).is_none().then_some(())
    }

    fn need(&mut self, slot: u8) {
        self.capture.slots = self.capture.slots.max(slot + 1);
    }
}

fn kind(ty: &str) -> Option<Kind> {
    Some(match ty {
        "ptr" => Kind::Address,
        "u8" => Kind::Unsigned(1),
        "u16" => Kind::Unsigned(2),
        "u32" => Kind::Unsigned(4),
        "u64" => Kind::Unsigned(8),
        "i32" => Kind::Signed(4),
        "i64" => Kind::Signed(8),
        "dim3" => Kind::Dim3(4),
        "xyz" => Kind::Dim3(8),
        "ms" => Kind::Millis,
        "text" => Kind::Text,
        name => Kind::Words(Words::named(name)?),
    })
}
