//! Collectives are matched across the ranks of a communicator.

use hsatrace_trace::{Call, Domain, Function, Value};

use super::*;

const COLLECTIVE: &str = "ncclDevKernel_Generic";

/// 100 steps, in each of which `lateness` gives how late a rank's host is and how slow its GPU.
fn of_job(lateness: impl Fn(u32, u64) -> (u64, u64)) -> Report {
    let step = |rank, step| {
        let late_us = |rank| lateness(rank, step).0 + lateness(rank, step).1;
        let (latest_us, (idle_us, slower_us)) =
            ((0..4).map(late_us).max().unwrap_or(0), lateness(rank, step));
        [("gemm", idle_us, 9000 + slower_us), (COLLECTIVE, 0, 1000 + latest_us - late_us(rank))]
    };
    Report::new((0..4).map(|rank| part(rank_of(rank, (0..100).flat_map(|it| step(rank, it))))))
}

fn stragglers(report: &Report) -> Vec<(u32, &str)> {
    let late = report.findings.iter().filter(|it| it.id == "straggler");
    late.filter_map(|it| Some((it.subject.rank?, it.text.as_str()))).collect()
}

#[test]
fn rare_and_one_step_lateness_is_found_with_its_cause() {
    for (every, lateness, cause) in [
        (20, (30_000, 0), "its host is late"),
        (100, (40_000, 0), "its host is late"),
        (100, (0, 40_000), "that GPU's clocks"),
        (1, (15_000, 15_000), "does not show why"),
    ] {
        let report = of_job(
            |rank, step| if rank == 1 && (step + 50) % every == 0 { lateness } else { (0, 0) },
        );
        assert!(
            matches!(stragglers(&report)[..], [(1, text)] if text.contains(cause)),
            "{}",
            report.text(1)
        );
    }
}

#[test]
fn ranks_that_take_turns_at_being_late_are_no_stragglers() {
    let report = of_job(|rank, step| (if u64::from(rank) == step % 4 { 3000 } else { 0 }, 0));
    assert_eq!(stragglers(&report), []);
}

#[test]
fn property_a_few_uneven_steps_seldom_make_a_straggler() {
    let has_one = |seed: &u64| {
        let mut rng = fastrand::Rng::with_seed(*seed);
        let times: Vec<_> = (0..12).map(|_| [rng.u64(3000..5000), rng.u64(3000..5000)]).collect();
        let of_rank = |rank: usize| {
            let step = |us: &[u64; 2]| {
                [("gemm", 0, us[rank]), (COLLECTIVE, 0, 200 + us[0].max(us[1]) - us[rank])]
            };
            part(rank_of(rank as u32, times.iter().flat_map(step)))
        };
        !stragglers(&Report::new((0..2).map(of_rank))).is_empty()
    };
    assert!((0..100).filter(has_one).count() <= 10);
}

#[test]
fn a_last_stage_with_the_same_layers_has_another_role() {
    let layers = [("gemm", 0, 4000), ("attend", 0, 2000)];
    let stages = [
        [&layers[..], &[(COLLECTIVE, 0, 3100)]],
        [&layers[..], &[("head", 0, 3000), (COLLECTIVE, 0, 100)]],
    ];
    let report = Report::new(
        (0..2).map(|rank| part(rank_of(rank, stages[rank as usize].concat().repeat(50)))),
    );
    assert_eq!(stragglers(&report), []);
}

#[test]
fn ranks_with_other_roles_are_not_compared() {
    let stage = |rank| match rank {
        0 => [("embed", 0, 9000), (COLLECTIVE, 0, 1000)],
        _ => [("gemm", 0, 4000), (COLLECTIVE, 0, 6000)],
    };
    let report = Report::new((0..4).map(|rank| part(rank_of(rank, stage(rank).repeat(100)))));
    assert_eq!(stragglers(&report), []);
}

/// Rank 2 makes `odd` in place of its 21st all-reduce, in this communicator.
fn with_call(odd: (&str, u64), communicator: &str) -> Report {
    let of_rank = |rank| {
        let mut records = rank_of(rank, [("gemm", 0, 9000), (COLLECTIVE, 0, 1000)].repeat(21));
        let calls = (0..21).map(|step| {
            let (name, bytes) =
                if (rank, step) == (2, 20) { odd } else { ("ncclAllReduce", 4 << 20) };
            let params = ["bytes", "world_size", "comm_id"].map(String::from).into();
            let function =
                Function { domain: Domain::Rccl, name: name.into(), params, ..Function::default() };
            let id = Value::Text(if rank == 2 { communicator } else { "all" }.to_owned().into());
            Record::Call(Call {
                owner: Owner { pid: 700 + rank, process: 1 },
                function: function.into(),
                start_ns: (step + 1) * 10_000_000 - 1000,
                correlation: 2 * step + 2,
                args: [Value::Unsigned(bytes), Value::Unsigned(4), id].into_iter().collect(),
                ..Call::default()
            })
        });
        records.extend(calls);
        part(records)
    };
    Report::new((0..4).map(of_rank))
}

#[test]
fn another_operation_or_size_in_one_communicator_is_a_mismatch() {
    for (odd, told) in [
        (
            ("ncclAllGather", 4 << 20),
            "called ncclAllGather of 4.0 MiB where 3 other ranks called ncclAllReduce",
        ),
        (("ncclAllReduce", (4 << 20) + 4), "of 4,194,308 bytes"),
    ] {
        let findings = with_call(odd, "all").findings;
        assert_eq!(
            (ids(&findings), findings[0].subject.rank),
            (vec!["collective-mismatch"], Some(2))
        );
        assert!(findings[0].text.contains(told), "{}", findings[0].text);
        assert_eq!(ids(&with_call(odd, "its own").findings), [""; 0]);
    }
    assert_eq!(ids(&with_call(("ncclAllReduce", 4 << 20), "all").findings), [""; 0]);
}
