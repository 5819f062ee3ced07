//! Which Slurm job a process is in, and how people name one.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use hsatrace_trace::Process;
use parking_lot::Mutex;

use super::{
    cgroup::{self, Placement, is_sluid},
    environment::Environment,
    proc_files::{Status, head, stat_field},
    processes,
};

const MAX_ANCESTORS: usize = 32;
const MAX_SLUIDS: usize = 256;
/// Slurm's own limit.
const MAX_COMPONENTS: u32 = 128;
/// With the numbers that `SLURM_STEP_ID` has for them.
const NAMED_STEPS: [(&str, u32); 3] =
    [("interactive", 0xffff_fffa), ("batch", 0xffff_fffb), ("extern", 0xffff_fffc)];

/// Fills in the fields of a process's job. The cgroup outranks the variables, which a user can set.
pub fn describe(process: &mut Process, placement: &Placement, own: &Environment) {
    let placed = placement.job.as_ref();
    let sluid = placed.map(|job| job.id).filter(|id| is_sluid(id));
    let number = placed.and_then(|job| job.id.parse().ok().or_else(|| number_of(job.id)));
    let inherited = (job_id(own).is_none() && (own.is_wiped() || placed.is_some()))
        .then(|| of_ancestor(process.owner.pid));
    let variables = inherited.as_ref().and_then(Option::as_ref).unwrap_or(own);
    let claimed = job_id(variables);
    process.job = number.or(claimed).map(|id| id.to_string()).or(sluid.map(String::from));
    let is_placed = placed.is_some_and(|job| !job.is_nested);
    process.job_verified =
        process.job.as_ref().map(|_| is_placed && (number.is_some() || claimed.is_none()));
    process.job_sluid = sluid.map(String::from);
    process.job_step = placement.step.and_then(step);
    process.job_het = component(variables, number.or(claimed));
    // The variables of another job say nothing of this one.
    if claimed.is_some() && (number.is_none() || number == claimed || process.job_het.is_some()) {
        let is_batch = variables.text("ENVIRONMENT") == Some("BATCH");
        let its_step = variables.text("SLURM_STEP_ID").or(is_batch.then_some("batch"));
        process.job_step = process.job_step.take().or(its_step.and_then(step));
        let array = ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"].map(|it| variables.number(it));
        process.job_array = array[0].zip(array[1]).map(|(id, task)| format!("{id}_{task}"));
    }
}

/// The partition that a process's environment names.
pub fn partition(pid: u32) -> Option<String> {
    let own = Some(Environment::of(pid)).filter(|own| job_id(own).is_some());
    own.or_else(|| of_ancestor(pid))?.text("SLURM_JOB_PARTITION").map(String::from)
}

fn job_id(variables: &Environment) -> Option<u32> {
    variables.number("SLURM_JOB_ID").or_else(|| variables.number("SLURM_JOBID"))
}

/// In a heterogeneous job, `SLURM_JOB_ID` is the leader's, and only the cgroup has the component's
/// own id. That is the leader's plus its offset, unless a variable says otherwise.
fn component(variables: &Environment, own_id: Option<u32>) -> Option<String> {
    let named = variables.number("SLURM_HET_JOB_ID");
    let size = variables.number("SLURM_HET_SIZE").or(named.and(Some(MAX_COMPONENTS)))?;
    let (leader, own_id) = (named.or(job_id(variables))?, own_id?);
    let id_of = |offset| variables.number(&format!("SLURM_JOB_ID_HET_GROUP_{offset}"));
    let is_own = |&offset: &u32| id_of(offset).or(leader.checked_add(offset)) == Some(own_id);
    Some(format!("{leader}+{}", (0..size.min(MAX_COMPONENTS)).find(is_own)?))
}

fn step(text: &str) -> Option<String> {
    // A step that spans components ends in `+N`.
    let text = text.split('+').next()?;
    let named = NAMED_STEPS.iter().find(|(name, id)| *name == text || text.parse() == Ok(*id));
    named.map(|step| step.0.into()).or_else(|| Some(text.parse::<u32>().ok()?.to_string()))
}

/// The nearest ancestor's environment that names a job. One in another cgroup may be in another job.
fn of_ancestor(pid: u32) -> Option<Environment> {
    let cgroups = |pid| head(pid, "cgroup", 64 << 10).ok();
    let own = cgroups(pid)?;
    let parent = |&pid: &u32| u32::try_from(stat_field(pid, 4)?).ok();
    let ancestors = std::iter::successors(parent(&pid), parent).take(MAX_ANCESTORS);
    let near = ancestors.take_while(|&ancestor| cgroups(ancestor).as_ref() == Some(&own));
    near.map(Environment::of).find(|variables| job_id(variables).is_some())
}

/// The number of the job with a SLUID. The search reads every process, so its answers are kept.
fn number_of(sluid: &str) -> Option<u32> {
    static KNOWN: Mutex<VecDeque<(String, u32)>> = Mutex::new(VecDeque::new());
    if let Some((_, number)) = KNOWN.lock().iter().find(|(known, _)| known == sluid) {
        return Some(*number);
    }
    let number = processes::all().into_iter().find_map(|pid| {
        // Tasks are below `user`, and only root can put a process beside that.
        let is_beside = |path: &str| !path.split('/').any(|part| part == "user");
        let is_its = |path: &str| cgroup::verified_job(path) == Some(sluid) && is_beside(path);
        cgroup::of(pid).ok()?.iter().find(|member| is_its(&member.path))?;
        job_of_stepd(pid)
    })?;
    let mut known = KNOWN.lock();
    known.truncate(MAX_SLUIDS - 1);
    known.push_front((sluid.to_owned(), number));
    Some(number)
}

/// The job that a `slurmstepd` serves, whose title is `slurmstepd: [JOB.STEP]`.
pub fn job_of_stepd(pid: u32) -> Option<u32> {
    Status::of(pid).ok()?.uid().filter(|&uid| uid == 0)?;
    let title = head(pid, "cmdline", 64).ok()?;
    let title = String::from_utf8_lossy(&title);
    title.strip_prefix("slurmstepd: [")?.split_once('.')?.0.parse().ok()
}

/// A job, or a part of one, as `squeue` and `sacct` print it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobName {
    /// `ID`, `ID_TASK`, `ID+COMPONENT` or a SLUID.
    id: String,
    step: Option<String>,
}

impl JobName {
    pub fn parse(text: &str) -> Result<Self> {
        let bare = text.trim().trim_start_matches("slurm:").trim_start_matches("JobId=");
        let mut parts = bare.trim_end_matches('?').splitn(2, '.');
        let (id, its_step) = (parts.next().unwrap_or_default(), parts.next());
        let number = |digits: &str| digits.parse::<u32>().ok();
        let id = match id.find(['_', '+']) {
            Some(mark) => number(&id[..mark])
                .zip(number(&id[mark + 1..]))
                .map(|(whole, part)| format!("{whole}{}{part}", &id[mark..=mark])),
            // Slurm reads a SLUID in either case.
            None => number(id).map(|number| number.to_string()).or_else(|| {
                Some(format!("s{}", id.to_uppercase().strip_prefix('S')?)).filter(|it| is_sluid(it))
            }),
        };
        let its_step = its_step.map_or(Some(None), |text| step(text).map(Some));
        let Some((id, step)) = id.zip(its_step) else {
            bail!(
                "`{text}` is not a Slurm job: give it as `squeue` shows it, such as 1234, 1234_5, \
                 1234+1 or 1234.0"
            )
        };
        Ok(Self { id, step })
    }

    /// An array's id names all its tasks, and a heterogeneous job's all its components.
    pub fn holds(&self, process: &Process) -> bool {
        let is_within = |part: &Option<String>| {
            part.as_deref().is_some_and(|part| part == self.id || whole(part) == self.id)
        };
        (self.is_own_id(process) || is_within(&process.job_array) || is_within(&process.job_het))
            && (self.step.is_none() || self.step == process.job_step)
    }

    /// Whether the process's cgroup can prove this id, unlike an array's or a component's.
    pub fn is_own_id(&self, process: &Process) -> bool {
        [&process.job, &process.job_sluid].iter().any(|id| id.as_ref() == Some(&self.id))
    }
}

/// The job in which a process's ranks are counted. Those of a heterogeneous one span its components.
pub fn whole_job(process: &Process) -> Option<&str> {
    process.job_het.as_deref().map(whole).or(process.job.as_deref())
}

fn whole(part: &str) -> &str {
    part.split(['_', '+']).next().unwrap_or(part)
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    fn described(cgroup: &str, variables: &str) -> Process {
        let (mut process, cgroups) = (Process::default(), cgroup::parse(cgroup));
        let variables = Environment(variables.replace(' ', "\0").into());
        describe(&mut process, &Placement::of(&cgroups), &variables);
        process
    }

    fn names<'a>(process: &Process, all: &'a str) -> Vec<&'a str> {
        all.split(',').filter(|name| JobName::parse(name).unwrap().holds(process)).collect()
    }

    #[test]
    fn each_name_that_slurm_prints_finds_its_processes() {
        let all = "12, 10,10_2,10_3,12.0,12.batch,10_2.batch,10+2,10+1,10+2.0,10.0+2,slurm:12?,1";
        let array = "SLURM_JOB_ID=12 SLURM_ARRAY_JOB_ID=10 SLURM_ARRAY_TASK_ID=2 ENVIRONMENT=BATCH";
        let found = names(&described("0::/", array), all);
        assert_eq!(found, ["12", " 10", "10_2", "12.batch", "10_2.batch", "slurm:12?"]);
        let component = "SLURM_JOB_ID=10 SLURM_HET_SIZE=3";
        let found = names(&described("1:freezer:/slurm/uid_5/job_12/step_0", component), all);
        assert_eq!(found, ["12", " 10", "12.0", "10+2", "10+2.0", "10.0+2", "slurm:12?"]);
        let wrong = ["train", "", "12.", "12.x", "12_[1-4]", "12+", "s12", "-1"];
        assert!(wrong.iter().all(|text| JobName::parse(text).is_err()));
    }

    #[test]
    fn only_a_cgroup_verifies_a_job() {
        let job = |cgroup, variables| {
            let Process { job, job_verified, job_array, .. } = described(cgroup, variables);
            (job.unwrap(), job_verified.unwrap(), job_array.is_some())
        };
        let claim = "SLURM_JOB_ID=5 SLURM_ARRAY_JOB_ID=4 SLURM_ARRAY_TASK_ID=1";
        assert_eq!(job("0::/slurm/job_42", claim), ("42".into(), true, false));
        assert_eq!(job("0::/", claim), ("5".into(), false, true));
        // With no slurmstepd to tell its number.
        let by_sluid = "0::/slurmstepd.scope/sEKNKTV3WPV500/step_0/user";
        assert_eq!(job(by_sluid, claim), ("5".into(), false, true));
        assert_eq!(job(by_sluid, ""), ("sEKNKTV3WPV500".into(), true, false));
        assert_eq!(names(&described(by_sluid, claim), "seknktv3wpv500.0").len(), 1);
    }

    #[test]
    fn property_a_name_is_refused_or_is_read_back_the_same() {
        let pieces = ["12", "0", "_", "+", ".", "batch", "s", "EKNKTV3WPV500", "é", " ", "-"];
        for seed in cases(500) {
            let mut random = fastrand::Rng::with_seed(seed);
            let text: String = (0..random.usize(..6)).flat_map(|_| random.choice(pieces)).collect();
            if let Ok(name) = JobName::parse(&text) {
                let step = name.step.as_ref().map(|step| format!(".{step}")).unwrap_or_default();
                assert_eq!(
                    JobName::parse(&(name.id.clone() + &step)).unwrap(),
                    name,
                    "seed {seed}"
                );
            }
        }
    }
}
