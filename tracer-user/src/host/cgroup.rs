//! What a process's cgroups say of its container, pod and job.

use std::{fs, io};

const USERS_SLICE: &str = "user.slice";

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
    /// The cgroup that names its job or container, or else any but the root.
    pub path: Option<&'a str>,
    pub container: Option<&'a str>,
    pub pod_uid: Option<Named<String>>,
    /// The job's number or SLUID.
    pub job: Option<Named<&'a str>>,
    pub step: Option<&'a str>,
}

/// What a cgroup is named for.
#[derive(Debug, PartialEq)]
pub struct Named<T> {
    pub id: T,
    /// The cgroup lies in a container, a pod or a job, whose owner may have made it.
    pub is_nested: bool,
}

impl<'a> Placement<'a> {
    /// Reads each path from the top, since a process may name the cgroups below its own.
    pub fn of(cgroups: &'a [Membership]) -> Self {
        let paths = || cgroups.iter().map(|member| member.path.as_str());
        let workload = paths().find(|path| job(path).is_some() || container(path).is_some());
        let job = paths().filter_map(job).min_by_key(|(job, step)| (job.is_nested, step.is_none()));
        Self {
            path: workload.or_else(|| paths().find(|&path| path != "/")).or_else(|| paths().next()),
            container: paths().find_map(container),
            pod_uid: paths().find_map(pod),
            step: job.as_ref().and_then(|job| job.1),
            job: job.map(|job| job.0),
        }
    }
}

/// Whether a login user may have named this cgroup, as one does who runs a rootless container.
pub fn is_users(path: &str) -> bool {
    parts(path).any(|part| part == USERS_SLICE)
}

/// The job that a path names, unless a user could have made that cgroup.
pub fn verified_job(path: &str) -> Option<&str> {
    job(path).filter(|job| !job.0.is_nested).map(|job| job.0.id)
}

/// containerd under systemd may join a slice, a runtime and an id with colons.
fn parts(path: &str) -> impl Iterator<Item = &str> {
    path.split(['/', ':'])
}

/// `ID`, or `RUNTIME-ID.scope`. In a cluster whose nodes are containers, the one inside the pod.
fn container(path: &str) -> Option<&str> {
    let pod = parts(path).position(|part| pod_uid(part).is_some());
    let in_pod = parts(path).skip(pod.unwrap_or(0));
    // conmon watches a container from outside it.
    in_pod.filter(|part| !part.contains("conmon-")).find_map(container_id)
}

fn container_id(part: &str) -> Option<&str> {
    let id = part.trim_end_matches(".scope").rsplit('-').next()?;
    (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}

/// The parts of a path down to a user's slice, in which anyone can make any name.
fn trusted(path: &str) -> Vec<&str> {
    parts(path).take_while(|&part| part != USERS_SLICE).collect()
}

fn is_delegated(above: &[&str]) -> bool {
    let is_workload = |part: &&str| container_id(part).is_some() || pod_uid(part).is_some();
    above.iter().any(is_workload) || job_place(above).is_some()
}

fn pod(path: &str) -> Option<Named<String>> {
    let parts = trusted(path);
    let (place, id) = (0..).zip(&parts).find_map(|(place, part)| Some((place, pod_uid(part)?)))?;
    Some(Named { id, is_nested: is_delegated(&parts[..place]) })
}

/// `podUID`, or `kubepods-CLASS-podUID.slice` with underscores for the UID's dashes.
fn pod_uid(part: &str) -> Option<String> {
    let uid = match part.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => part.strip_prefix("pod")?.to_owned(),
    };
    (uid.len() >= 32 && uid.chars().all(|c| c == '-' || c.is_ascii_hexdigit())).then_some(uid)
}

/// The job's cgroup, and the step below it.
fn job(path: &str) -> Option<(Named<&str>, Option<&str>)> {
    let parts = trusted(path);
    let place = job_place(&parts)?;
    let id = parts[place].trim_start_matches("job_");
    let step = parts.get(place + 1).and_then(|part| part.strip_prefix("step_"));
    Some((Named { id, is_nested: is_delegated(&parts[..place]) }, step))
}

/// `job_ID` below Slurm's own cgroup. Since Slurm 26.05 it is the job's SLUID.
fn job_place(parts: &[&str]) -> Option<usize> {
    let is_numbered =
        |part: &str| part.strip_prefix("job_").is_some_and(|id| id.parse::<u32>().is_ok());
    let slurms = parts.iter().position(|part| part.contains("slurm"))?;
    (slurms + 1..parts.len()).find(|&place| is_numbered(parts[place]) || is_sluid(parts[place]))
}

/// `s`, and 13 digits of Crockford's base 32.
pub fn is_sluid(text: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
    text.strip_prefix('s').is_some_and(|digits| digits.len() == 13 && digits.bytes().all(is_digit))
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
        (
            "0::/slurmstepd.scope/sEKNKTV3WPV500/step_batch/user",
            false,
            false,
            Some("sEKNKTV3WPV500"),
        ),
        ("0::/user.slice/user@1000.service/podUID/ID", true, false, None),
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
            assert_eq!(found.pod_uid.map(|pod| pod.id).as_deref(), in_pod.then_some(UID), "{text}");
            assert_eq!(found.job, job.map(|id| Named { id, is_nested: false }), "{text}");
        }
        assert_eq!(Placement::of(&parse(ROWS[9].0)).path, Some("/slurm/uid_5/job_9"));
    }

    #[test]
    fn a_job_or_a_pod_inside_another_workload_is_marked() {
        let cgroups = parse(&expand("0::/docker-ID.scope/slurm/job_4/step_extern/podUID"));
        let Placement { job, pod_uid, step, .. } = Placement::of(&cgroups);
        assert!(job.unwrap().is_nested && pod_uid.unwrap().is_nested && step == Some("extern"));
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
            assert!(job.is_none() || found.job.map(|job| job.id) == *job, "seed {seed}");
        }
    }
}
