//! The names that GPUs are sold under.

use std::{fs, sync::LazyLock};

/// Where libdrm keeps its list: AMD's build of it, then the distribution's.
const LISTS: [&str; 2] = ["/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids"];

/// Servers often have no libdrm outside their containers, or one older than their GPUs.
const INSTINCT: &str = include_str!("instinct.ids");

/// The product with this PCI device id and revision.
pub fn name(device_id: u64, revision: Option<u64>) -> Option<String> {
    static INSTALLED: LazyLock<Vec<String>> =
        LazyLock::new(|| LISTS.iter().filter_map(|path| fs::read_to_string(path).ok()).collect());
    let mut lists = INSTALLED.iter().map(String::as_str).chain([INSTINCT]);
    lists.find_map(|list| look_up(list, device_id, revision)).map(str::to_owned)
}

/// Without a revision, a device has a name only if all of its revisions agree.
fn look_up(list: &str, device_id: u64, revision: Option<u64>) -> Option<&str> {
    let mut names = list.lines().filter_map(|line| {
        let mut columns = line.splitn(3, ',').map(str::trim);
        let mut hex = || u64::from_str_radix(columns.next()?, 16).ok();
        let listed = hex()? == device_id && (hex()? == revision.unwrap_or(0) || revision.is_none());
        columns.next().filter(|_| listed)
    });
    let first = names.next()?;
    names.all(|name| name == first).then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_given_only_where_it_is_certain() {
        let list = "# a, b\n1.0.0\n6860,\t00,\tMI25\n6860,\t03,\tV340\n740F,\t02,\tMI210\n";
        assert_eq!(look_up(list, 0x6860, Some(3)), Some("V340"));
        assert_eq!(look_up(list, 0x6860, Some(9)), None);
        assert_eq!(look_up(list, 0x6860, None), None);
        assert_eq!(look_up(list, 0x740f, None), Some("MI210"));
    }
}
