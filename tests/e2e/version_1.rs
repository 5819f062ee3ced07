//! Files of format version 1, which every later release must read. Never write them anew.

use std::{fs, path::PathBuf};

use hsatrace_trace::testing::cases;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Finished, Records, hsatrace, in_checkout};

/// A made-up trace with every kind of record, or an audit log.
pub fn sample(name: &str) -> PathBuf {
    in_checkout("tests/samples/version-1").join(name)
}

/// Whether `now` says all that `then` did. Later releases may add fields.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (_, Value::Object(then)) => {
            then.iter().all(|(name, then)| now.get(name).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

#[track_caller]
fn assert_prints(arguments: &str, expected: &str) {
    let now = Finished::run(hsatrace(arguments).current_dir(sample(""))).code(0).records();
    let then = Records::parse(&fs::read_to_string(sample(expected)).expect("the sample"));
    assert_eq!(now.len(), then.len());
    now.iter().zip(&*then).for_each(|(now, then)| assert!(keeps(now, then), "{now}\n{then}"));
}

#[test]
fn a_trace_opens_whole() {
    assert_prints("dump trace.hsat", "trace.jsonl");
}

#[test]
fn an_audit_log_opens_whole() {
    assert_prints("audit --dir . --format jsonl", "audit/1.jsonl");
}

#[test]
fn property_damage_to_an_audit_log_costs_only_its_lines() {
    let (top, log) =
        (TempDir::new().unwrap(), fs::read_to_string(sample("audit/1.jsonl")).unwrap());
    fs::create_dir(top.path().join("audit")).unwrap();
    let [damaged, intact] = [0, 2].map(|line| log.lines().nth(line).unwrap().as_bytes());
    let versioned = b"{\"kind\":\"process\",\"format_version\":1,".len();
    let numbers = ["0", "-1", "9999", "1e30", "4294967295", "18446744073709551615", "null"];
    for seed in cases(40) {
        let (mut rng, mut line) = (fastrand::Rng::with_seed(seed), damaged.to_vec());
        for _ in 0..rng.usize(1..3) {
            let from = rng.usize(versioned..line.len());
            let at = from + line[from..].iter().position(u8::is_ascii_digit).unwrap_or(0);
            let digits = line[at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            match rng.u8(..8) {
                0 => line.truncate(from + 1),
                1 => line[from] = rng.u8(..),
                2 => drop(line.splice(at..at, [b'['; 1000])),
                _ => drop(line.splice(at..at + digits, rng.choice(numbers).unwrap().bytes())),
            }
        }
        let lines = [&line, &b"\n"[..], intact, b"\n"].concat();
        fs::write(top.path().join("audit/1.jsonl"), lines).unwrap();
        let audit = |options: &str| {
            let done =
                Finished::run(hsatrace(&format!("audit --dir . {options}")).current_dir(&top));
            assert!(done.status.success(), "seed {seed}: {}", done.stderr);
            done
        };
        let lines = audit("--format jsonl");
        let read = lines.records();
        assert_eq!(read[read.len() - 1]["id"], "node1-2", "seed {seed}");
        assert!(read.len() == 2 || lines.stderr.contains("is damaged"), "seed {seed}");
        let others = ["", "--by user", "--since 2h --kernel gemm", "--format parquet -o out"];
        audit(rng.choice(others).unwrap());
    }
}
