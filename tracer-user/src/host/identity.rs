//! Who a process is: its program and user, and its container, pod, job and rank.

use std::{fs, hash::BuildHasher, io, path::Path};

use hsatrace_trace::{Owner, Process};
use rustc_hash::FxBuildHasher;

use super::{
    cgroup::{self, Placement},
    patience::{self, Source},
    proc_files::{Status, head},
    processes,
    root::Root,
};

const MAX_COMMAND_BYTES: usize = 64 << 10;
const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;

/// The variables of a rank and of the number of ranks. Launchers start one another, as `srun`
/// does `torchrun`, so the innermost comes first.
const RANK_VARIABLES: [(&str, &str); 6] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

/// A process's record, but for its number in the session and its libraries. What we may not read
/// is unknown; the error is `NotFound` if there is no such process.
pub fn describe(pid: u32) -> io::Result<Process> {
    let status = Status::of(pid)?;
    let cgroups = cgroup::of(pid).unwrap_or_default();
    let placement = Placement::of(&cgroups);
    let environment = Environment::of(pid);
    let (rank, world_size) = environment.rank();
    let pod = Pod::of(pid, &placement);
    Ok(Process {
        owner: Owner { pid, process: 0 },
        ppid: status.numbers("PPid:").next().filter(|&ppid| ppid != 0),
        ns_pid: status.numbers("NStgid:").next_back(),
        uid: status.numbers("Uid:").next(),
        exe: fs::read_link(format!("/proc/{pid}/exe")).ok().map(|exe| exe.display().to_string()),
        command: command(&head(pid, "cmdline", MAX_COMMAND_BYTES + 1).unwrap_or_default()),
        start_ns: processes::start_ns(pid),
        cgroup: placement.path.map(str::to_owned),
        container: placement.container.map(str::to_owned),
        pod: pod.name,
        namespace: pod.namespace,
        job: environment.job(&placement),
        rank,
        world_size,
        ..Default::default()
    })
}

/// The Slurm partition that a process's environment names.
pub fn partition(pid: u32) -> Option<String> {
    Environment::of(pid).text("SLURM_JOB_PARTITION").map(str::to_owned)
}

fn command(cmdline: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(&cmdline[..cmdline.len().min(MAX_COMMAND_BYTES)]);
    // A process that has set its own title pads it with NULs.
    let cut = if cmdline.len() > MAX_COMMAND_BYTES { "…" } else { "" };
    (text.trim_end_matches('\0').to_owned() + cut)
        .split_terminator('\0')
        .map(String::from)
        .collect()
}

/// The environment that a process started with. Only job and rank variables are read from it.
pub(super) struct Environment(Vec<u8>);

impl Environment {
    pub fn of(pid: u32) -> Self {
        Self(head(pid, "environ", MAX_ENVIRONMENT_BYTES).unwrap_or_default())
    }

    fn text(&self, name: &str) -> Option<&str> {
        let mut variables = self.0.split(|&byte| byte == 0);
        let value = variables.find_map(|v| v.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(str::from_utf8(value).ok()?.trim())
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok()
    }

    /// The Slurm job. The cgroup outranks the variables, which a user can set.
    pub fn job(&self, placement: &Placement) -> Option<String> {
        let claimed = || self.number("SLURM_JOB_ID").or_else(|| self.number("SLURM_JOBID"));
        placement.job.map(str::to_owned).or_else(|| Some(claimed()?.to_string()))
    }

    fn rank(&self) -> (Option<u32>, Option<u32>) {
        let launcher = RANK_VARIABLES.iter().find(|(rank, _)| self.number(rank).is_some());
        launcher.map_or((None, None), |(rank, size)| (self.number(rank), self.number(size)))
    }
}

/// A Kubernetes pod.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Pod {
    pub namespace: Option<String>,
    pub name: Option<String>,
}

impl Pod {
    pub fn of(pid: u32, placement: &Placement) -> Self {
        let Some(uid) = &placement.pod_uid else { return Self::default() };
        let inside = move || Self::from_inside(Path::new(&format!("/proc/{pid}/root")));
        Self::from_kubelet(Path::new("/"), uid)
            .or_else(|| patience::ask(Source::Pod(FxBuildHasher.hash_one(uid)), inside).ok()?)
            .unwrap_or_default()
    }

    /// The kubelet keeps each pod's logs in `NAMESPACE_NAME_UID`.
    fn from_kubelet(root: &Path, uid: &str) -> Option<Self> {
        let dirs = Root::open(root).ok()?.list("var/log/pods").ok()?;
        let dir = dirs.iter().find_map(|dir| dir.strip_suffix(uid)?.strip_suffix('_'))?;
        let (namespace, name) = dir.split_once('_')?;
        Some(Self { namespace: Some(namespace.to_owned()), name: Some(name.to_owned()) })
    }

    fn from_inside(root: &Path) -> Option<Self> {
        let files = Root::open(root).ok()?;
        let name = |path| files.value(path).filter(|name: &String| (1..=253).contains(&name.len()));
        Some(Self {
            namespace: name("var/run/secrets/kubernetes.io/serviceaccount/namespace"),
            name: name("etc/hostname"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{
        clock::now_ns,
        scratch::{Waiting, tree},
    };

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
    fn the_cgroup_outranks_the_environment_and_launchers_are_not_mixed() {
        let text = b"LOCAL_RANK=1\0RANK=x\0SLURM_JOB_ID=5\0PMI_RANK=2\0SLURM_NTASKS=4\0";
        let environment = Environment(text.into());
        assert_eq!(environment.rank(), (Some(2), None));
        assert_eq!(environment.job(&Placement::default()).unwrap(), "5");
        let placed = Placement { job: Some("42"), ..Default::default() };
        assert_eq!(environment.job(&placed).unwrap(), "42");
    }

    #[test]
    fn commands_lose_their_padding_and_a_cut_is_marked() {
        assert_eq!(command(b"a\0\0b\xff\0\0\0"), ["a", "", "b\u{fffd}"]);
        assert!(command(b"").is_empty());
        assert!(command(&[b'x'; MAX_COMMAND_BYTES + 1])[0].ends_with("x…"));
    }

    #[test]
    fn a_pod_is_named_by_the_kubelet_or_from_inside() {
        let root = tree(&[
            ("var/log/pods/ml_train-0_12-34/main/0.log", ""),
            ("etc/hostname", "train-0\n"),
            ("var/run/secrets/kubernetes.io/serviceaccount/namespace", "ml"),
        ]);
        let pod = Some(Pod { namespace: Some("ml".into()), name: Some("train-0".into()) });
        assert_eq!(Pod::from_kubelet(root.path(), "12-34"), pod);
        assert_eq!(Pod::from_kubelet(root.path(), "34"), None);
        assert_eq!(Pod::from_inside(root.path()), pod);
    }
}
