//! What `/metrics` and `/healthz` report, in a bounded number of series.

mod text;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use hsatrace_trace::{Agent, GpuSample, Incident, Process, gaps::GapTally, text::cut};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{
    account::{Account, GpuUse},
    audit::{Entry, IncidentEntry},
};

/// How many pairs of a workload and a GPU have series of their own. Further ones share a series,
/// except each tenant's first few, so that one tenant cannot push out the others.
const MAX_USES: usize = 256;
const TENANTS_USES: usize = 16;
const MAX_USES_OF_ALL_TENANTS: usize = 1024;
/// For each such pair: how many kernels are counted, and how many shown.
const MAX_KERNELS: usize = 256;
const TOP_KERNELS: usize = 5;
const MAX_LABEL_CHARS: usize = 160;
/// How long a series outlives its last process, so that its last values are scraped.
const LINGER_NS: u64 = 300_000_000_000;
/// The latest incidents have a series each, for this long.
const MAX_INCIDENTS: usize = 64;
const INCIDENTS_KEPT_NS: u64 = 3_600_000_000_000;
/// The collector sends a `clock` record every second, so this long a silence is a fault.
const HELD_UP_NS: u64 = 30_000_000_000;

pub type Metrics = Arc<Mutex<MetricsState>>;

#[derive(Default)]
pub struct MetricsState {
    pub host: String,
    pub gpus: Vec<Agent>,
    pub gauges: BTreeMap<u32, GpuSample>,
    pub gpu_events: BTreeMap<(u32, String), u64>,
    uses: BTreeMap<(u32, Workload), Usage>,
    pub processes_opened: u64,
    pub crashes: u64,
    incidents: VecDeque<Listed>,
    pub gaps: GapTally,
    snapshots: BTreeMap<&'static str, u64>,
    pub recorder_bytes: usize,
    pub audit_failure: Option<String>,
    pub audit_dropped: u64,
    pub otlp_sent: u64,
    pub otlp_dropped: u64,
    pub otlp_failures: u64,
    pub is_config_stale: bool,
    pub hides_kernels: bool,
    pub is_watching_events: bool,
    pub is_seeing_opens: bool,
    /// The time of the collector's last `clock` record.
    pub last_poll_ns: u64,
}

/// The values of [`WORKLOAD_LABELS`]. An empty one is not known.
type Workload = [String; 7];
/// The first six are named as AMD's device metrics exporter names them.
const WORKLOAD_LABELS: [&str; 7] =
    ["pod", "namespace", "container", "job_id", "job_user", "job_partition", "claimed"];

struct Listed {
    pid: Option<u32>,
    gpu_id: Option<u32>,
    time_ns: u64,
    workload: Workload,
    what: IncidentEntry,
}

/// One workload on one GPU.
#[derive(Default)]
struct Usage {
    dispatches: u64,
    /// `None` until a queue has been sampled.
    busy_ns: Option<u64>,
    sampled_ns: u64,
    /// A namespace, or else a user.
    tenant: Option<String>,
    hangs: u64,
    kernels: HashMap<String, u64>,
    processes: u64,
    hung: u64,
    vram_bytes: Option<u64>,
    seen_ns: u64,
}

fn workload_of(entry: &Entry, partition: Option<&String>) -> Workload {
    let (process, user) = (&entry.process, entry.user());
    let container = process.container.as_ref().map(|id| id.chars().take(12).collect());
    let is_claimed = [process.job_verified, process.pod_verified].contains(&Some(false));
    let claimed = is_claimed.then(|| "true".into());
    let Process { pod, namespace, job, .. } = process;
    let labels = [pod, namespace, &container, job, &user, &partition.cloned(), &claimed];
    labels.map(|text| cut(text.as_deref().unwrap_or(""), MAX_LABEL_CHARS))
}

impl MetricsState {
    fn use_of(&mut self, account: &Account, gpu_id: u32) -> &mut Usage {
        let Account { entry, partition, .. } = account;
        let mut key = (gpu_id, workload_of(entry, partition.as_ref()));
        let namespace = entry.process.namespace.clone();
        let tenant =
            namespace.filter(|_| entry.process.pod_verified == Some(true)).or(entry.user());
        let has_room = || {
            self.uses.len() < MAX_USES_OF_ALL_TENANTS
                && self.uses.values().filter(|of| of.tenant == tenant).count() < TENANTS_USES
        };
        if self.uses.len() >= MAX_USES && !self.uses.contains_key(&key) && !has_room() {
            key.1 = ["", "", "", "(other)", "", "", ""].map(String::from);
        }
        self.uses.entry(key).or_insert_with(|| Usage { tenant, ..Usage::default() })
    }

    /// Counts a process's fresh work.
    pub fn count(&mut self, account: &Account, now_ns: u64) {
        let has_work = |(_, gpu): &(_, &GpuUse)| gpu.is_used || gpu.fresh.dispatches > 0;
        for (&gpu_id, gpu) in account.gpus.iter().filter(has_work) {
            let of = self.use_of(account, gpu_id);
            (of.dispatches, of.seen_ns) = (of.dispatches + gpu.fresh.dispatches, now_ns);
            if let Some(time) = gpu.fresh.time {
                *of.busy_ns.get_or_insert(0) += time.busy_ns;
                of.sampled_ns += time.sampled_ns;
            }
            for (kernel, count) in gpu.fresh.kernels.values() {
                *of.kernels.entry(kernel_label(&kernel.kernel)).or_default() += count;
            }
            if of.kernels.len() > MAX_KERNELS {
                let most = of.top_kernels(MAX_KERNELS / 2);
                of.kernels = most.into_iter().map(|(name, n)| (name.to_owned(), n)).collect();
            }
        }
    }

    /// Counts the fresh work of all that run, and sets the gauges by them.
    pub fn tick<'a>(&mut self, accounts: impl Iterator<Item = &'a Account>, now_ns: u64) {
        self.uses.retain(|_, of| {
            (of.processes, of.hung, of.vram_bytes) = (0, 0, of.vram_bytes.and(Some(0)));
            now_ns < of.seen_ns + LINGER_NS
        });
        self.incidents.retain(|it| now_ns < it.time_ns + INCIDENTS_KEPT_NS);
        for account in accounts {
            self.count(account, now_ns);
            for (&gpu_id, gpu) in account.gpus.iter().filter(|(_, gpu)| gpu.is_used || gpu.is_hung)
            {
                let of = self.use_of(account, gpu_id);
                (of.processes, of.hung) = (of.processes + 1, of.hung + u64::from(gpu.is_hung));
                of.vram_bytes =
                    of.vram_bytes.into_iter().chain(gpu.vram_bytes).reduce(u64::saturating_add);
            }
        }
    }

    pub fn count_hang(&mut self, account: &Account, gpu_id: u32, now_ns: u64) {
        let of = self.use_of(account, gpu_id);
        (of.hangs, of.seen_ns) = (of.hangs + 1, now_ns);
    }

    /// It replaces its process's last one of the same cause.
    pub fn list_incident(
        &mut self,
        of: &Incident,
        what: &IncidentEntry,
        entry: Option<&Entry>,
        partition: Option<&String>,
    ) {
        let (pid, gpu_id, time_ns) = (of.owner.map(|it| it.pid), of.gpu_id, of.time_ns);
        self.incidents
            .retain(|it| (it.pid, it.gpu_id, &it.what.cause) != (pid, gpu_id, &what.cause));
        self.incidents.truncate(MAX_INCIDENTS - 1);
        let workload = entry.map(|it| workload_of(it, partition)).unwrap_or_default();
        self.incidents.push_front(Listed { pid, gpu_id, time_ns, workload, what: what.clone() });
    }

    /// `outcome` is `saved`, `failed` or `limited`.
    pub fn count_snapshot(&mut self, outcome: &'static str) {
        *self.snapshots.entry(outcome).or_default() += 1;
    }

    /// Whether the collector has been silent for so long that it may have missed processes.
    pub fn is_held_up(&self, now_ns: u64) -> bool {
        now_ns > self.last_poll_ns + HELD_UP_NS
    }

    /// Why the daemon is not doing its job, if it is not.
    pub fn health_error(&self, now_ns: u64) -> Option<String> {
        if self.is_held_up(now_ns) {
            return Some("the daemon is not taking records".into());
        }
        self.audit_failure.as_ref().map(|error| format!("the audit log cannot be written: {error}"))
    }
}

/// A cut name ends in a hash, since most real names are long and differ only near their ends.
fn kernel_label(name: &str) -> String {
    let label = cut(name, MAX_LABEL_CHARS);
    if label == name {
        return label;
    }
    let hash = Sha256::digest(name);
    format!("{label}#{:08x}", u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]))
}

impl Usage {
    fn top_kernels(&self, most: usize) -> Vec<(&str, u64)> {
        let mut all: Vec<_> = self.kernels.iter().map(|(name, &count)| (&**name, count)).collect();
        all.sort_unstable_by_key(|&(name, count)| (std::cmp::Reverse(count), name));
        all.truncate(most);
        all
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::{Dispatch, Kernel, Packet, Record};

    use super::*;
    use crate::daemon::audit::Entry;

    #[test]
    fn series_are_bounded_and_expire_and_no_dispatch_is_left_out() {
        let mut state = MetricsState::default();
        for job in 0..400 {
            let mut account = Account::new(Entry::default(), 0);
            account.entry.process.job = Some(job.to_string());
            for kernel_id in 0..10 {
                let kernel = format!("\"\\\n{kernel_id}");
                let kernel = Some(Kernel { kernel_id, kernel, ..Kernel::default() }.into());
                let packet = Packet { gpu_id: Some(7), ..Packet::default() };
                account.add(&Record::Dispatch(Dispatch { packet, kernel, ..Dispatch::default() }));
            }
            state.count(&account, 0);
        }
        let text = state.render();
        let values = |name: &str| -> Vec<u64> {
            let lines = text.lines().filter(|line| line.starts_with(name));
            lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
        };
        let dispatches = values("hsatrace_dispatches_total{");
        assert_eq!((dispatches.len(), dispatches.iter().sum()), (MAX_USES + 1, 4000));
        assert_eq!(values("hsatrace_kernel_dispatches_total{").len(), (MAX_USES + 1) * TOP_KERNELS);
        assert!(text.contains(r#"kernel="\"\\\\n0""#), "{text}");
        assert!(values("hsatrace_busy_seconds_total{").is_empty());
        let mut newcomer = Account::new(Entry { user: Some("bo".into()), ..Entry::default() }, 0);
        newcomer.note_vram(&[(7, 1 << 30)]);
        state.count(&newcomer, 0);
        assert!(
            state.render().contains(r#"pod="",namespace="",container="",job_id="",job_user="bo""#)
        );
        state.tick([].into_iter(), LINGER_NS);
        assert!(!state.render().contains("job_id"));
    }

    #[test]
    fn long_names_that_start_alike_have_labels_of_their_own() {
        let [a, b] =
            ["a", "b"].map(|end| kernel_label(&("x".repeat(500) + end + &"x".repeat(500))));
        assert!(a != b && a.chars().count() <= MAX_LABEL_CHARS + 9, "{a}");
        assert_eq!(kernel_label("gemm<float, 16>"), "gemm<float, 16>");
    }
}
