//! A pid namespace, in which "every process" is one test's processes and no other's.

use std::{fs::File, io, os::fd::AsFd, process::Command};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Finished, Machine, Running, hsatrace};

/// Declare it before what runs in it: it ends only once all of that has been reaped.
pub struct PidNamespace {
    init: Running,
}

impl PidNamespace {
    /// Makes one that has only its first process.
    pub fn create() -> Self {
        let _back = WayBack;
        // SAFETY: it changes only where this thread's children are born.
        let result = unsafe { libc::unshare(libc::CLONE_NEWPID) };
        assert_eq!(result, 0, "{}", io::Error::last_os_error());
        Self { init: Running::spawn(&mut Command::new("cat")) }
    }

    /// Whatever `start` starts is born in it. `Running::pid` is still the pid outside.
    pub fn within<T>(&self, start: impl FnOnce() -> T) -> T {
        let _back = WayBack;
        bear_children_in(&format!("/proc/{}/ns/pid", self.init.pid()));
        start()
    }

    /// Has the next process or thread that starts in it take `pid`.
    pub fn give_next(&self, pid: u32) {
        let script = format!("echo {} >/proc/sys/kernel/ns_last_pid", pid - 1);
        self.within(|| Finished::run(Command::new("sh").args(["-c", &script]))).code(0);
    }

    /// hsatrace on `machine`, with the `/proc` of the namespace that it is started in.
    pub fn hsatrace(machine: &Machine) -> Command {
        let mut command = machine.command("unshare --mount-proc");
        command.arg(hsatrace("").get_program()).env_remove("SUDO_UID").env_remove("SUDO_GID");
        command
    }
}

struct WayBack;

impl Drop for WayBack {
    fn drop(&mut self) {
        bear_children_in("/proc/self/ns/pid");
    }
}

fn bear_children_in(path: &str) {
    let namespace = File::open(path).expect("a pid namespace");
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::ProcessID))
        .expect("our own namespace, or one below it");
}
