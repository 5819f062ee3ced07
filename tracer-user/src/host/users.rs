//! The machine's user accounts.

use std::{
    ffi::{CStr, CString},
    io,
};

use rustix::{process::Gid, thread::CapabilitySet};

use super::Status;

/// The user and group that ran us through sudo.
pub fn invoking_user() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    rustix::process::geteuid().is_root().then(|| id("SUDO_UID").zip(id("SUDO_GID")))?
}

/// The login name of a user.
pub fn name(uid: u32) -> Option<String> {
    Some(account(uid)?.0.to_string_lossy().into_owned())
}

/// The user that a login name or a number means.
pub fn uid(user: &str) -> Option<u32> {
    if let Ok(uid) = user.parse() {
        return Some(uid);
    }
    let name = CString::new(user).ok()?;
    let (mut text, mut found) = (vec![0; 16 << 10], std::ptr::null_mut());
    // SAFETY: `text` has the room that is claimed, and only a number is taken from the entry.
    unsafe {
        let mut entry: libc::passwd = std::mem::zeroed();
        libc::getpwnam_r(name.as_ptr(), &mut entry, text.as_mut_ptr(), text.len(), &mut found);
        (!found.is_null()).then_some(entry.pw_uid)
    }
}

/// A user's name and home.
pub fn account(uid: u32) -> Option<(CString, CString)> {
    let (mut text, mut found) = (vec![0; 16 << 10], std::ptr::null_mut());
    // SAFETY: the entry's strings point into `text`, which outlives their copying.
    unsafe {
        let mut entry: libc::passwd = std::mem::zeroed();
        libc::getpwuid_r(uid, &mut entry, text.as_mut_ptr(), text.len(), &mut found);
        (!found.is_null())
            .then(|| (CStr::from_ptr(entry.pw_name).into(), CStr::from_ptr(entry.pw_dir).into()))
    }
}

/// `/dev/kfd` is usually open only to the groups `render` and `video`.
pub fn groups_of(name: &CStr, gid: u32) -> Vec<u32> {
    let mut groups = vec![gid; 1 << 16];
    let mut count = groups.len() as i32;
    // SAFETY: the list has room for `count` groups.
    unsafe { libc::getgrouplist(name.as_ptr(), gid, groups.as_mut_ptr(), &mut count) };
    groups.truncate(count as usize);
    groups
}

/// Gives this thread, for good, the user and groups with which a process opens files.
pub fn open_files_as(pid: u32) -> io::Result<()> {
    let status = Status::of(pid)?;
    let ids = status.numbers("Uid:").next_back().zip(status.numbers("Gid:").next_back());
    let (uid, gid) = ids.ok_or(io::ErrorKind::InvalidData)?;
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let groups = Vec::from_iter(status.numbers("Groups:").map(Gid::from_raw));
    rustix::thread::set_thread_groups(&groups)?;
    // SAFETY: they take no pointer. Each gives the old value, so only a second call tells of
    // failure.
    let now = unsafe { [(); 2].map(|()| (libc::setfsgid(gid) as u32, libc::setfsuid(uid) as u32)) };
    (now[1] == (gid, uid)).then_some(()).ok_or(io::ErrorKind::PermissionDenied)?;
    // Root in a container has fewer rights than we have.
    let mut sets = rustix::thread::capabilities(None)?;
    sets.effective = CapabilitySet::empty();
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_named_if_they_exist() {
        assert_eq!([name(0), name(u32::MAX - 7)], [Some("root".into()), None]);
    }
}
