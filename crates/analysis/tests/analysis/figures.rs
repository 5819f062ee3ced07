//! The report's figures, against the job's own.

use hsatrace_analysis::Basis;
use hsatrace_trace::*;

use super::*;

#[test]
fn samples_give_the_shares_that_stamps_do() {
    let truth = report(job(View::Measured, None).steps(600));
    assert_eq!(
        (truth.kernels[0].symbol.as_deref(), truth.kernels[0].dispatches),
        (Some("gemm"), 4800)
    );
    assert_near(ms(truth.kernels[0].time_ns), 4800.0 * 0.9, 10.0);
    for view in [View::Probed, View::Polled] {
        let report = report(job(view, None).steps(600));
        for (row, truth) in report.kernels.iter().zip(&truth.kernels).take(3) {
            let is_stamped = view == View::Probed && row.communication;
            let basis = if is_stamped { Basis::Measured } else { Basis::Sampled };
            assert_eq!(
                (&row.symbol, row.dispatches, row.basis),
                (&truth.symbol, truth.dispatches, Some(basis))
            );
            assert_near(row.time_percent, truth.time_percent.unwrap(), 1.0);
        }
        assert_eq!(report.gpus[0].basis, Some(Basis::Sampled));
        assert_near(
            report.gpus[0].whole.busy_percent,
            truth.gpus[0].whole.busy_percent.unwrap(),
            1.5,
        );
        assert_near(report.gpus[0].whole.exposed_communication_percent, 7.0, 0.5);
    }
}

#[test]
fn bounded_windows_are_never_added_up() {
    let records =
        job(View::Polled, None).steps(30).filter(|r| !matches!(r, Record::QueueSample(_)));
    let report = report(records);
    assert!(report.kernels.iter().all(|row| row.basis.is_none() && row.time_ns.is_none()));
    assert_eq!((report.gpus[0].whole.busy_percent, report.steps.count), (None, 30));
    assert_eq!(ids(&report.findings), [""; 0]);
}

#[test]
fn steps_are_found_by_kernels_in_every_view_or_by_markers_alone() {
    for view in VIEWS {
        // The trace starts inside a step.
        let records = job(view, None)
            .steps(61)
            .filter(|r| !matches!(r, Record::Marker(_)))
            .filter(|r| !matches!(r, Record::Dispatch(r) if r.packet.index < 30));
        let steps = report(records).steps;
        assert_eq!(steps.count, 61, "{view:?}");
        assert_near(ms(steps.median_ns), 14.1, 0.3);
        assert_near(steps.dispatches, 99.0, 0.1);
    }
    let report =
        report(job(View::Measured, None).steps(60).filter(|r| !matches!(r, Record::Dispatch(_))));
    assert_eq!(
        (report.steps.count, report.steps.marked_by.as_deref()),
        (60, Some("the marker \"step *\""))
    );
    assert_eq!((report.markers[0].text.as_str(), report.markers[0].count), ("step *", 60));
}

#[test]
fn a_selection_counts_only_its_own_time() {
    for view in VIEWS {
        let selection = Selection { from_ns: Some(500_000_000), to_ns: Some(1_500_000_000) };
        let report =
            Report::new([selected(job(view, Some(Fault::HostStall)).steps(STEPS), selection)]);
        assert_eq!(report.duration_ns, 1_000_000_000);
        assert_near(Some(report.steps.count as f64), 1000.0 / 22.0, 1.0);
        assert_near(report.gpus[0].whole.busy_percent, 63.3, 2.0);
        assert_near(ms(report.kernels.iter().map(|row| row.time_ns).sum()), 633.0, 20.0);
    }
}

#[test]
fn collectives_have_their_bytes_and_their_kernels_time() {
    let records: Vec<_> = job(View::Probed, None).steps(1000).collect();
    let unstamped = records.iter().cloned().map(|mut record| {
        if let Record::Dispatch(dispatch) = &mut record {
            dispatch.packet.timing = Timing::Bounded;
        }
        record
    });
    for (report, basis) in [(report(unstamped), Basis::Sampled), (report(records), Basis::Measured)]
    {
        let row = &report.collectives[0];
        assert_eq!(
            (row.name.as_str(), row.calls, row.bytes),
            ("ncclAllReduce", 1000, Some(100_000_000_000))
        );
        assert_eq!(row.basis, Some(basis));
        assert_near(row.bytes_per_s, 100e9, 3e9);
    }
}

#[test]
fn a_group_that_is_only_simulated_leaves_later_collectives_their_time() {
    let records: Vec<_> = job(View::Probed, None).steps(10).collect();
    let is_rccl = |record: &Record| matches!(record, Record::Call(call) if call.function.domain == Domain::Rccl);
    let place = records.iter().position(is_rccl).unwrap();
    let Record::Call(first) = &records[place] else { unreachable!() };
    let group = ["ncclGroupStart", "ncclGroupSimulateEnd"].map(|name| {
        let function =
            Function { domain: Domain::Rccl, name: name.into(), ..Function::default() }.into();
        Record::Call(Call {
            function,
            args: Default::default(),
            correlation: u64::MAX,
            ..first.clone()
        })
    });
    let report = report([&records[..place], &group, &records[place..]].concat());
    assert_near(report.collectives[0].bytes_per_s, 100e9, 3e9);
}

#[test]
fn memory_is_followed_over_time() {
    let memory = |fault| report(job(View::Probed, Some(fault)).steps(50)).memory.remove(0);
    let (churn, leak) = (memory(Fault::Allocation), memory(Fault::Leak));
    assert_eq!(
        (churn.allocations, churn.frees, churn.peak_change_bytes, churn.change_bytes),
        (50, 50, 2 << 20, 0)
    );
    assert_eq!((leak.change_bytes, leak.over_time[9].1), (100 << 20, 20 << 20));
}

#[test]
fn a_hung_kernel_that_comes_last_gets_its_samples_and_a_barrier_gets_none() {
    let kernel = |name: &str| Some(Kernel { symbol: name.into(), ..Kernel::default() }.into());
    let packet = |index| Packet { index, ..Packet::default() };
    let dispatch = |index, name| {
        Record::Dispatch(Dispatch {
            packet: packet(index),
            kernel: kernel(name),
            ..Dispatch::default()
        })
    };
    let sample = |index, start_ns, end_ns| {
        Record::QueueSample(QueueSample {
            index: Some(index),
            start_ns,
            end_ns,
            samples: 1,
            ..QueueSample::default()
        })
    };
    let report = report([
        sample(0, 0, 100),
        Record::Barrier(Barrier { packet: packet(0), ..Barrier::default() }),
        sample(1, 100, 120),
        sample(2, 120, 150),
        dispatch(3, "later"),
        sample(2, 150, 200),
        dispatch(2, "hung"),
    ]);
    let times: Vec<_> =
        report.kernels.iter().map(|row| (row.symbol.as_deref(), row.time_ns)).collect();
    assert_eq!(times, [(Some("hung"), Some(80)), (None, Some(20)), (Some("later"), None)]);
}

#[test]
fn processes_that_share_a_gpu_add_up_to_one_busy_share() {
    let shared = Job { ranks: 2, ..job(View::Measured, Some(Fault::LateHost(1))) }.steps(40).map(
        |mut record| {
            match &mut record {
                Record::Queue(queue) => queue.gpu_id = Some(7),
                Record::Dispatch(dispatch) => dispatch.packet.gpu_id = Some(7),
                _ => {}
            }
            record
        },
    );
    let report = report(shared);
    assert_eq!(report.gpus.len(), 1);
    assert_near(report.gpus[0].whole.busy_percent, 99.0, 1.0);
    assert!(!ids(&report.findings).contains(&"idle-gaps"));
}

#[test]
fn the_file_takes_under_12_bytes_a_dispatch() {
    for view in VIEWS {
        let (mut writer, mut dispatches) = (Writer::new(Vec::new()).unwrap(), 0);
        for record in
            job(view, None).steps(300).filter(|r| !matches!(r, Record::Call(_) | Record::Marker(_)))
        {
            writer.write(&record).unwrap();
            dispatches += usize::from(matches!(record, Record::Dispatch(_)));
            // About every second.
            if dispatches % 7000 == 0 {
                writer.flush().unwrap();
            }
        }
        let bytes = writer.finish().unwrap().len();
        assert!(bytes < 12 * dispatches, "{view:?}: {bytes} bytes, {dispatches} dispatches");
    }
}

#[test]
fn copies_have_a_total_only_if_each_has_a_size() {
    let total = |sizes: [Option<u64>; 2]| {
        let copy = |bytes| MemoryCopy { bytes, submit_ns: Some(1), ..MemoryCopy::default() };
        report(sizes.map(|bytes| Record::Copy(copy(bytes)))).copies[0].bytes
    };
    assert_eq!(
        [[Some(3), Some(4)], [Some(3), None], [None, Some(4)]].map(total),
        [Some(7), None, None]
    );
}
