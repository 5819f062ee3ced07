//! Sets of processes that are named by where they run.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Result, bail, ensure};

use super::{
    cgroup::{self, Membership, Placement},
    identity::{Environment, Pod},
};

const CGROUPS: &str = "/sys/fs/cgroup";

/// Which processes a command is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// Every process.
    All,
    /// Those in a cgroup or below it. The path may or may not start with `/sys/fs/cgroup`.
    Cgroup(PathBuf),
    /// Those of a Slurm job: `ID`, or as `squeue` prints an array's task or a step, `ID_N` or `ID.N`.
    Job(String),
    /// Those of a Kubernetes pod.
    Pod {
        /// With none, a pod of this name in any namespace.
        namespace: Option<String>,
        /// The pod's name.
        name: String,
    },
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

    /// Reads `--job`.
    pub fn job(text: &str) -> Result<Self> {
        ensure!(
            Job::parse(text).is_some(),
            "`{text}` is not a Slurm job: give its number, such as 1234, as `squeue` shows it"
        );
        Ok(Self::Job(text.trim().to_owned()))
    }

    /// Reads `--pod`: `[NAMESPACE/]NAME`, or `pod/NAME` as `kubectl get -o name` prints it.
    pub fn pod(text: &str) -> Result<Self> {
        let (namespace, name) = match text.trim().split('/').collect::<Vec<_>>()[..] {
            [name] | ["pod" | "pods", name] if !name.is_empty() => (None, name),
            [namespace, name] if !namespace.is_empty() && !name.is_empty() => {
                (Some(namespace.to_owned()), name)
            }
            _ => bail!("`{text}` is not a pod: give NAME or NAMESPACE/NAME"),
        };
        Ok(Self::Pod { namespace, name: name.to_owned() })
    }

    /// Whether a process is in the set now, whether or not it uses a GPU.
    pub fn matches(&self, pid: u32) -> bool {
        let cgroups = || cgroup::of(pid).unwrap_or_default();
        match self {
            Self::All => true,
            Self::Cgroup(path) => cgroups().iter().any(|member| is_within(member, relative(path))),
            Self::Job(text) => Job::parse(text)
                .is_some_and(|job| job.holds(&Placement::of(&cgroups()), &Environment::of(pid))),
            Self::Pod { namespace, name } => {
                let pod = Pod::of(pid, &Placement::of(&cgroups()));
                pod.name.as_ref() == Some(name)
                    && (namespace.is_none() || pod.namespace == *namespace)
            }
        }
    }
}

/// A job as people name it.
enum Job {
    Whole(u32),
    Step(u32, u32),
    ArrayTask(u32, u32),
}

impl Job {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let Some((id, part)) = text.split_once(['.', '_']) else {
            return text.parse().ok().map(Self::Whole);
        };
        let kind = if text.contains('.') { Self::Step } else { Self::ArrayTask };
        Some(kind(id.parse().ok()?, part.parse().ok()?))
    }

    fn holds(&self, placement: &Placement, environment: &Environment) -> bool {
        let is = |name, value| environment.number(name) == Some(value);
        let in_job = |id: u32| environment.job(placement) == Some(id.to_string());
        match *self {
            Self::Whole(id) => in_job(id),
            Self::Step(id, step) => in_job(id) && is("SLURM_STEP_ID", step),
            // Each task is a job with an id of its own, which is all that its cgroup tells.
            Self::ArrayTask(id, task) => {
                is("SLURM_ARRAY_JOB_ID", id) && is("SLURM_ARRAY_TASK_ID", task)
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
        assert!([" 12", "12.0", "10_2"].iter().all(|job| matches(Selector::job(job).unwrap())));
        assert!(!["1", "12.1", "10_3"].iter().any(|job| matches(Selector::job(job).unwrap())));
        assert!(!matches(Selector::pod("train-0").unwrap()));
        assert!(Selector::job("train").is_err());
    }

    #[test]
    fn pods_are_read_as_kubectl_prints_them() {
        let pod = |namespace: Option<&str>| Selector::Pod {
            namespace: namespace.map(String::from),
            name: "a".into(),
        };
        let read = ["a ", "pod/a", "ml/a"].map(|text| Selector::pod(text).unwrap());
        assert_eq!(read, [pod(None), pod(None), pod(Some("ml"))]);
        assert!(["", "ml/", "a/b/c"].iter().all(|text| Selector::pod(text).is_err()));
    }
}
