//! Says which assumptions hold, from the workload's account and the two traces of it.
//! `docs/limits.md` explains each check.

use hsatrace_trace::{Agent, Dispatch, Record, Source, Timing, text::duration};

use super::{
    passing::Times,
    queue::WORKGROUP,
    workload::{Account, Gpu, LONG_BURST, Launch, is_most_of_burst},
};
use crate::doctor::{Finding, Status};

/// The functions whose calls are compared. Not all are probed, since old kernels are slow at that.
pub const COUNTED: [&str; 6] = [
    "hsa_queue_create",
    "hsa_signal_create",
    "hsa_signal_store_screlease",
    "hsa_queue_add_write_index_relaxed",
    "hsa_executable_freeze",
    "hsa_amd_profiling_get_dispatch_time",
];
pub const IOCTL: &str = "AMDKFD_IOC_CREATE_QUEUE";
/// The runtime and hsatrace each estimate the GPU's clock, so they differ a little.
const TOLERANCE_NS: u64 = 100_000;
const NO_PROBES: &str = "it needs probes";

pub fn judge(account: &Account, probed: Option<&[Record]>, polled: &[Record]) -> Vec<Finding> {
    let runtimes = polled.iter().rev().find_map(|record| match record {
        Record::Process(process) => process.libraries.first(),
        _ => None,
    });
    let mut findings = vec![match runtimes {
        Some(it) => Finding::ok(
            "runtime",
            format!("{}, build {}", it.path, it.build_id.as_deref().unwrap_or("unknown")),
        ),
        None => verdict("runtime", false, "ROCr was not recognised in the workload"),
    }];
    if account.gpus.iter().all(|gpu| gpu.launches.is_empty()) {
        let fix = "it needs a GPU from gfx900 to gfx1201 that `rocminfo` lists";
        findings.push(Finding::failed("self-test", "no kernel could be run", fix));
    } else {
        findings.extend(calls(account, probed));
    }
    let mut findings: Vec<_> = findings.into_iter().map(|it| it.about("Self-test")).collect();
    for (number, gpu) in account.gpus.iter().enumerate() {
        let subject = format!("Self-test on the runtime's GPU {number}: {}", gpu.isa);
        findings.extend(of_gpu(gpu, probed, polled).into_iter().map(|it| it.about(&subject)));
    }
    findings
}

/// Sums up a run whose rings were in VRAM, by the checks that depend on reading them.
pub fn vram_ring(findings: &[Finding]) -> Finding {
    let reads_ring = |it: &&Finding| {
        it.check.ends_with("-dispatches")
            || ["burst-head", "headers-reset", "bodies-kept"].contains(&it.check)
    };
    let failed = findings.iter().filter(reads_ring).filter(|it| it.status == Status::Failed);
    match failed.map(|it| format!("{}: {}", it.check, it.detail)).collect::<Vec<_>>() {
        failed if failed.is_empty() => {
            Finding::ok("vram-ring", "a ring in VRAM is read as well as any other")
        }
        failed => verdict("vram-ring", false, failed.join("; ")),
    }
}

fn verdict(check: &'static str, holds: bool, detail: impl std::fmt::Display) -> Finding {
    const FIX: &str = "report this output; docs/limits.md says what not to trust";
    if holds { Finding::ok(check, detail) } else { Finding::failed(check, detail, FIX) }
}

fn share(check: &'static str, good: usize, all: usize, what: &str) -> Finding {
    match all {
        0 => Finding::untested(check, format!("no {what}")),
        _ => verdict(check, good == all, format!("{good} of {all} {what}")),
    }
}

fn calls(account: &Account, probed: Option<&[Record]>) -> [Finding; 2] {
    let Some(records) = probed else {
        return ["calls", "ioctls"].map(|check| Finding::untested(check, NO_PROBES));
    };
    let made = |name: &str| account.calls.get(name).copied().unwrap_or(0);
    let seen = |name: &str| {
        let is_it = |it: &&Record| matches!(it, Record::Call(call) if call.function.name == name);
        records.iter().filter(is_it).count() as u64
    };
    let wrong = COUNTED.iter().filter(|name| seen(name) != made(name));
    let wrong: Vec<_> =
        wrong.map(|name| format!("{name}: {} of {}", seen(name), made(name))).collect();
    let all: u64 = COUNTED.iter().map(|name| made(name)).sum();
    let detail = match wrong.is_empty() {
        true => format!("{all} of {all} HSA calls were seen, each once"),
        false => wrong.join(", "),
    };
    // The runtime may make a queue of its own too.
    let (ioctls, queues) = (seen(IOCTL), made("hsa_queue_create"));
    [
        verdict("calls", wrong.is_empty(), detail),
        verdict("ioctls", ioctls >= queues, format!("{ioctls} {IOCTL} for {queues} new queues")),
    ]
}

fn of_gpu(gpu: &Gpu, probed: Option<&[Record]>, polled: &[Record]) -> Vec<Finding> {
    if gpu.launches.is_empty() {
        let detail = "hsatrace has no code for this instruction set, so it ran nothing";
        return vec![Finding::untested("self-test", detail)];
    }
    const PROBED: [&str; 4] = ["probed-dispatches", "probed-names", "probed-gpu", "probed-times"];
    const POLLED: [&str; 4] = ["polled-dispatches", "polled-names", "polled-gpu", "polled-times"];
    let untested = || PROBED.map(|check| Finding::untested(check, NO_PROBES));
    let mut findings = Vec::new();
    findings.extend(probed.map_or_else(untested, |it| of_trace(PROBED, Source::Probe, gpu, it)));
    findings.extend(of_trace(POLLED, Source::Poll, gpu, polled));

    let timed = gpu.launches.iter().filter(|launch| launch.times.is_some()).count();
    let Gpu { singles, index_stalled, retired, headers_reset, bodies_kept, load_packets, .. } =
        *gpu;
    let headed = "watched kernels headed the queue while they ran";
    let passed = "kernels were passed by the read index once they had ended";
    let packets = format!("PM4 packets seen for one load of code: {load_packets}");
    findings.extend([
        share("read-index-waits", singles.waited, singles.total(), headed),
        share("read-index-moves", timed - index_stalled, timed, passed),
        burst_head(gpu),
        share("headers-reset", headers_reset, retired, "retired slots had an invalid header"),
        share("bodies-kept", bodies_kept, retired, "retired slots had kept their bodies"),
        verdict("load-sends-pm4", load_packets > 0, packets),
    ]);
    findings
}

fn burst_head(gpu: &Gpu) -> Finding {
    const CHECK: &str = "burst-head";
    let Gpu { burst_heads: heads, burst_lag: lag, burst_ends: ends, .. } = *gpu;
    let seen = format!(
        "{heads} of {LONG_BURST} kernels without signals were seen to head the queue, with the read index up to {lag} behind"
    );
    if !is_most_of_burst(heads) {
        verdict(CHECK, false, seen)
    } else if ends.early > 0 {
        verdict(CHECK, false, format!("{seen}, but the last was passed while it ran"))
    } else if ends.waited == 0 {
        Finding::untested(CHECK, format!("{seen}, but none was seen as it ended"))
    } else {
        Finding::ok(CHECK, seen)
    }
}

fn of_trace(
    checks: [&'static str; 4],
    source: Source,
    gpu: &Gpu,
    records: &[Record],
) -> [Finding; 4] {
    let is_ours =
        |dispatch: &&Dispatch| gpu.launches.iter().any(|it| it.queue == dispatch.packet.queue);
    let dispatches = records.iter().filter_map(|record| match record {
        Record::Dispatch(dispatch) => Some(dispatch),
        _ => None,
    });
    let dispatches: Vec<_> = dispatches.filter(is_ours).collect();
    let pair = |launch| {
        let launch: &Launch = launch;
        let place = (launch.queue, launch.index);
        Some((launch, *dispatches.iter().find(|it| (it.packet.queue, it.packet.index) == place)?))
    };
    let pairs: Vec<_> = gpu.launches.iter().filter_map(pair).collect();
    let count = |is_right: &dyn Fn(&Launch, &Dispatch) -> bool| {
        pairs.iter().filter(|(launch, dispatch)| is_right(launch, dispatch)).count()
    };
    let is_this_gpu = |agent: &Agent| {
        let property = |name| agent.properties.get(name).copied().unwrap_or(0);
        agent.gpu_id.is_some() && ["domain", "location_id"].map(property) == gpu.location
    };
    let is_on_it = |dispatch: &Dispatch| {
        records.iter().any(|record| {
            matches!(record, Record::Agent(it) if is_this_gpu(it) && it.gpu_id == dispatch.packet.gpu_id)
        })
    };
    let shaped = count(&|launch, it| {
        (it.grid, it.workgroup, it.packet.source)
            == (Some([launch.grid, 1, 1]), Some([WORKGROUP, 1, 1]), source)
    });
    let named =
        count(&|launch, it| it.kernel.as_ref().is_some_and(|it| it.symbol == launch.symbol));
    let unnamed = count(&|_, it| it.kernel.is_none());
    let placed = count(&|_, it| is_on_it(it));
    let all = gpu.launches.len().max(dispatches.len());
    [
        share(checks[0], shaped, all, "dispatches were seen, each once and in its shape"),
        names(checks[1], source, named, unnamed, pairs.len()),
        share(checks[2], placed, pairs.len(), "dispatches were on the runtime's GPU"),
        times(checks[3], &pairs),
    ]
}

/// A poll that overlaps a load leaves names out on purpose, so that is no broken assumption.
fn names(check: &'static str, source: Source, right: usize, unnamed: usize, all: usize) -> Finding {
    let finding = share(check, right, all, "dispatches had the runtime's name");
    if source == Source::Poll && right > 0 && unnamed > 0 && right + unnamed == all {
        let detail = format!("{}, and the rest had none", finding.detail);
        let fix = "a poll that overlaps a load of code can do this; report it if every run does";
        return Finding::limited(check, detail, fix);
    }
    finding
}

fn times(check: &'static str, pairs: &[(&Launch, &Dispatch)]) -> Finding {
    let (mut timed, mut measured, mut worst_ns) = (0, 0, 0);
    for (launch, Dispatch { packet, .. }) in pairs {
        let Some(Times { start_ns, end_ns }) = launch.times else { continue };
        timed += 1;
        let (from_ns, to_ns) = (packet.start_ns.unwrap_or(0), packet.end_ns.unwrap_or(u64::MAX));
        measured += usize::from(packet.timing == Timing::Measured);
        worst_ns = worst_ns.max(match packet.timing {
            Timing::Measured => from_ns.abs_diff(start_ns).max(to_ns.abs_diff(end_ns)),
            _ => from_ns.saturating_sub(start_ns).max(end_ns.saturating_sub(to_ns)),
        });
    }
    let detail = format!(
        "{measured} of {timed} kernels with a signal were measured; the worst time was {} from the runtime's",
        duration(worst_ns)
    );
    match timed {
        0 => Finding::untested(check, "no kernel with a signal was seen"),
        _ => verdict(check, measured > 0 && worst_ns <= TOLERANCE_NS, detail),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::passing::Passings, *};

    #[test]
    fn one_burst_that_is_passed_early_outweighs_any_that_seem_to_wait() {
        let status = |burst_heads, waited, early| {
            let burst_ends = Passings { waited, early };
            burst_head(&Gpu { burst_heads, burst_ends, ..Gpu::default() }).status
        };
        assert_eq!(status(12, 6, 0), Status::Ok);
        assert_eq!(status(12, 5, 1), Status::Failed);
        assert_eq!(status(12, 0, 0), Status::Untested);
        assert_eq!(status(1, 0, 0), Status::Failed);
    }

    #[test]
    fn only_polling_may_leave_names_out_and_nothing_may_give_a_wrong_one() {
        let status = |source, right, unnamed| names("names", source, right, unnamed, 76).status;
        assert_eq!(status(Source::Poll, 76, 0), Status::Ok);
        assert_eq!(status(Source::Poll, 44, 32), Status::Limited);
        assert_eq!(status(Source::Poll, 44, 31), Status::Failed);
        assert_eq!(status(Source::Poll, 0, 76), Status::Failed);
        assert_eq!(status(Source::Probe, 44, 32), Status::Failed);
    }
}
