//! Who a process is: its program and user, and its container, pod, job and rank.

use std::{fs, io};

use hsatrace_trace::{Owner, Process, secrets::mask_command, text::cut};

use super::{
    cgroup::{self, Placement},
    environment::Environment,
    pod,
    proc_files::{Status, head},
    processes, slurm,
};

const MAX_COMMAND_BYTES: usize = 64 << 10;
const MAX_LABEL_CHARS: usize = 64;

/// A process's record, but for its number in the session and its libraries. What we may not read
/// is unknown; the error is `NotFound` if there is no such process.
pub fn describe(pid: u32) -> io::Result<Process> {
    let status = Status::of(pid)?;
    let cgroups = cgroup::of(pid).unwrap_or_default();
    let placement = Placement::of(&cgroups);
    let (environment, cmdline) = (Environment::of(pid), cmdline(pid));
    let mut process = Process {
        owner: Owner { pid, process: 0 },
        ppid: status.numbers("PPid:").next().filter(|&ppid| ppid != 0),
        ns_pid: status.numbers("NStgid:").next_back(),
        uid: status.uid(),
        exe: fs::read_link(format!("/proc/{pid}/exe")).ok().map(|exe| exe.display().to_string()),
        command: command(&cmdline),
        label: title(&cmdline, || environment.is_wiped()),
        start_ns: processes::start_ns(pid),
        cgroup: placement.path.map(str::to_owned),
        container: placement.container.map(str::to_owned),
        ..Default::default()
    };
    pod::describe(&mut process, &placement);
    slurm::describe(&mut process, &placement, &environment);
    (process.rank, process.world_size) = environment.rank(process.job_step.as_deref());
    Ok(process)
}

/// The title that a process has now. Workers set theirs some time after they have loaded ROCm.
pub fn label(pid: u32) -> Option<String> {
    title(&cmdline(pid), || Environment::of(pid).is_wiped())
}

/// `slurm:81723`, `pod:ml/notebook` or `container:0123456789ab`, and whether its user could have
/// chosen that name. A name that they could not comes first.
pub fn workload(process: &Process) -> Option<(String, bool)> {
    let job = process.job.as_ref().map(|job| (format!("slurm:{job}"), process.job_verified));
    let pod = process.pod.as_ref().or(process.pod_uid.as_ref()).map(|pod| {
        let namespace = process.namespace.as_ref().map(|it| format!("{it}/")).unwrap_or_default();
        (format!("pod:{namespace}{pod}"), process.pod_verified)
    });
    let container = process.container.as_ref().map(|id| {
        (format!("container:{id:.12}"), process.cgroup.as_deref().map(|it| !cgroup::is_users(it)))
    });
    let names = job.into_iter().chain(pod).min_by_key(|name| name.1 == Some(false));
    names.or(container).map(|(name, is_verified)| (name, is_verified == Some(false)))
}

/// A name for a table, with `?` after it if its user could have chosen it.
pub fn marked((name, is_claimed): (String, bool)) -> String {
    if is_claimed { name + "?" } else { name }
}

fn cmdline(pid: u32) -> Vec<u8> {
    head(pid, "cmdline", MAX_COMMAND_BYTES + 1).unwrap_or_default()
}

fn command(cmdline: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(&cmdline[..cmdline.len().min(MAX_COMMAND_BYTES)]);
    // A process that has set its own title pads it with NULs.
    let text = text.trim_end_matches('\0');
    let mut words: Vec<_> = text.split_terminator('\0').map(String::from).collect();
    mask_command(&mut words);
    if let Some(last) = words.last_mut().filter(|_| cmdline.len() > MAX_COMMAND_BYTES) {
        last.push('…');
    }
    words
}

/// A title is one word, which is padded or has overwritten the environment.
fn title(cmdline: &[u8], is_wiped: impl FnOnce() -> bool) -> Option<String> {
    let (first, rest) = cmdline.split_at(cmdline.iter().position(|&byte| byte == 0)?);
    let has_scope = || first.windows(2).any(|pair| pair == b"::");
    let is_title =
        rest.iter().all(|&byte| byte == 0) && (rest.len() > 2 || has_scope() || is_wiped());
    is_title.then(|| command(first).pop())?.map(|title| cut(title.trim(), MAX_LABEL_CHARS))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::host::{clock::now_ns, scratch::Waiting};

    #[test]
    fn a_child_is_described() {
        let before = now_ns();
        let child = Waiting::with(&[("RANK", "3"), ("WORLD_SIZE", "8"), ("SLURM_PROCID", "0")]);
        let process = describe(child.pid()).unwrap();
        assert_eq!((process.ppid, process.ns_pid), (Some(std::process::id()), Some(child.pid())));
        assert_eq!(process.uid, Some(rustix::process::getuid().as_raw()));
        assert_eq!(process.command, ["/bin/cat", "-"]);
        assert_eq!(Path::new(&process.exe.unwrap()), fs::canonicalize("/bin/cat").unwrap());
        assert_eq!((process.rank, process.world_size), (Some(3), Some(8)));
        assert!((before - 10_000_000..now_ns()).contains(&process.start_ns.unwrap()));
        assert_eq!(describe(u32::MAX).unwrap_err().kind(), io::ErrorKind::NotFound);
    }

    #[test]
    fn commands_lose_their_padding_and_a_cut_is_marked() {
        assert_eq!(command(b"a\0\0b\xff\0\0\0"), ["a", "", "b\u{fffd}"]);
        assert!(command(b"").is_empty());
        assert!(command(&[b'x'; MAX_COMMAND_BYTES + 1])[0].ends_with("x…"));
    }

    #[test]
    fn only_a_title_is_a_label() {
        let cmdlines =
            ["VLLM::Worker_TP3\0", "x --token a\0\0\0", "python\0", "a::b\0c\0", "\0\0\0"];
        let labels =
            cmdlines.map(|cmdline| title(cmdline.as_bytes(), || false).unwrap_or_default());
        assert_eq!(labels, ["VLLM::Worker_TP3", "x --token ***", "", "", ""]);
        assert_eq!(title(b"a_long_title\0", || true).unwrap(), "a_long_title");
    }

    #[test]
    fn a_name_that_a_user_could_have_set_is_marked_and_yields_to_one_that_they_could_not() {
        let mut process =
            Process { job: Some("7".into()), job_verified: Some(false), ..Process::default() };
        assert_eq!(marked(workload(&process).unwrap()), "slurm:7?");
        (process.pod, process.pod_verified) = (Some("a".into()), Some(true));
        assert_eq!(marked(workload(&process).unwrap()), "pod:a");
    }
}
