//! Stacks give findings their lines, and only the right ones.

use hsatrace_analysis::diff::Diff;
use hsatrace_trace::*;

use super::*;

/// The records of a job, with a sample at `function` in each long gap between its dispatches.
fn idle_in(function: &str, job: Job) -> Vec<Record> {
    let (mut records, mut ends) = (Vec::new(), std::collections::HashMap::new());
    for record in job.steps(STEPS) {
        if let Record::Dispatch(Dispatch { packet, .. }) = &record {
            let (owner, end_ns) = (packet.owner, packet.start_ns.expect("a start"));
            let (file, kind) = (Some("/w/data.py".into()), FrameKind::Python);
            let function = Some(function.into());
            let frames = vec![Frame { function, file, kind, line: Some(9), ..Frame::default() }];
            records.extend(match ends.insert(owner.pid, packet.end_ns.expect("an end")) {
                None => Some(Record::Stack(Stack { owner, stack: 1, frames, cut: false })),
                Some(start_ns) if end_ns > start_ns + 30_000 => {
                    Some(Record::IdleSample(IdleSample {
                        owner,
                        tid: owner.pid,
                        gpu_id: packet.gpu_id.expect("a GPU"),
                        start_ns,
                        end_ns,
                        idle_ns: end_ns - start_ns,
                        stack: Some(1),
                        launches: true,
                    }))
                }
                Some(_) => None,
            });
        }
        records.push(record);
    }
    records
}

#[test]
fn samples_of_idle_time_give_a_finding_its_line() {
    for (fault, ranks, id) in
        [(Fault::HostStall, 1, "idle-gaps"), (Fault::LateHost(2), 4, "straggler")]
    {
        let job = Job { ranks, ..job(View::Measured, Some(fault)) };
        let finding = report(idle_in("load", job)).findings.remove(0);
        assert_eq!((finding.id, finding.frame.and_then(|it| it.line)), (id, Some(9)));
        assert!(finding.text.contains("in load (data.py:9)"), "{}", finding.text);
    }
}

#[test]
fn idle_time_before_the_first_kernel_is_not_blamed_for_the_gaps() {
    let mut records = idle_in("load", job(View::Measured, Some(Fault::HostStall)));
    let first = records.iter().find_map(|record| match record {
        Record::IdleSample(sample) => Some(*sample),
        _ => None,
    });
    let Record::Session(session) = &mut records[0] else { panic!("no session") };
    session.start_ns -= 9_000_000_000;
    let (start_ns, idle_ns) = (session.start_ns, 8_000_000_000);
    let end_ns = start_ns + idle_ns;
    let early = IdleSample { start_ns, end_ns, idle_ns, stack: None, ..first.unwrap() };
    records.insert(1, Record::IdleSample(early));
    let text = report(records).findings.remove(0).text;
    assert!(text.contains("spends 100% of the time in load"), "{text}");
}

#[test]
fn a_diff_names_the_function_and_no_line_that_may_only_have_moved() {
    let run = |fault, line| {
        let mut records = idle_in("load", job(View::Measured, Some(fault)));
        for record in &mut records {
            if let Record::Stack(stack) = record {
                stack.frames[0].line = Some(line);
            }
        }
        part(records)
    };
    for (line, expected) in [(9, Some(9)), (12, None)] {
        let diff = Diff::new(run(Fault::LateHost(0), 9), run(Fault::HostStall, line));
        let frame = diff.findings[0].frame.as_ref().unwrap();
        assert_eq!((frame.function.as_deref(), frame.line), (Some("load"), expected));
    }
}

#[test]
fn a_file_without_stacks_counts_among_the_lines_of_a_job() {
    let job = job(View::Measured, Some(Fault::HostStall));
    let report = Report::new([part(idle_in("load", job)), part(job.steps(STEPS))]);
    let of_lines: u64 = report.sites.iter().filter_map(|it| it.time_ns).sum();
    let of_kernels: u64 = report.kernels.iter().filter_map(|it| it.time_ns).sum();
    assert_near(Some(of_lines as f64), of_kernels as f64, 100.0);
}
