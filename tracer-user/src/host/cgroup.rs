//! What a process's cgroups say of its container, pod and job.

use std::{fs, io};

/// A line of `/proc/PID/cgroup`.
pub struct Membership {
    /// The controllers of a version 1 hierarchy. Empty for version 2.
    pub controllers: String,
    pub path: String,
}

/// The cgroups of a process, that of version 2 first.
pub fn of(pid: u32) -> io::Result<Vec<Membership>> {
    Ok(parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cgroup"))?)))
}

pub fn parse(text: &str) -> Vec<Membership> {
    let membership = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some(Membership { controllers: controllers.to_owned(), path: path.to_owned() })
    };
    let mut all: Vec<_> = text.lines().filter_map(membership).collect();
    all.sort_by_key(|member| !member.controllers.is_empty());
    all
}

/// Where a container runtime or a scheduler has put a process.
#[derive(Debug, Default, PartialEq)]
pub struct Placement<'a> {
    /// The most telling of its cgroups.
    pub path: Option<&'a str>,
    pub container: Option<&'a str>,
    pub pod_uid: Option<String>,
    pub job: Option<&'a str>,
}

impl<'a> Placement<'a> {
    /// Reads each path from the top, since a process may name the cgroups below its own.
    pub fn of(cgroups: &'a [Membership]) -> Self {
        let paths = || cgroups.iter().map(|member| member.path.as_str());
        let telling = paths().find(|path| job(path).is_some() || container(path).is_some());
        Self {
            path: telling.or_else(|| paths().find(|&path| path != "/")).or_else(|| paths().next()),
            container: paths().find_map(container),
            pod_uid: paths().find_map(|path| parts(path).find_map(pod_uid)),
            job: paths().find_map(job),
        }
    }
}

/// containerd under systemd may join a slice, a runtime and an id with colons.
fn parts(path: &str) -> impl Iterator<Item = &str> {
    path.split(['/', ':'])
}

/// `ID`, or `RUNTIME-ID.scope`. In a cluster whose nodes are containers, the one inside the pod.
fn container(path: &str) -> Option<&str> {
    let pod = parts(path).position(|part| pod_uid(part).is_some());
    // conmon watches a container from outside it.
    parts(path).skip(pod.unwrap_or(0)).filter(|part| !part.contains("conmon-")).find_map(|part| {
        let id = part.trim_end_matches(".scope").rsplit('-').next()?;
        (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
    })
}

/// `podUID`, or `kubepods-CLASS-podUID.slice` with underscores for the UID's dashes.
fn pod_uid(part: &str) -> Option<String> {
    let uid = match part.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => part.strip_prefix("pod")?.to_owned(),
    };
    (uid.len() >= 32 && uid.chars().all(|c| c == '-' || c.is_ascii_hexdigit())).then_some(uid)
}

/// `job_ID` below Slurm's own cgroup, but not in a user's slice, where anyone can make one.
fn job(path: &str) -> Option<&str> {
    let trusted = parts(path).take_while(|&part| part != "user.slice");
    let mut below_slurm = trusted.skip_while(|part| !part.contains("slurm"));
    below_slurm.find_map(|part| part.strip_prefix("job_").filter(|id| id.parse::<u32>().is_ok()))
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    const UID: &str = "2c48913c-b29f-11e7-9350-020968147796";

    /// Text with `ID`, `UID` and `U_D` standing for ids; its container, pod and job.
    const ROWS: &[(&str, bool, bool, Option<&str>)] = &[
        ("0::/system.slice/docker-ID.scope", true, false, None),
        ("0::/\n4:memory:/docker/ID", true, false, None),
        ("0::/user.slice/user@1000.service/libpod-ID.scope/container", true, false, None),
        ("0::/machine.slice/libpod-conmon-ID.scope", false, false, None),
        ("3:cpu,cpuacct:/kubepods/burstable/podUID/ID", true, true, None),
        ("0::/kubepods.slice/kubepods-podU_D.slice/cri-containerd-ID.scope", true, true, None),
        ("0::/../../kubepods-besteffort-podU_D.slice/crio-ID.scope", true, true, None),
        ("0::/system.slice/kubepods-burstable-podU_D.slice:cri-containerd:ID", true, true, None),
        ("0::/system.slice/slurmstepd.scope/job_42/step_0/user/job_7", false, false, Some("42")),
        ("0::/system.slice/slurmd.service\n2:freezer:/slurm/uid_5/job_9", false, false, Some("9")),
        ("0::/user.slice/user@1000.service/slurm/job_42", false, false, None),
        ("0::/system.slice/podman.service/job_42", false, false, None),
    ];

    fn expand(text: &str) -> String {
        text.replace("U_D", &UID.replace('-', "_")).replace("UID", UID).replace("ID", ID)
    }

    #[test]
    fn each_runtime_and_scheduler_is_recognised() {
        for &(text, in_container, in_pod, job) in ROWS {
            let cgroups = parse(&expand(text));
            let found = Placement::of(&cgroups);
            assert_eq!(found.container, in_container.then_some(ID), "{text}");
            assert_eq!(found.pod_uid.as_deref(), in_pod.then_some(UID), "{text}");
            assert_eq!(found.job, job, "{text}");
        }
        assert_eq!(Placement::of(&parse(ROWS[9].0)).path, Some("/slurm/uid_5/job_9"));
    }

    #[test]
    fn property_cgroups_made_below_a_job_or_container_do_not_change_it() {
        let names = ["job_1", "slurm", "é", "a:b", "", "pod", &"f".repeat(64), "x.slice"];
        for seed in cases(200) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (text, in_container, _, job) = rng.choice(ROWS).unwrap();
            let below: String =
                (0..4).map(|_| format!("/{}", rng.choice(names).unwrap())).collect();
            let cgroups = parse(&(expand(text) + &below));
            let found = Placement::of(&cgroups);
            assert!(!in_container || found.container == Some(ID), "seed {seed}");
            assert!(job.is_none() || found.job == *job, "seed {seed}");
        }
    }
}
