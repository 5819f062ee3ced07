//! `diff` names the cause of a change, and is silent about runs that are alike.

use hsatrace_analysis::diff::{Diff, Unit};
use hsatrace_trace::{testing::cases, *};

use super::*;

fn diff(view: View, fault: Fault) -> Diff {
    let later = Job { seed: 1, ..job(view, Some(fault)) };
    Diff::new(part(job(view, None).steps(STEPS)), part(later.steps(2 * STEPS)))
}

#[test]
fn property_runs_that_are_alike_give_no_finding() {
    for seed in cases(60) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let fault = rng.choice([None, Some(Fault::HostStall), Some(Fault::TinyKernels)]).flatten();
        let mut run = || {
            part(
                Job { seed: rng.u64(..1 << 32), ..job(VIEWS[rng.usize(..3)], fault) }
                    .steps(rng.u64(30..200)),
            )
        };
        let diff = Diff::new(run(), run());
        assert_eq!(
            (ids(&diff.findings), diff.is_slower_than(0.0)),
            (vec![], Some(false)),
            "seed {seed}\n{}",
            diff.text(9)
        );
    }
}

#[test]
fn each_cause_is_named_with_its_cost_in_a_step() {
    for view in VIEWS {
        for (fault, id, symbol, cost_ms) in [
            (Fault::SlowKernel, "slower-kernel", Some("attn_fwd"), 2.4),
            (Fault::SlowCollective, "slower-collective", Some("ncclDevKernel_Generic_1"), 4.0),
            (Fault::HostStall, "host-stall", None, 7.9),
            (Fault::NewKernel, "kernels-changed", Some("softmax"), 2.4),
        ] {
            let diff = diff(view, fault);
            assert_eq!(ids(&diff.findings), [id], "{view:?}\n{}", diff.text(9));
            assert_eq!(diff.findings[0].symbol.as_deref(), symbol);
            assert_near(ms(diff.findings[0].cost_ns), cost_ms, 0.4);
            assert_near(diff.change_ns.map(|ns| ns as f64 / 1e6), cost_ms, 0.1);
            assert_eq!(
                [10.0, 60.0].map(|limit| diff.is_slower_than(limit)),
                [Some(true), Some(false)]
            );
        }
    }
    assert!(diff(View::Probed, Fault::Copy).findings[0].text.contains("in hipMemcpy"));
}

#[test]
fn what_a_loaded_machine_can_do_to_equal_runs_is_noise_and_no_more_is() {
    let run = |idle_us, gemm_us, runnable_percent| {
        let mut records = rank_of(0, [("load", idle_us, 1000), ("gemm", 0, gemm_us)].repeat(100));
        records.push(waiting_thread(100_000 * (idle_us + 1000 + gemm_us), runnable_percent));
        part(records)
    };
    for (a, b, expected, is_loaded) in [
        (run(1000, 8000, 40), run(2500, 8000, 45), &[][..], true),
        (run(20, 8000, 40), run(20, 8000, 40), &[], false),
        (run(1000, 8000, 0), run(2500, 8000, 45), &["host-stall"], false),
        (run(1000, 8000, 15), run(6000, 8000, 15), &["host-stall"], true),
        (run(1000, 8000, 11), run(41_000, 8000, 82), &["host-stall"], true),
        (run(3000, 6000, 40), run(3000, 8500, 40), &["slower-kernel"], true),
        (run(1000, 8000, 40), run(2000, 8500, 40), &["slower-kernel"], true),
    ] {
        let diff = Diff::new(a, b);
        let text = diff.text(9).to_string();
        assert_eq!(ids(&diff.findings), expected, "{text}");
        assert_eq!(diff.is_slower_than(0.0), Some(!expected.is_empty()), "{text}");
        assert_eq!(text.contains("Both runs waited for a CPU"), is_loaded, "{text}");
        assert!(!(is_loaded && text.contains("as fast as")), "{text}");
    }
}

#[test]
fn a_faster_run_is_no_regression() {
    let run = |fault| part(job(View::Probed, fault).steps(STEPS));
    let diff = Diff::new(run(Some(Fault::SlowKernel)), run(None));
    assert_eq!((ids(&diff.findings), diff.is_slower_than(0.0)), (vec![], Some(false)));
    assert!(diff.text(5).to_string().starts_with("B takes 14."), "{}", diff.text(5));
}

#[test]
fn runs_without_steps_are_compared_by_rate() {
    let run = |fault, steps| {
        // Dropping dispatches at random leaves no rhythm.
        let mut rng = fastrand::Rng::with_seed(steps);
        let records = job(View::Measured, fault).steps(steps).filter(move |record| match record {
            Record::Dispatch(_) => rng.bool(),
            record => !matches!(record, Record::Marker(_)),
        });
        part(records)
    };
    let diff = Diff::new(run(None, 200), run(Some(Fault::HostStall), 300));
    assert_eq!((diff.unit, ids(&diff.findings)), (Some(Unit::Second), vec!["host-stall"]));
    assert_near(diff.change_percent, 56.0, 4.0);
}

#[test]
fn a_new_library_is_told_and_an_empty_run_is_not_compared() {
    let run = |version: &str| {
        let path = format!("/opt/rocm/lib/libamdhip64.so.{version}");
        let libraries = vec![Library { path, version: Some(version.into()), build_id: None }];
        part([Record::Process(Process { libraries, ..Process::default() }.into())])
    };
    let diff = Diff::new(run("6.3"), run("6.4"));
    assert_eq!(diff.findings[0].text, "libamdhip64 changed from version 6.3 to 6.4.");
    assert_eq!(diff.is_slower_than(5.0), None);
}

#[test]
fn a_gpu_that_is_less_idle_has_no_host_stall() {
    let run =
        |idle_us, us| part(rank_of(0, [("embed", idle_us, 100), ("gemm", 0, us)].repeat(100)));
    assert_eq!(ids(&Diff::new(run(5000, 5000), run(7000, 9000)).findings), ["slower-kernel"]);
}

#[test]
fn neither_a_late_tracer_during_the_attach_nor_work_still_queued_changes_a_kernels_time() {
    let plain: Vec<_> = job(View::Probed, None).steps(30).collect();
    let (Record::Session(session), Some(Record::End(end))) = (&plain[0], plain.last()) else {
        unreachable!()
    };
    let attached_ns = session.start_ns + 100_000_000;
    let odd = plain.iter().cloned().map(|mut record| {
        match &mut record {
            Record::Session(session) => session.attached_ns = Some(attached_ns),
            Record::QueueSample(run) if run.end_ns < attached_ns => run.samples = 0,
            Record::Dispatch(Dispatch { packet, .. })
                if packet.end_ns > Some(end.time_ns - 25_000_000) =>
            {
                // The host is ahead, so these were launched in steps that have ended.
                let submit_ns = packet.submit_ns.map(|ns| ns - 50_000_000);
                *packet = Packet {
                    submit_ns,
                    start_ns: None,
                    end_ns: None,
                    timing: Timing::None,
                    ..*packet
                };
            }
            _ => {}
        }
        record
    });
    let odd = odd.filter(|record| !matches!(record, Record::Marker(_)));
    let diff = Diff::new(part(plain.clone()), part(odd));
    let gemm = diff.kernels.iter().find(|it| it.symbol.as_deref() == Some("gemm")).unwrap();
    assert_near(ms(gemm.b.mean_ns), 0.9, 0.04);
    assert_eq!((ids(&diff.findings), diff.significant), (vec![], false), "{}", diff.text(5));
}
