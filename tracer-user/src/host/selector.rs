//! Sets of processes that are named by where they run.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Result, ensure};
use hsatrace_trace::{Owner, Process};

use super::{
    cgroup::{self, Membership, Placement},
    environment::Environment,
    pod::{self, PodName},
    proc_files::Status,
    slurm::{self, JobName},
    timeout::{Source, read_with_timeout},
};

const CGROUPS: &str = "/sys/fs/cgroup";

/// Which processes a command is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// Every process.
    All,
    /// Those in a cgroup or below it. The path may or may not start with `/sys/fs/cgroup`.
    Cgroup(PathBuf),
    Job(JobName),
    Pod(PodName),
}

/// What says that a process is in a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// Its cgroup, or the kubelet. This user runs it.
    Verified(Option<u32>),
    /// Its environment, which calls a verified job of this user a part of an array or a
    /// heterogeneous job.
    Related(Option<u32>),
    /// Only what its user can set.
    Claimed,
}

impl Proof {
    /// Whether this proof is believed beside `all`. A mere claim yields to the real job or pod.
    pub fn holds_among(self, all: &[Self]) -> bool {
        match self {
            Self::Verified(_) => true,
            Self::Related(uid) if all.contains(&Self::Verified(uid)) => true,
            Self::Related(_) => !all.iter().any(|proof| matches!(proof, Self::Verified(_))),
            Self::Claimed => all.iter().all(|proof| *proof == Self::Claimed),
        }
    }
}

impl Selector {
    /// Reads `--cgroup`, which must exist.
    pub fn cgroup(text: &str) -> Result<Self> {
        let path = Path::new(text.trim().trim_start_matches("0::"));
        ensure!(
            !text.trim().is_empty() && cgroup_exists(Path::new(CGROUPS), relative(path)),
            "there is no cgroup `{text}` under {CGROUPS}: `cat /proc/PID/cgroup` shows that of a \
             process, and `systemd-cgls` lists them all"
        );
        Ok(Self::Cgroup(path.to_owned()))
    }

    /// Whether a process is in the set now, whether or not it uses a GPU.
    pub fn matches(&self, pid: u32) -> bool {
        self.proof(pid).is_some()
    }

    /// Why a process is in the set, or `None` if it is not.
    pub fn proof(&self, pid: u32) -> Option<Proof> {
        let cgroups = || cgroup::of(pid).unwrap_or_default();
        let uid = || Status::of(pid).ok()?.uid();
        let mut process = Process { owner: Owner { pid, process: 0 }, ..Process::default() };
        match self {
            Self::All => Some(Proof::Verified(None)),
            Self::Cgroup(path) => {
                let is_in = cgroups().iter().any(|member| is_within(member, relative(path)));
                is_in.then_some(Proof::Verified(None))
            }
            Self::Job(job) => {
                // The environment is in the process's memory, which it can keep locked.
                let environment =
                    read_with_timeout(Source::Process(pid), move || Environment::of(pid));
                slurm::describe(&mut process, &Placement::of(&cgroups()), &environment.ok()?);
                job.holds(&process).then(|| match process.job_verified {
                    Some(true) if job.is_own_id(&process) => Proof::Verified(uid()),
                    Some(true) => Proof::Related(uid()),
                    _ => Proof::Claimed,
                })
            }
            Self::Pod(name) => {
                pod::describe(&mut process, &Placement::of(&cgroups()));
                name.holds(&process).then_some(match process.pod_verified {
                    Some(true) => Proof::Verified(None),
                    _ => Proof::Claimed,
                })
            }
        }
    }
}

fn relative(path: &Path) -> &Path {
    [CGROUPS, "/"].iter().find_map(|top| path.strip_prefix(top).ok()).unwrap_or(path)
}

fn cgroup_exists(mount: &Path, path: &Path) -> bool {
    let is_cgroup = |top: &Path| top.join(path).join("cgroup.procs").exists();
    // Version 1 has a directory for each hierarchy, whose name the path may leave out.
    let in_a_hierarchy = || {
        let mut hierarchies = fs::read_dir(mount).into_iter().flatten().flatten();
        !mount.join("cgroup.procs").exists() && hierarchies.any(|entry| is_cgroup(&entry.path()))
    };
    path.components().all(|part| matches!(part, Component::Normal(_)))
        && (is_cgroup(mount) || in_a_hierarchy())
}

fn is_within(member: &Membership, wanted: &Path) -> bool {
    let path = Path::new(member.path.trim_start_matches('/'));
    let hierarchy = match member.controllers.trim_start_matches("name=") {
        "" => "unified",
        controllers => controllers,
    };
    let mut dirs = ["", hierarchy].into_iter().chain(hierarchy.split(','));
    dirs.any(|dir| Path::new(dir).join(path).starts_with(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::scratch::{Waiting, tree};

    #[test]
    fn a_cgroup_matches_however_it_is_typed() {
        let within = |line, typed| is_within(&cgroup::parse(line)[0], relative(Path::new(typed)));
        for typed in ["a.slice/b", "/a.slice/b/", "/sys/fs/cgroup/a.slice//b", "/a.slice", "/"] {
            assert!(within("0::/a.slice/b/c", typed) && within("2:cpu,cpuacct:/a.slice/b", typed));
        }
        assert!(within("2:cpu,cpuacct:/a/b", "/sys/fs/cgroup/cpu/a"));
        assert!(!within("2:cpu,cpuacct:/a/b", "/sys/fs/cgroup/memory/a"));
        assert!(!within("0::/a.slice/bc", "/a.slice/b") && !within("0::/a", "/a/b"));
    }

    #[test]
    fn a_cgroup_must_exist() {
        let v1 = tree(&[("memory/a/cgroup.procs", "")]);
        let v2 = tree(&[("cgroup.procs", ""), ("a/cgroup.procs", ""), ("a/b/cgroup.procs", "")]);
        let exists = |mount: &Path, path| cgroup_exists(mount, Path::new(path));
        assert_eq!(["a", "memory/a", "b"].map(|path| exists(v1.path(), path)), [true, true, false]);
        assert_eq!(
            ["a/b", "b", "a/../a"].map(|path| exists(v2.path(), path)),
            [true, false, false]
        );
        let error = Selector::cgroup("/no/such").unwrap_err().to_string();
        assert!(error.contains("`/no/such`") && error.contains("/proc/PID/cgroup"), "{error}");
    }

    #[test]
    fn a_child_matches_its_own_cgroup_and_job() {
        let child = Waiting::with(&[
            ("SLURM_JOB_ID", "12"),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_ARRAY_JOB_ID", "10"),
            ("SLURM_ARRAY_TASK_ID", "2"),
        ]);
        let matches = |selector: Selector| selector.matches(child.pid());
        let own = &cgroup::of(child.pid()).unwrap()[0].path;
        assert!(matches(Selector::Cgroup(own.into())));
        assert!(!matches(Selector::Cgroup("/no/such".into())));
        let is_of = |job: &&str| matches(Selector::Job(JobName::parse(job).unwrap()));
        assert!([" 12", "12.0", "10_2"].iter().all(is_of));
        assert!(!["1", "12.1", "10_3"].iter().any(is_of));
        assert!(!matches(Selector::Pod(PodName::parse("train-0").unwrap())));
    }

    #[test]
    fn a_claim_is_believed_only_where_the_real_job_is_not() {
        use Proof::*;
        let all = [Verified(Some(1)), Related(Some(1)), Related(Some(2)), Claimed];
        assert_eq!(all.map(|proof| proof.holds_among(&all)), [true, true, false, false]);
        assert_eq!(all.map(|proof| proof.holds_among(&all[1..])), [true, true, true, false]);
        assert!(Claimed.holds_among(&[Claimed]));
    }
}
