//! Kernel names that fit a line and still differ from each other.

use std::collections::{BTreeMap, BTreeSet};

use super::printable;

/// At most `width` characters of the text, ending in `…` if it was cut.
pub fn cut(text: &str, width: usize) -> String {
    match text.chars().nth(width) {
        None => text.into(),
        Some(_) => text.chars().take(width.saturating_sub(1)).chain(['…']).collect(),
    }
}

/// A printable name of at most `width` characters for each demangled name. Names that differ
/// stay different.
pub fn short_names(names: &[impl AsRef<str>], width: usize) -> Vec<String> {
    let distinct: BTreeSet<&str> = names.iter().map(AsRef::as_ref).collect();
    let mut alike = BTreeMap::<String, Vec<(Vec<char>, &str)>>::new();
    for name in distinct {
        let plain = without_scopes(&printable(name));
        let group = alike.entry(cut(without_parameters(&plain), width)).or_default();
        group.push((plain.chars().collect(), name));
    }
    let (mut short, mut uses) = (BTreeMap::new(), BTreeMap::<String, usize>::new());
    for (shared, mut group) in alike {
        group.sort();
        for (place, (plain, name)) in group.iter().enumerate() {
            // In sorted order, the most similar name is a neighbour.
            let neighbours = [place.wrapping_sub(1), place + 1].map(|place| group.get(place));
            let common =
                |other: &[char]| plain.iter().zip(other).take_while(|(a, b)| a == b).count();
            let wanted = match neighbours.iter().flatten().map(|other| common(&other.0)).max() {
                Some(difference) => showing(plain, difference, width),
                None => shared.clone(),
            };
            short.insert(*name, unused(wanted, width, &mut uses));
        }
    }
    names.iter().map(|name| short[name.as_ref()].clone()).collect()
}

/// The name's start, and the words from the one that holds `difference`.
fn showing(name: &[char], difference: usize, width: usize) -> String {
    let head = width / 2;
    let earliest = difference.saturating_sub(width / 4);
    let word = name[..difference].iter().rposition(|c| !c.is_alphanumeric()).map_or(0, |at| at + 1);
    let from = word.max(earliest).min(name.len().saturating_sub(width.saturating_sub(head + 1)));
    if name.len() <= width || from <= head {
        return cut(&String::from_iter(name), width);
    }
    cut(&String::from_iter(name[..head].iter().chain(&['…']).chain(&name[from..])), width)
}

fn unused(wanted: String, width: usize, uses: &mut BTreeMap<String, usize>) -> String {
    let mut name = wanted.clone();
    while uses.contains_key(&name) {
        let count = uses.entry(wanted.clone()).or_default();
        *count += 1;
        let suffix = format!(" #{count}");
        name = cut(&wanted, width.saturating_sub(suffix.len())) + &suffix;
    }
    uses.insert(name.clone(), 1);
    name
}

fn without_scopes(name: &str) -> String {
    let name = name.strip_prefix("void ").unwrap_or(name).replace("(anonymous namespace)::", "");
    let mut plain = String::new();
    for (place, part) in name.split("::").enumerate() {
        if place > 0 {
            match plain.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len() {
                // A scope such as `f(int)::` says more than the lambda in it.
                kept if kept == plain.len() => plain.push(':'),
                kept => plain.truncate(kept),
            }
        }
        plain.push_str(part);
    }
    plain
}

fn without_parameters(name: &str) -> &str {
    let mut depth = 0;
    let opens = |c| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth == 0
    };
    match name.ends_with(')').then(|| name.rfind(opens)).flatten() {
        Some(start @ 1..) => &name[..start],
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cases;

    #[test]
    fn the_part_that_differs_is_kept() {
        let long = |op| format!("void at::vectorized_elementwise_kernel<4, at::Apply<{op}>>(int)");
        let names = [long("add"), long("mul"), "void ns::scale(float*, int)".into()];
        let expected = [
            "vectorized_elementwi…4, Apply<add>>(int)",
            "vectorized_elementwi…4, Apply<mul>>(int)",
        ];
        let names_at = |width| short_names(&names, width);
        assert_eq!(names_at(40), [expected[0], expected[1], "scale"]);
        assert_eq!(names_at(60)[0], "vectorized_elementwise_kernel<4, Apply<add>>");
    }

    #[test]
    fn property_names_fit_and_stay_distinct() {
        let parts = ["void ", "a::", "b::", "kernel", "<", ">", "(", ")", "é", "\n", " #2", "…"];
        for seed in cases(300) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let width = rng.usize(8..40);
            let name = |_| (0..rng.usize(..20)).map(|_| parts[rng.usize(..parts.len())]).collect();
            let names: Vec<String> = (0..40).map(name).collect();
            let short = short_names(&names, width);
            assert!(short.iter().all(|name| name.chars().count() <= width), "seed {seed}");
            let distinct = |names: &[String]| names.iter().collect::<BTreeSet<_>>().len();
            assert_eq!(distinct(&short), distinct(&names), "seed {seed}");
        }
    }
}
