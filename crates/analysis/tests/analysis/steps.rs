//! What is a step, and what is not.

use hsatrace_analysis::StepRules;

use super::*;

fn beats<'a>(names: &[&'a str]) -> Vec<Beat<'a>> {
    names.iter().map(|&name| (name, 0, 500)).collect()
}

#[test]
fn a_strict_loop_has_steps_though_no_kernel_runs_just_once_in_it() {
    let steps = report(rank_of(0, beats(&["a", "a", "b", "a", "b", "b", "b"].repeat(40)))).steps;
    assert_eq!((steps.count, steps.median_ns, steps.dispatches), (40, Some(3_500_000), Some(7.0)));
}

#[test]
fn layers_are_not_steps() {
    let pass =
        [&["embed"][..], &["norm", "attend", "mlp"].repeat(12), &["head", "sample"]].concat();
    let count = |passes| report(rank_of(0, beats(&pass.repeat(passes)))).steps.count;
    assert_eq!([1, 3, 20].map(count), [0, 3, 20]);
}

#[test]
fn a_window_inside_one_step_has_no_steps() {
    for view in VIEWS {
        let whole = report(job(view, None).steps(60)).steps;
        let from_ns = whole.times[30].0 + 2_000_000;
        let window = Selection { from_ns: Some(from_ns), to_ns: Some(from_ns + 9_000_000) };
        let report = Report::new([selected(job(view, None).steps(60), window)]);
        assert_eq!(
            (report.steps.count, report.window_ns),
            (0, Some((from_ns, from_ns + 9_000_000)))
        );
    }
}

#[test]
fn the_ranks_of_a_job_count_the_same_steps() {
    // Rank 0 alone runs two more kernels in every fifth step.
    let step = ["embed", "gemm", "adam"];
    let of_rank = |rank| match rank {
        0 => [&step.repeat(5)[..], &["mean", "log"]].concat().repeat(8),
        _ => step.repeat(40),
    };
    let read = |rules: StepRules| {
        Report::new((0..4).map(|rank| {
            let mut analysis = Analysis::default().following(rules.clone());
            rank_of(rank, beats(&of_rank(rank))).iter().for_each(|record| analysis.push(record));
            analysis.finish().unwrap()
        }))
    };
    let report = read(read(StepRules::default()).common_rules().expect("rank 0 chose otherwise"));
    assert_eq!(Vec::from_iter(report.processes.iter().map(|it| it.steps.count)), [40; 4]);
}
