//! Kernel names, spelt as rocprofv3 spells them.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    io, mem, ptr,
};

/// A longer symbol stays mangled. The longest in PyTorch and its libraries has about 500 bytes.
const MAX_SYMBOL_BYTES: usize = 4096;
/// A symbol with a longer name stays mangled. Real names reach about 2,000 bytes.
const MAX_NAME_BYTES: usize = 64 << 10;
/// A symbol that might expand to more than this is first tried in a child process.
const SAFE_EXPANSION_BYTES: f64 = 1e6;
/// The CPU time of such a trial. A real symbol needs about a thousandth of it.
const TRIAL_MICROSECONDS: libc::suseconds_t = 20_000;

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
/// Safe on hostile symbols. One with many back-references costs a `fork`, so name a kernel when
/// it is first used, not every kernel of a library.
pub fn demangle(symbol: &str) -> String {
    let symbol = symbol.strip_suffix(".kd").unwrap_or(symbol);
    // Without the prefix, a kernel called `f` would be read as the type `float`.
    let is_cxx = symbol.starts_with("_Z") && symbol.len() <= MAX_SYMBOL_BYTES;
    let name = is_cxx
        .then(|| CString::new(symbol).ok())
        .flatten()
        .filter(|text| worst_expansion(symbol) <= SAFE_EXPANSION_BYTES || passes_trial(text))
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

/// Errs far on the high side: each back-reference (`S1_`, `T_`) can double all that came before
/// it, and each pack expansion can repeat it once for every byte of the symbol.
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

/// Whether the demangler gives a name in good time. It takes no limit and cannot be interrupted,
/// and 300 bytes can keep it busy for years, so only a process of its own can find out.
fn passes_trial(symbol: &CStr) -> bool {
    // SAFETY: the child makes system calls on its own locals and uses `malloc`, which glibc keeps
    // usable across a fork. It never returns, and runs no destructor of the parent's.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            let mut timer: libc::itimerval = mem::zeroed();
            timer.it_value.tv_usec = TRIAL_MICROSECONDS;
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(libc::SIGVTALRM, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
            let timed = libc::setitimer(libc::ITIMER_VIRTUAL, &timer, ptr::null_mut()) == 0;
            libc::_exit(c_int::from(!(timed && cxa_demangle(symbol).is_some())));
        }
        child
    };
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    while child > 0 && unsafe { libc::waitpid(child, &mut status, 0) } < 0 {
        if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            return false;
        }
    }
    status == 0
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Read};

    use hsatrace_trace::testing::{cases, shared_data};

    use super::*;

    /// `f(P<int, int>, P<that, that>, …)`: each parameter is twice as long as the one before.
    fn doubling(levels: u32) -> String {
        let digit = |n| char::from_digit(n, 36).unwrap().to_ascii_uppercase();
        let parameters = (0..levels).map(|n| format!("S_IS{0}_S{0}_E", digit(n)));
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
        assert!(worst_expansion(&doubling(8)) > SAFE_EXPANSION_BYTES);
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
            let name = demangle(row[0]);
            assert_eq!(name, row[1]);
            assert_eq!(truncate(&name), row[2].strip_suffix(".kd").unwrap_or(row[2]));
        }
    }
}
