//! A snapshot of what the two libraries export, read from their sources. It relies on rustfmt's
//! layout, where an item starts and ends at its own indentation.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

/// Each exported name's declaration.
type Surface = BTreeMap<String, String>;

/// An item without its comments and lint attributes.
struct Item {
    attributes: String,
    lines: Vec<String>,
}

fn items<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Item> {
    let (mut all, mut attributes, mut item) = (Vec::new(), String::new(), Vec::new());
    let mut is_in_attribute = false;
    for line in lines.filter(|line| !line.trim().is_empty() && !line.trim().starts_with("//")) {
        if item.is_empty() && (is_in_attribute || line.starts_with('#')) {
            is_in_attribute = !line.ends_with(']');
            attributes += line.trim();
            attributes += if is_in_attribute { "" } else { "\n" };
            continue;
        }
        item.push(line.to_owned());
        if !line.starts_with(' ') && line.ends_with([';', '}', ',']) {
            let is_kept = |line: &&str| {
                !["#[expect", "#[error", "#[inline"].iter().any(|it| line.starts_with(it))
            };
            let kept = attributes.split_inclusive('\n').filter(is_kept).collect();
            all.push(Item { attributes: kept, lines: std::mem::take(&mut item) });
            attributes.clear();
        }
    }
    all
}

impl Item {
    /// What precedes its body, on one line.
    fn head(&self) -> String {
        let text = self.lines.iter().map(|line| line.trim()).collect::<Vec<_>>().join(" ");
        let is_const = text.starts_with("pub const ") && !text.starts_with("pub const fn");
        text.split(if is_const { " =" } else { " {" }).next().unwrap_or_default().to_owned()
    }

    fn is_hidden(&self) -> bool {
        self.attributes.contains("doc(hidden)")
    }

    fn is_public(&self) -> bool {
        self.lines[0].starts_with("pub ") && !self.is_hidden()
    }

    /// The name after its keywords.
    fn name(&self) -> String {
        let keywords = ["pub", "const", "fn", "struct", "enum", "type", "trait", "static"];
        let mut words = self.lines[0].split(|c: char| !c.is_alphanumeric() && c != '_');
        words.find(|word| !keywords.contains(word)).expect("a name").to_owned()
    }

    fn declaration(&self) -> String {
        let head = self.head();
        let inner = self.lines[1..].iter().filter_map(|line| line.strip_prefix("    "));
        let member = |item: Item| match head.split(' ').nth(1) {
            Some("enum" | "trait") => {
                (!item.is_hidden()).then(|| item.attributes.clone() + &item.lines.join(" "))
            }
            Some("struct") => {
                item.is_public().then(|| item.attributes.clone() + &item.lines.join(" "))
            }
            _ => (head.starts_with("impl") && item.is_public()).then(|| item.head()),
        };
        let members = items(inner).into_iter().filter_map(member).collect::<Vec<_>>().join("\n");
        let members: String = members.lines().map(|line| format!("    {line}\n")).collect();
        match head.starts_with("impl") && !head.contains(" for ") && members.is_empty() {
            true => String::new(),
            false => format!("{}{head}\n{members}", self.attributes),
        }
    }
}

fn module(parent: &Path, name: &str) -> PathBuf {
    let file = parent.with_file_name(format!("{name}.rs"));
    if file.exists() { file } else { parent.with_file_name(name).join("mod.rs") }
}

fn surface(file: &Path) -> Surface {
    let all = items(fs::read_to_string(file).expect("a module").lines());
    let mut found = Surface::new();
    for item in all.iter().filter(|item| item.is_public()) {
        let text = item.lines.concat();
        if let Some((path, names)) =
            text.strip_prefix("pub use ").and_then(|it| it.rsplit_once("::"))
        {
            let names: Vec<_> = names.split(['{', '}', ',', ';', ' ']).collect();
            let inner =
                surface(&path.split("::").fold(file.into(), |at: PathBuf, name| module(&at, name)));
            found.extend(
                inner.into_iter().filter(|it| names.contains(&"*") || names.contains(&&*it.0)),
            );
        } else if text.starts_with("pub use ") {
            found.insert(text.clone(), text + "\n");
        } else if let Some(name) = text.strip_prefix("pub mod ") {
            let inner = surface(&module(file, name.trim_end_matches(';')));
            found.insert(text.clone(), inner.into_values().fold(text + "\n", |all, it| all + &it));
        } else {
            found.insert(item.name(), item.declaration());
        }
    }
    // A type's `impl`s may be in any private module beside or above the one that defines it.
    let modules =
        all.iter().filter_map(|item| item.lines[0].strip_prefix("mod ")?.strip_suffix(';'));
    let beside = modules
        .map(|name| items(fs::read_to_string(module(file, name)).expect("a module").lines()));
    let beside: Vec<_> = beside.flatten().collect();
    for block in all.iter().chain(&beside).filter(|item| item.lines[0].starts_with("impl")) {
        let head = block.head();
        let subject = head.rsplit_once(" for ").or(head.rsplit_once("> ")).or(head.split_once(' '));
        let name = subject.and_then(|it| it.1.split(['<', ' ']).next()).expect("a type");
        if let Some(declaration) =
            found.get_mut(name).filter(|it| !it.contains(&block.declaration()))
        {
            *declaration += &block.declaration();
        }
    }
    found
}

#[test]
fn the_public_surface_is_as_its_snapshot() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for package in ["tracer-user", "crates/trace"] {
        let now: Vec<_> = surface(&root.join(package).join("src/lib.rs")).into_values().collect();
        let (now, snapshot) = (now.join("\n"), root.join(package).join("public-api.txt"));
        if env::var_os("HSATRACE_BLESS").is_some() {
            fs::write(&snapshot, &now).unwrap();
        }
        let then = fs::read_to_string(&snapshot).unwrap();
        assert!(
            now == then,
            "the public surface of {package} has changed, first at {:?}. If that is meant, run \
             `HSATRACE_BLESS=1 cargo xtask test public_surface` and commit the snapshot",
            then.lines().zip(now.lines()).find(|(then, now)| then != now)
        );
    }
}
