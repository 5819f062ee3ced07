//! Kernel names, spelt as rocprofv3 spells them.

mod cost;
mod parse;

use std::{
    ffi::{CStr, CString, c_char, c_int},
    ptr,
};

/// A longer symbol stays mangled. The longest in PyTorch and its libraries has about 500 bytes.
const MAX_SYMBOL_BYTES: usize = 4096;
/// A symbol with a longer name stays mangled. Real names reach about 2,000 bytes.
const MAX_NAME_BYTES: usize = 64 << 10;

// Named in full, since the plain `libstdc++.so` comes only with a C++ compiler.
#[link(name = "libstdc++.so.6", kind = "dylib", modifiers = "+verbatim")]
unsafe extern "C" {
    fn __cxa_demangle(
        symbol: *const c_char,
        buffer: *mut c_char,
        length: *mut usize,
        status: *mut c_int,
    ) -> *mut c_char;
}

/// The name of a kernel or function: its symbol without a final `.kd`, demangled if it is C++.
///
/// Safe on hostile symbols: one that might take long to demangle stays mangled.
pub fn demangle(symbol: &str) -> String {
    let symbol = symbol.strip_suffix(".kd").unwrap_or(symbol);
    // Without the prefix, a kernel called `f` would be read as the type `float`.
    let is_cxx = symbol.starts_with("_Z") && symbol.len() <= MAX_SYMBOL_BYTES;
    let name = is_cxx
        .then(|| CString::new(symbol).ok())
        .flatten()
        .filter(|_| cost::cost(symbol).is_some())
        .and_then(|text| cxa_demangle(&text));
    name.unwrap_or_else(|| symbol.to_owned())
}

/// A name without its return type, namespaces, template arguments and parameters.
pub fn truncate(name: &str) -> &str {
    let mut rest = name.trim_end_matches(' ');
    while let Some(shorter) = without_last_brackets(rest) {
        rest = shorter.trim_end_matches(' ');
    }
    rest.rsplit([' ', ':']).next().filter(|word| !word.is_empty()).unwrap_or(name)
}

fn without_last_brackets(text: &str) -> Option<&str> {
    let close = text.bytes().next_back()?;
    let open = match close {
        b')' => b'(',
        b'>' => b'<',
        b']' => b'[',
        _ => return None,
    };
    let mut depth = 0;
    let start = text.bytes().rposition(|byte| {
        depth += isize::from(byte == close) - isize::from(byte == open);
        depth == 0
    })?;
    Some(&text[..start])
}

fn cxa_demangle(symbol: &CStr) -> Option<String> {
    let mut status = 0;
    // SAFETY: the symbol ends in NUL. With no buffer given, the result is null or a string from
    // `malloc`, which is copied before it is freed.
    unsafe {
        let name = __cxa_demangle(symbol.as_ptr(), ptr::null_mut(), ptr::null_mut(), &mut status);
        if name.is_null() {
            return None;
        }
        let text = CStr::from_ptr(name);
        let copy = (text.count_bytes() <= MAX_NAME_BYTES).then(|| text.to_string_lossy().into());
        libc::free(name.cast());
        copy
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Read};

    use hsatrace_trace::testing::{cases, shared_data};

    use super::*;

    /// The back-reference to the substitution of this number.
    fn reference(number: usize) -> String {
        let digit = |n| char::from_digit(n as u32, 36).unwrap().to_ascii_uppercase();
        match number.checked_sub(1) {
            None => "S_".into(),
            Some(n @ ..36) => format!("S{}_", digit(n)),
            Some(n) => format!("S{}{}_", digit(n / 36), digit(n % 36)),
        }
    }

    fn by_libstdcxx(symbol: &str) -> Option<String> {
        cxa_demangle(&CString::new(symbol).unwrap())
    }

    /// Each `@` is a type. `S` and `T` before a `#` are references, with a number to be chosen.
    const TYPES: &str = "i y Dn 1a 3abc Sa Ss S# S# S# S# T# T# P@ R@ O@ K@ VK@ M1a@ A3_@ F@@E \
        KF@vRE Dp@ Dv4_@ U2as@ u1x 1aI@@E 1aIJ@@EE 1aIJEE S#I@E T#I@E SaI@E St1aI@E St1a N1a1bE \
        NS#1bE NS#I@EE NT#1bE NSt1aI@E1bE N1aB1tI@E1bE N1aUt_E N1aUl@E_E N1a1bMUl@E0_E Z1gI@Ev@E1a \
        ZN1aC1E@EUl@E_ ZNK1aclI@EE@@E1b_0 ZL1gvEUt_ 1aIL@1EE 1aIL_Z1gI@Ev@EE 1aIXT#EE 1aIXst@EE \
        1aIXsr1bI@EE1cEE 1aIXsrN1bI@EE1cEE 1aIXsrT#1cEE 1aIXspT#EE DTclfp_cv@_EEE DTdtfp_1aI@EE \
        DTplsc@fp0_sZT#E AT#_@";

    fn random_type(rng: &mut fastrand::Rng, depth: u32) -> String {
        let forms = TYPES.split(' ').filter(|form| depth > 0 || !form.contains('@'));
        let form = rng.choice(forms.collect::<Vec<_>>()).unwrap();
        let fill = |c| match c {
            '@' => random_type(rng, depth - 1),
            '#' => ["_", "_", "0_", "1_"][rng.usize(..4)].into(),
            _ => c.to_string(),
        };
        form.chars().map(fill).collect()
    }

    fn random_symbol(rng: &mut fastrand::Rng) -> String {
        let [a, b, c, d, e] = [(); 5].map(|()| random_type(rng, 2));
        format!("_ZN1n1m1fI{a}J{b}{c}EiEEv{d}{e}")
    }

    /// Requires that the bound is one, and that libstdc++ has just as many substitutions. Gives
    /// whether both could read the symbol.
    #[track_caller]
    fn agrees_with_libstdcxx(symbol: &str) -> bool {
        let Some(bound) = cost::expansion(symbol) else { return false };
        let Some(name) = by_libstdcxx(symbol) else { return false };
        assert!(name.len() <= bound, "{symbol} has more than {bound} bytes");
        let count = parse::parse(symbol).unwrap().substitutions.len();
        let has = |number| by_libstdcxx(&format!("{symbol}{}", reference(number))).is_some();
        assert!(!has(count), "{symbol} has more than {count} substitutions");
        // A template parameter may stand for nothing where it is appended.
        let may_be_unprintable = symbol.contains('T');
        assert!(
            count == 0 || may_be_unprintable || has(count - 1),
            "{symbol} has fewer than {count}"
        );
        true
    }

    #[test]
    fn property_back_references_are_followed_as_libstdcxx_follows_them() {
        for seed in cases(20) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut compared = 0;
            for _ in 0..500 {
                let mut symbol = random_symbol(&mut rng);
                compared += usize::from(agrees_with_libstdcxx(&symbol));
                // Damage finds the forms that the two read differently.
                let (at, with) = (rng.usize(2..symbol.len()), rng.usize(2..symbol.len()));
                let piece = symbol[with..symbol.len().min(with + rng.usize(..4))].to_owned();
                symbol.replace_range(at..at + rng.usize(..2), &piece);
                agrees_with_libstdcxx(&symbol);
            }
            assert!(compared >= 100, "seed {seed}: only {compared} were compared");
        }
    }

    #[test]
    fn property_a_symbol_that_doubles_stays_mangled_whatever_surrounds_it() {
        let forms =
            ["1PI@@E", "PF@@E", "M@@", "1PIJ@@EE", "N1PI@E1QI@EE", "Z1g@@E1a", "DTplst@st@E"];
        for seed in cases(200) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut symbol = loop {
                let start = random_symbol(&mut rng) + "1X";
                if parse::parse(&start).is_some() {
                    break start;
                }
            };
            for _ in 0..40 {
                let last = parse::parse(&symbol).unwrap().substitutions.len() - 1;
                symbol += &forms[rng.usize(..forms.len())].replace('@', &reference(last));
            }
            assert_eq!(demangle(&symbol), symbol, "seed {seed}");
        }
    }

    #[test]
    fn packs_and_parameters_that_multiply_stay_mangled() {
        let pack = format!("_Z1fIJ{}EEv", "i".repeat(100));
        assert_eq!(demangle(&format!("{pack}DpT_")).matches("int").count(), 200);
        let nested_packs = format!("{pack}{}T_{}", "Dp1aIT_".repeat(8), "E".repeat(8));
        // An empty pack prints nothing, but its pattern is searched.
        let pattern = (1..36).map(|n| format!("S0_I{0}{0}E", reference(n + 1)));
        let silent = format!("_Z1fIJEEvDpFv1PIiiE{}T_E", pattern.collect::<String>());
        let parameters = format!("_Z1f{}i{}", "Z1gI".repeat(30), "EvT_T_T_E1a".repeat(30));
        let deep = format!("_Z1f{}i{}", "P".repeat(3000), "S_".repeat(30));
        for symbol in [nested_packs, silent, parameters, deep] {
            assert_eq!(demangle(&symbol), symbol);
        }
    }

    /// `f(P<int, int>, P<that, that>, …)`: each parameter is twice as long as the one before.
    fn doubling(levels: usize) -> String {
        let parameters = (1..=levels).map(|n| format!("S_I{0}{0}E", reference(n)));
        format!("_Z1f1PIiiE{}", parameters.collect::<String>())
    }

    #[test]
    fn cxx_symbols_are_demangled_and_others_kept() {
        assert_eq!(demangle("_ZN2at4fillIfEEvPT_.kd"), "void at::fill<float>(float*)");
        for plain in ["f", "Cijk_Ailk", "_Znonsense", "_Z1f\0v", ""] {
            assert_eq!(demangle(plain), plain);
        }
    }

    #[test]
    fn a_symbol_that_expands_exponentially_stays_mangled() {
        assert_eq!(demangle(&doubling(1)), "f(P<int, int>, P<P<int, int>, P<int, int> >)");
        assert!(demangle(&doubling(8)).starts_with("f(P<int, int>, "));
        assert_eq!(demangle(&doubling(36)), doubling(36));
    }

    #[test]
    fn truncation_keeps_the_last_word() {
        assert_eq!(
            truncate("void at::(anonymous namespace)::k<a<1>, b>(int (*)()) [clone .x]"),
            "k"
        );
        assert_eq!(truncate("plain"), "plain");
        assert_eq!(truncate("(odd)"), "(odd)");
    }

    #[test]
    fn property_any_symbol_gives_a_bounded_name() {
        let pieces = ["I", "E", "N", "S_", "S0_", "T_", "Dp", "1a", "J", "F", "P", "i", "é", ")"];
        for seed in cases(300) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let tail = (0..rng.usize(..40)).map(|_| pieces[rng.usize(..pieces.len())]);
            let name = demangle(&format!("_Z1f{}", tail.collect::<String>()));
            assert!((1..=MAX_NAME_BYTES).contains(&truncate(&name).len()), "seed {seed}");
        }
    }

    #[test]
    #[ignore = "reads ../shared/data"]
    fn shared_data_names_match_rocprofv3() {
        let mut table = String::new();
        let file = File::open(shared_data("kernel-names.tsv.gz")).unwrap();
        flate2::read::GzDecoder::new(file).read_to_string(&mut table).unwrap();
        let rows: Vec<Vec<_>> =
            table.lines().skip(1).map(|row| row.split('\t').collect()).collect();
        assert_eq!(rows.len(), 9883);
        // The libstdc++ that rocprofv3 ran with was too old for these twelve.
        for row in rows.iter().filter(|row| !row[0].contains(".intern.")) {
            let (name, symbol) = (demangle(row[0]), row[0].trim_end_matches(".kd"));
            assert!(!symbol.starts_with("_Z") || agrees_with_libstdcxx(symbol), "{symbol}");
            assert_eq!(name, row[1]);
            assert_eq!(truncate(&name), row[2].strip_suffix(".kd").unwrap_or(row[2]));
        }
    }
}
