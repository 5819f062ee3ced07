//! The environment that a process started with. Only job and rank variables are read from it.

use hsatrace_trace::ranks;

use super::proc_files::head;

const MAX_BYTES: usize = 1 << 20;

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

    /// The rank and the number of ranks.
    pub fn rank(&self, step: Option<&str>) -> (Option<u32>, Option<u32>) {
        ranks::in_environment(|name| self.number(name), step)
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
