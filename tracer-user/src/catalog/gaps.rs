//! What a library exports and the tables lack, for `cargo xtask catalog`.

use std::{collections::BTreeSet, fs::File, io, path::Path};

use object::{Object, ObjectSymbol, ReadCache, SymbolKind};

use super::{Family, LIBRARIES};

/// The names of the library's API functions that have no row. Not a stable interface.
pub fn catalog_gaps(library: &Path) -> io::Result<BTreeSet<String>> {
    let file = ReadCache::new(File::open(library)?);
    let elf = object::File::parse(&file).map_err(|_| io::Error::other("it is not an ELF file"))?;
    let functions = elf.dynamic_symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
    let exports = functions.filter(ObjectSymbol::is_definition).flat_map(|symbol| symbol.name());
    let exports: BTreeSet<_> = exports.collect();
    let mut families = Family::ALL.to_vec();
    families.retain(|family| exports.contains(family.signature_symbol()));
    if families.is_empty() {
        return Err(io::Error::other("it is not ROCr, HIP, roctx or RCCL"));
    }
    let gaps = families.into_iter().flat_map(|family| {
        let owned = exports.iter().filter(move |symbol| family.owns(symbol));
        let names = owned.map(move |symbol| family.api_name(symbol));
        names.filter(move |name| !LIBRARIES[family as usize].contains_key(name))
    });
    Ok(gaps.map(String::from).collect())
}
