//! Planted faults are named, and their healthy twins give no finding.

use hsatrace_trace::{testing::cases, *};

use super::*;

fn findings(view: View, fault: Fault) -> Vec<Finding> {
    report(job(view, Some(fault)).steps(STEPS)).findings
}

#[test]
fn property_a_healthy_job_has_no_finding() {
    for seed in cases(12) {
        let (view, ranks) = (VIEWS[seed as usize % 3], 1 + 3 * (seed as u32 % 2));
        let report = report(Job { seed, ranks, view, fault: None }.steps(40));
        assert_eq!(ids(&report.findings), [""; 0], "seed {seed}\n{}", report.text(10));
    }
}

#[test]
fn faults_that_the_queues_show_are_named_in_every_view() {
    for view in VIEWS {
        assert_eq!(ids(&findings(view, Fault::HostStall)), ["idle-gaps"], "{view:?}");
        assert_eq!(ids(&findings(view, Fault::SlowCollective)), ["exposed-communication"]);
        let tiny = report(job(view, Some(Fault::TinyKernels)).steps(1000)).findings;
        assert_eq!(tiny[0].id, "launch-bound", "{view:?}");
    }
}

#[test]
fn gaps_tell_of_a_wait_for_a_cpu_that_could_be_most_of_them() {
    // 17% of the time is in gaps, or a checkpoint between steps is 83% of it.
    let stalled = [("load", 2000, 2000), ("gemm", 0, 8000)].repeat(100);
    let mut paused = [("load", 0, 2000), ("gemm", 0, 8000)].repeat(100);
    paused[100].1 = 5_000_000;
    for (beats, runnable_percent, is_told) in
        [(&stalled, 3, false), (&stalled, 15, true), (&paused, 15, false)]
    {
        let mut records = rank_of(0, beats.clone());
        records.push(waiting_thread(1_200_000_000, runnable_percent));
        let findings = report(records).findings;
        assert_eq!(ids(&findings), ["idle-gaps"]);
        let text = &findings[0].text;
        assert_eq!(text.contains("Thread 701 could run but had no CPU"), is_told, "{text}");
    }
}

#[test]
fn faults_that_calls_show_are_named_with_their_function() {
    for view in [View::Measured, View::Probed] {
        for (fault, id, name) in [
            (Fault::Allocation, "allocation-in-loop", "hipMalloc"),
            (Fault::Leak, "memory-growth", "hipMalloc"),
            (Fault::Sync, "sync-in-loop", "hipStreamSynchronize"),
            (Fault::Copy, "copy-in-loop", "hipMemcpy"),
        ] {
            let found = findings(view, fault);
            let finding = found.iter().find(|finding| finding.id == id);
            assert_eq!(finding.and_then(|of| of.name.as_deref()), Some(name), "{view:?} {found:?}");
        }
        assert_eq!(ids(&findings(view, Fault::Allocation)), ["allocation-in-loop"]);
        assert!(findings(view, Fault::Leak)[0].text.contains("2.0 MiB a step on GPU 100"));
        assert!(findings(view, Fault::HostStall)[0].text.contains("in the marker \"load_batch\""));
    }
}

#[test]
fn the_straggler_is_the_rank_with_the_least_time_in_collectives() {
    for view in VIEWS {
        for (fault, cause) in
            [(Fault::SlowGpu(2), "that GPU's clocks"), (Fault::LateHost(2), "host is late")]
        {
            let job = Job { ranks: 4, ..job(view, Some(fault)) };
            let of_rank = |rank: u32| {
                let is_its =
                    move |r: &Record| r.owner().is_none_or(|owner| owner.process == rank + 1);
                part(job.steps(STEPS).filter(is_its))
            };
            for report in [report(job.steps(STEPS)), Report::new((0..4).map(of_rank))] {
                let Finding { id, subject, text, .. } = &report.findings[0];
                assert_eq!((*id, subject.rank, subject.gpu_id), ("straggler", Some(2), Some(102)));
                assert!(text.contains(cause), "{view:?}: {text}");
            }
        }
    }
}

#[test]
fn lost_dispatches_are_not_taken_for_an_idle_gpu() {
    let records: Vec<_> = job(View::Measured, None).steps(60).collect();
    let time =
        |record: &Record| if let Record::Dispatch(r) = record { r.packet.start_ns } else { None };
    let start_ns = time(records.iter().find(|record| time(record).is_some()).unwrap())
        .map(|t| t + 200_000_000);
    let end_ns = start_ns.map(|start| start + 200_000_000);
    let mut kept: Vec<_> =
        records.into_iter().filter(|r| !(start_ns..end_ns).contains(&time(r))).collect();
    assert_eq!(ids(&report(kept.clone()).findings), ["idle-gaps"]);
    kept.push(Record::Loss(Loss { what: "dispatch".into(), start_ns, end_ns, ..Loss::default() }));
    let report = report(kept);
    assert_eq!((ids(&report.findings), report.lost[0].count), (vec![], None));
    assert_near(report.gpus[0].whole.busy_percent, 98.0, 1.0);
}

#[test]
fn a_crash_comes_first_with_what_ran_and_what_failed() {
    let mut records: Vec<_> = job(View::Probed, None).steps(20).collect();
    let Some(Record::End(End { time_ns, .. })) = records.pop() else { panic!("no end") };
    let last = |wanted: &str| {
        let is_wanted = |record: &&Record| match record {
            Record::Dispatch(r) => r.kernel.as_ref().is_some_and(|kernel| kernel.symbol == wanted),
            Record::Call(r) => r.function.name == wanted,
            _ => false,
        };
        records.iter().rfind(is_wanted).cloned()
    };
    let (Some(Record::Dispatch(mut hung)), Some(Record::Call(call))) =
        (last("gemm"), last("hipLaunchKernel"))
    else {
        panic!("no launch")
    };
    let (owner, submit_ns) = (call.owner, Some(time_ns + 2_000_000));
    hung.packet = Packet {
        index: 1 << 20,
        submit_ns,
        start_ns: None,
        end_ns: None,
        timing: Timing::None,
        ..hung.packet
    };
    let time_ns = time_ns + 3_000_000;
    records.extend([
        Record::Call(Call { result: Some(1), ..call }),
        Record::GpuEvent(GpuEvent {
            gpu_id: 100,
            time_ns,
            event: "fault".into(),
            ..GpuEvent::default()
        }),
        Record::GpuEvent(GpuEvent {
            gpu_id: 100,
            time_ns,
            event: "migration".into(),
            ..GpuEvent::default()
        }),
        Record::Exit(Exit {
            owner,
            time_ns,
            reason: ExitReason::Signal,
            code: None,
            signal: Some(6),
        }),
        Record::Dispatch(hung),
    ]);
    let report = report(records);
    assert_eq!(ids(&report.findings), ["crash", "gpu-event", "failed-calls"]);
    // With no `death` record, as in the first release's files, the kernel may have ended unseen.
    assert_eq!(report.findings[0].symbol, None);
    let text = report.text(10).to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "cut short",
        "died of SIGABRT",
        "Not seen to end: gemm. Last seen to end: add_bias; ncclDevKernel_Generic_1; adam_step.",
        "hipLaunchKernel failed with hipErrorInvalidValue in 1 of 1,981 calls",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
}

/// A trace of one queue, with a run of samples for each of `heads`: an index and milliseconds.
fn sampled(kernels: &[(&str, Option<u64>)], heads: &[(Option<u64>, u64)]) -> Vec<Record> {
    let mut now_ns = 0;
    let runs = heads.iter().map(|&(index, ms)| {
        let start_ns = std::mem::replace(&mut now_ns, ms * 1_000_000);
        let samples = ((now_ns - start_ns) / 20_000_000) as u32;
        let run = QueueSample { start_ns, end_ns: now_ns, samples, index, ..Default::default() };
        Record::QueueSample(run)
    });
    let dispatches = kernels.iter().zip(0..).map(|(&(name, end_us), index)| {
        let kernel = Kernel { symbol: name.into(), kernel: name.into(), ..Kernel::default() };
        let timing = end_us.map_or(Timing::None, |_| Timing::Bounded);
        let end_ns = end_us.map(|us| us * 1000);
        let packet = Packet { index, end_ns, timing, ..Packet::default() };
        Record::Dispatch(Dispatch { packet, kernel: Some(kernel.into()), ..Dispatch::default() })
    });
    runs.chain(dispatches).collect()
}

#[test]
fn a_kernel_that_never_leaves_the_head_of_its_queue_is_a_hang() {
    let kernels = |end_us| [("gemm", Some(1_000_000)), ("all_reduce", end_us)];
    let heads = [(Some(0), 1000), (Some(1), 4000), (Some(1), 9000), (None, 9100)];
    let hung = report(sampled(&kernels(None), &heads[..3])).findings;
    assert_eq!(ids(&hung), ["hang"]);
    assert_eq!(
        (hung[0].symbol.as_deref(), ms(hung[0].cost_ns)),
        (Some("all_reduce"), Some(8000.0))
    );
    // It is too early to say, it has left the queue, or it has ended.
    for (end_us, runs) in [(None, 2), (None, 4), (Some(9_000_000), 3)] {
        let findings = report(sampled(&kernels(end_us), &heads[..runs])).findings;
        assert_eq!(ids(&findings), ["exposed-communication"]);
    }
}

#[test]
fn a_hang_is_judged_for_each_gpu() {
    let hung_gpus = |working_gpu| {
        let queues = [(0, 1), (1, working_gpu)].map(|(queue, id)| {
            Record::Queue(Queue { queue, gpu_id: Some(id), ..Queue::default() })
        });
        let work = (0..9).map(|index| {
            let (end_ns, timing) = (Some((index + 1) * 1_000_000_000), Timing::Bounded);
            let packet = Packet { queue: 1, index, end_ns, timing, ..Packet::default() };
            Record::Dispatch(Dispatch { packet, ..Dispatch::default() })
        });
        let hung = sampled(&[("gemm", None)], &[(Some(0), 9000)]);
        let findings = report(queues.into_iter().chain(hung).chain(work)).findings.into_iter();
        Vec::from_iter(findings.filter(|it| it.id == "hang").map(|it| it.subject.gpu_id))
    };
    assert_eq!([hung_gpus(2), hung_gpus(1)], [vec![Some(1)], vec![]]);
}

#[test]
fn a_burst_between_two_samples_is_not_called_launch_bound() {
    let found = |count| {
        let kernels: Vec<_> = (1..=count).map(|place| ("k", Some(place * 200))).collect();
        report(sampled(&kernels, &[(Some(0), 20), (None, 2000)])).findings
    };
    assert_eq!(ids(&found(150)), [""; 0]);
    assert_eq!(ids(&found(9000)), ["launch-bound"]);
}

#[test]
fn a_rank_that_is_late_for_the_exchange_with_experts_is_the_straggler() {
    for [dispatch, combine] in [
        ["dispatch", "combine"].map(|it| format!("void dpsk::ep::internode::{it}<true, 4>(int)")),
        ["Dispatch", "Combine"].map(|it| format!("Ep{it}IntraNodeKernel_bf16")),
    ] {
        let of_rank = |rank: u32| {
            let owner = Owner { pid: 700 + rank, process: 1 };
            let late_us = if rank == 2 { 3000 } else { 0 };
            // A kernel, and the microseconds after a step's start at which it starts and ends.
            let step = [
                ("route_tokens", 0, 1000),
                (&dispatch, 1000 + late_us, 4500),
                ("expert_product", 4500, 7500),
                (&combine, 7500, 8000),
            ];
            let dispatches = (0..40).map(|index| {
                let (name, start_us, end_us) = step[index as usize % 4];
                let [start_ns, end_ns] =
                    [start_us, end_us].map(|us| Some((index / 4 * 8000 + us) * 1000));
                let (gpu_id, timing) = (Some(100 + rank), Timing::Measured);
                let packet =
                    Packet { owner, gpu_id, index, start_ns, end_ns, timing, ..Packet::default() };
                let kernel =
                    Kernel { symbol: name.into(), kernel: name.into(), ..Kernel::default() };
                let kernel = Some(kernel.into());
                Record::Dispatch(Dispatch { packet, kernel, ..Dispatch::default() })
            });
            part(dispatches)
        };
        let report = Report::new((0..4).map(of_rank));
        let first = report.processes.iter().find(|process| process.pid == 700).unwrap();
        assert_near(first.communication_percent, 50.0, 0.01);
        assert_eq!(
            (report.findings[0].id, report.findings[0].subject.pid),
            ("straggler", Some(702))
        );
    }
}

#[test]
fn the_result_of_an_unknown_function_is_told_and_is_not_called_a_failure() {
    let report = |result, as_status: Option<&str>| {
        let (name, params) = ("hipTomorrow".into(), vec!["as_status".into()]);
        let function = Function { domain: Domain::Hip, name, params, returns_status: false }.into();
        let name = as_status.map_or(Value::Unknown, |name| Value::Text(name.to_owned().into()));
        let (args, result) = ([name].into_iter().collect(), Some(result));
        report([Record::Call(Call { function, result, args, end_ns: Some(1), ..Call::default() })])
    };
    let told = report(2, Some("hipErrorOutOfMemory"));
    assert_eq!((ids(&told.findings), told.calls[0].errors), (vec!["unknown-result"], 0));
    assert!(told.findings[0].text.contains("If it returns a status, that is hipErrorOutOfMemory"));
    for (result, name) in [(0, Some("hipSuccess")), (600, Some("hipErrorNotReady")), (4242, None)] {
        assert_eq!(ids(&report(result, name).findings), [""; 0]);
    }
}

#[test]
fn a_program_that_launches_graphs_is_not_told_to() {
    let advice = |launch: &str| {
        let function =
            Function { domain: Domain::Hip, name: launch.into(), ..Function::default() }.into();
        let call = Call {
            owner: Owner { pid: 700, process: 1 },
            function,
            end_ns: Some(1),
            ..Call::default()
        };
        let mut records = rank_of(0, [("k", 40, 5)].repeat(1000));
        records.insert(1, Record::Call(call));
        report(records).findings.remove(0).text
    };
    assert!(
        advice("hipLaunchKernel").contains("as a graph")
            && !advice("hipGraphLaunch").contains("graph")
    );
}
