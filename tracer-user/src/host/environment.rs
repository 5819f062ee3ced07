//! The environment that a process started with. Only job and rank variables are read from it.

use super::proc_files::head;

const MAX_BYTES: usize = 1 << 20;

/// The variables of a rank and of the number of ranks. Launchers start one another, as `srun`
/// does `torchrun`, so the innermost comes first.
const RANK_VARIABLES: [(&str, &str); 5] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
];

pub struct Environment(pub(super) Vec<u8>);

impl Environment {
    pub fn of(pid: u32) -> Self {
        Self(head(pid, "environ", MAX_BYTES).unwrap_or_default())
    }

    /// `setproctitle` moves the variables away, and fills their place with the title and NULs.
    pub fn is_wiped(&self) -> bool {
        self.0.ends_with(&[0, 0])
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        let mut variables = self.0.split(|&byte| byte == 0);
        let value = variables.find_map(|v| v.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(str::from_utf8(value).ok()?.trim())
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok()
    }

    /// The rank and the number of ranks. Slurm calls a batch script task 0 of all that the job
    /// asked for, though none of those has been started.
    pub fn rank(&self, step: Option<&str>) -> (Option<u32>, Option<u32>) {
        let is_task = step.is_none_or(|step| step.parse::<u32>().is_ok());
        let slurms = is_task.then_some(("SLURM_PROCID", "SLURM_NTASKS"));
        let mut launchers = RANK_VARIABLES.into_iter().chain(slurms);
        let launcher = launchers.find(|(rank, _)| self.number(rank).is_some());
        launcher.map_or((None, None), |(rank, size)| (self.number(rank), self.number(size)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launchers_are_not_mixed_and_a_batch_script_is_no_rank() {
        let of = |text: &str| Environment(text.replace(' ', "\0").into());
        let mixed = of("LOCAL_RANK=1 RANK=x PMI_RANK=2 SLURM_NTASKS=4 ");
        assert_eq!(mixed.rank(None), (Some(2), None));
        let task = of("SLURM_PROCID=0 SLURM_NTASKS=4 ");
        let ranks = [None, Some("3"), Some("batch")].map(|step| task.rank(step));
        assert_eq!(ranks, [(Some(0), Some(4)), (Some(0), Some(4)), (None, None)]);
    }
}
