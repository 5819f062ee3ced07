//! Where in the kernel a thread sleeps. Only root may know.

use std::fs;

use hsatrace_trace::{Address, Frame, FrameKind};

use super::threads::Syscall;

/// The frames of a thread that is in the GPU's driver or cannot be interrupted. Those of other
/// sleeps say no more than their system call does.
pub(super) fn frames(
    pid: u32,
    tid: u32,
    state: Option<char>,
    syscall: Option<Syscall>,
) -> Vec<Frame> {
    let is_in_driver = |call: Syscall| {
        let file = || fs::read_link(format!("/proc/{pid}/task/{tid}/fd/{}", call.args[0] as u32));
        call.number == libc::SYS_ioctl as u64
            && file().is_ok_and(|path| path.starts_with("/dev/kfd") || path.starts_with("/dev/dri"))
    };
    if state != Some('D') && !syscall.is_some_and(is_in_driver) {
        return Vec::new();
    }
    let text = fs::read_to_string(format!("/proc/{pid}/task/{tid}/stack")).unwrap_or_default();
    text.lines().filter_map(parse).collect()
}

fn parse(line: &str) -> Option<Frame> {
    let mut words = line.split_whitespace().skip(1);
    let (function, place) = words.next()?.split_once("+0x")?;
    Some(Frame {
        function: Some(function.to_owned()),
        file: words.next().map(|module| module.trim_matches(['[', ']']).to_owned()),
        offset: Address(u64::from_str_radix(place.split('/').next()?, 16).ok()?),
        kind: FrameKind::Kernel,
        line: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_a_function_and_its_module() {
        let frame = parse("[<0>] kfd_wait_on_events+0x32b/0x560 [amdgpu]").unwrap();
        assert_eq!(frame.function.unwrap(), "kfd_wait_on_events");
        assert_eq!((frame.file.as_deref(), frame.offset), (Some("amdgpu"), Address(0x32b)));
        assert_eq!(parse("[<0>] do_syscall_64+0x15a/0x340").unwrap().file, None);
        assert_eq!(parse("[<0>] 0xffffffffffffffff"), None);
    }
}
