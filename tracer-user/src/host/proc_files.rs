//! Bounded reads of the files in `/proc/PID`.

use std::{
    fs::File,
    io::{self, Read},
};

/// The start of a file.
pub fn head(pid: u32, file: &str, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(format!("/proc/{pid}/{file}"))?.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A number of `stat`, counted from 1 as in proc(5).
pub fn stat_field(pid: u32, field: usize) -> Option<u64> {
    let stat = head(pid, "stat", 4096).ok()?;
    // The second field is a name, which may itself hold spaces and brackets.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(field - 3)?.parse().ok()
}

/// The text of `status`.
pub struct Status(String);

impl Status {
    pub fn of(pid: u32) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&head(pid, "status", 64 << 10)?).into_owned()))
    }

    /// The numbers on the line that starts with `label`.
    pub fn numbers(&self, label: &str) -> impl DoubleEndedIterator<Item = u32> {
        let line = self.0.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_default();
        line.split_whitespace().filter_map(|number| number.parse().ok())
    }
}
