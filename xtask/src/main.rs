//! The project's chores. Each installs what it needs.

mod bench;
mod catalog;
mod debian;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod lint;
mod run;
mod setup;
mod softgpu;
mod spark;
mod test;
mod vm;

use std::{env, process::ExitCode};

const USAGE: &str = "usage: cargo xtask CHORE

  demo                           profile a running Python program, and print its report
  test [--suite NAME] [FILTER]   run the tests; suites: real-software, rocm-6.3.3, pythons,
                                 shared-data, packages, install
  vm [5.10|6.1|6.12]             run tests/vm on Debian's kernels with the real amdgpu, under QEMU
  dist [--profile dev]           make the .deb and the tarball in target/dist
  bench [NAME...]                measure what tracing costs, beside bpftrace
  lint                           check the format and lints of all code
  fuzz [SECONDS]                 run the property tests on fresh seeds (default 60 s)
  ebpf [--check]                 rebuild the checked-in BPF object, or compare it with its sources
  catalog LIBRARY...             list the functions that ROCm's libraries export and the catalog lacks
  softgpu                        build the software GPU and its workloads into target/softgpu
  spark                          run the queries of docs/fleet.md on Spark
  setup                          download what lint and every test suite need, ahead of time";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let outcome = match arguments[..] {
        ["demo"] => demo::run(),
        ["test", "--suite", suite] => test::suite(suite, None),
        ["test", "--suite", suite, filter] => test::suite(suite, Some(filter)),
        ["test"] => test::all(None),
        ["test", filter] if !filter.starts_with('-') => test::all(Some(filter)),
        ["bench", ref names @ ..] => bench::run(names),
        ["vm"] => vm::run(None),
        ["vm", series] => vm::run(Some(series)),
        ["dist"] => dist::run("release"),
        ["dist", "--profile", profile] => dist::run(profile),
        ["lint"] => lint::run(),
        ["fuzz"] => fuzz::run("60"),
        ["fuzz", seconds] => fuzz::run(seconds),
        ["ebpf"] => ebpf::update(),
        ["ebpf", "--check"] => ebpf::check(),
        ["catalog", ref libraries @ ..] if !libraries.is_empty() => catalog::run(libraries),
        ["softgpu"] => softgpu::build(),
        ["spark"] => spark::run(),
        ["setup"] => setup::downloads().and_then(|()| vm::downloads()),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
