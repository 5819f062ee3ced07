//! Modules use each other in one direction only. Code that only tests compile is exempt.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use crate::support::in_checkout;

/// The modules of `tracer-user`. Each may use only those before it.
const LAYERS: &str = "units signals catalog host process stack sites correlate discover probe \
                      poll inspect session activity stuck doctor daemon cli bench";

/// For each top-level module: the others that it uses, each with a file that does so.
type Imports = BTreeMap<String, BTreeMap<String, PathBuf>>;

/// The words, `::`s and other marks of a source file, without comments, literals and unit tests.
fn tokens(source: &str) -> Vec<&str> {
    let mut rest = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
        let past = |start: usize, end: &str| {
            rest[start..].find(end).map_or(rest.len(), |at| start + at + end.len())
        };
        let hashes = rest[word..].len() - rest[word..].trim_start_matches('#').len();
        let is_raw = ["r", "br"].contains(&&rest[..word]) && rest[word + hashes..].starts_with('"');
        let (length, is_code) = match first {
            _ if is_raw => (past(word + hashes + 1, &format!("\"{}", "#".repeat(hashes))), false),
            _ if word > 0 => (word, true),
            '/' if rest.starts_with("//") => (past(2, "\n"), false),
            '\'' if rest.starts_with("'\\") => (past(3, "'"), false),
            '\'' if rest.starts_with("'\"'") => (3, false),
            '"' => {
                let mut is_escaped = true;
                let is_end = |c: char| {
                    let is_end = c == '"' && !is_escaped;
                    is_escaped = c == '\\' && !is_escaped;
                    is_end
                };
                (rest.find(is_end).unwrap() + 1, false)
            }
            ':' if rest.starts_with("::") => (2, true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        tokens.extend(is_code.then_some(&rest[..length]));
        rest = &rest[length..];
    }
    tokens
}

/// The paths that the path or `use` tree at the start of `tokens` names. It consumes the tree.
fn paths<'a>(tokens: &mut &[&'a str]) -> Vec<Vec<&'a str>> {
    let first = *tokens.split_off_first().unwrap();
    if first == "{" {
        let mut all = Vec::new();
        while tokens[0] != "}" {
            all.extend(paths(tokens));
            *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
        }
        *tokens = &tokens[1..];
        return all;
    }
    match **tokens {
        ["::", ..] => {
            *tokens = &tokens[1..];
            paths(tokens).into_iter().map(|rest| [vec![first], rest].concat()).collect()
        }
        ["as", alias, ..] => {
            *tokens = &tokens[2..];
            vec![vec![first, alias]]
        }
        _ => vec![vec![first]],
    }
}

/// The names at the crate's root that a file uses. `depth` is how many `super`s lead there.
fn root_names(source: &str, depth: usize) -> BTreeSet<&str> {
    let (tokens, mut names) = (tokens(source), BTreeSet::new());
    let mut rest = &tokens[..];
    while !rest.is_empty() {
        let ["crate" | "super", "::", ..] = rest else {
            rest = &rest[1..];
            continue;
        };
        for path in paths(&mut rest) {
            let supers = path.iter().take_while(|&&part| part == "super").count();
            if path[0] == "crate" || supers == depth {
                names.insert(path[supers.max(1)]);
            }
        }
    }
    names
}

/// The module that each name of a crate's root stands for, or comes from.
fn modules_by_name(root: &str) -> BTreeMap<&str, &str> {
    let (tokens, mut modules) = (tokens(root), BTreeMap::new());
    for (at, pair) in tokens.windows(2).enumerate() {
        match *pair {
            ["mod", name] => _ = modules.insert(name, name),
            ["use", _] => {
                for path in paths(&mut &tokens[at + 1..]) {
                    let module = path.iter().find(|part| !["crate", "self"].contains(part));
                    assert_ne!(path[path.len() - 1], "*", "a glob hides where names come from");
                    modules.insert(path[path.len() - 1], *module.unwrap());
                }
            }
            _ => {}
        }
    }
    modules
}

fn source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().unwrap() == "tests" => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| source_files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|it| *it == "rs").map(|_| path.into())),
    }
}

fn imports(package: &str) -> Imports {
    let top = Path::new(&in_checkout(package)).join("src");
    let root = fs::read_to_string(top.join("lib.rs")).unwrap();
    let (modules, mut imports) = (modules_by_name(&root), Imports::new());
    for path in source_files(&top) {
        let file = path.strip_prefix(&top).unwrap();
        let module = file.with_extension("");
        let parts: Vec<_> =
            module.iter().map(|it| it.to_str().unwrap()).filter(|&it| it != "mod").collect();
        if ["lib", "main"].contains(&parts[0]) {
            continue;
        }
        let (source, used) =
            (fs::read_to_string(&path).unwrap(), imports.entry(parts[0].into()).or_default());
        let others =
            root_names(&source, parts.len()).into_iter().filter_map(|name| modules.get(name));
        used.extend(others.filter(|&&it| it != parts[0]).map(|&it| (it.into(), file.into())));
    }
    imports
}

/// Each import that is part of a circle.
fn circles(imports: &Imports) -> Vec<String> {
    let reaches = |from: &String, goal: &String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(
                imports
                    .get(module)
                    .into_iter()
                    .flat_map(BTreeMap::keys)
                    .filter(|it| seen.insert(*it)),
            );
        }
        seen.contains(goal)
    };
    select(imports, |user, used| reaches(used, user))
}

fn select(imports: &Imports, is_wrong: impl Fn(&String, &String) -> bool) -> Vec<String> {
    let all = imports.iter().flat_map(|(user, used)| used.iter().map(move |it| (user, it)));
    let wrong = all.filter(|(user, (used, _))| is_wrong(user, used));
    wrong.map(|(_, (used, file))| format!("{} uses {used}", file.display())).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    for package in ["crates/analysis", "crates/formats", "tracer-user"] {
        let imports = imports(package);
        assert!(imports.values().any(|used| !used.is_empty()), "{package} has no imports");
        let circles = circles(&imports);
        assert!(circles.is_empty(), "{package}: {circles:#?}");
    }
}

#[test]
fn each_module_of_the_tracer_uses_only_the_layers_before_it() {
    let imports = imports("tracer-user");
    let layer = |module: &str| LAYERS.split(' ').position(|name| name == module);
    assert!(imports["activity"].contains_key("session"));
    for module in imports.keys() {
        assert!(layer(module).is_some(), "add {module} to LAYERS");
    }
    let wrong = select(&imports, |user, used| layer(used) > layer(user));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn imports_are_found_in_every_form_and_only_in_code() {
    let source = r##"
        use crate::{A, b::{self, x as y}}; use super::super::{c::D}; use super::sibling;
        fn f<'a>() { let _ = ('"', "\\", "\" crate::text", r#"" crate::raw"#); crate::e::g::<u8>() }
        // crate::comment
    "##;
    assert!(root_names(source, 2).into_iter().eq(["A", "b", "c", "e"]));
    let modules = modules_by_name("mod a; pub use a::{B, c::{D, E as F}};");
    assert!(modules.into_iter().eq(["B", "D", "F", "a"].map(|name| (name, "a"))));
    let uses = |user: &str, used: &str| (user.into(), [(used.into(), user.into())].into());
    let imports = [uses("a", "b"), uses("b", "c"), uses("c", "a"), uses("d", "a")].into();
    assert_eq!(circles(&imports), ["a uses b", "b uses c", "c uses a"]);
}
