//! What could be traced in a process. It is read, and never probed.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    sync::Arc,
};

use super::finding::{Finding, Status};
use crate::{
    Targets,
    catalog::Family,
    host::{identity, processes, scan::Scan},
    inspect::command,
    probe,
    process::{
        Memory, Target, libraries,
        maps::{self, Mapping},
        queues,
    },
    session::targets,
    sites::{Function, Library, Limit, Live},
};

pub fn examine(targets: &Targets, with_children: bool) -> Vec<Finding> {
    let of_target = |finding: Finding| vec![finding.about("The target")];
    let pids = match (targets, targets::selector(targets)) {
        (_, Err(error)) => return of_target(Finding::refused("target", error)),
        (Targets::Command(words), _) => return of_command(words),
        (Targets::Pids(pids), _) => pids.clone(),
        (_, Ok(selector)) => selector.iter().flat_map(|it| Scan::of(it).pids).collect(),
    };
    if pids.is_empty() {
        return of_target(Finding::ok("target", "no such process uses a GPU yet"));
    }
    let mut findings = Vec::new();
    for &id in &pids {
        let opened = targets::process_of(id)
            .and_then(|pid| Target::open(pid).map_err(|error| targets::refusal(pid, error)));
        let target = match opened {
            Ok(target) => Arc::new(target),
            Err(error) => {
                findings.push(Finding::refused("target", error).about(format!("pid {id}")));
                continue;
            }
        };
        let mut found = of_process(&target);
        let follows = with_children && matches!(targets, Targets::Pids(_));
        let mut descendants = if follows { processes::children(target.pid) } else { Vec::new() };
        while let Some(pid) = descendants.pop() {
            if !pids.contains(&pid) {
                found.extend(Target::open(pid).map(Arc::new).iter().flat_map(of_process));
                descendants.extend(processes::children(pid));
            }
        }
        if found.is_empty() {
            let detail = "no ROCm runtime is loaded yet; a trace would watch for one";
            found.push(Finding::ok("library", detail).about(title(target.pid)));
        }
        findings.extend(found);
    }
    findings
}

fn title(pid: u32) -> String {
    let program = identity::describe(pid).ok().and_then(|process| process.exe);
    program.map_or_else(|| format!("pid {pid}"), |program| format!("pid {pid}: {program}"))
}

fn of_command(words: &[OsString]) -> Vec<Finding> {
    let program = words[0].to_string_lossy();
    let mut findings = Vec::new();
    for (file, families) in command::linked_libraries(words) {
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
        findings.push(Finding::ok("library", path.unwrap_or_default().display()));
        findings.extend(of_library(&file, &families, None));
    }
    if command::find_program(&words[0]).is_none() {
        let fix = "check its path and that it is executable";
        findings = vec![Finding::failed("target", format!("cannot find {program}"), fix)];
    } else if findings.is_empty() {
        findings.push(Finding::ok("library", "it links no ROCm; a trace would watch for one"));
    }
    findings.into_iter().map(|finding| finding.about(&program)).collect()
}

/// Returns no findings for a process that has not loaded ROCm.
fn of_process(target: &Arc<Target>) -> Vec<Finding> {
    let maps = maps::read(target).unwrap_or_default();
    let mut mapped = libraries::all(target, &maps);
    mapped.dedup_by_key(|library| library.load_bias);
    let mut findings = Vec::new();
    for library in &mapped {
        let record = &library.record;
        let [version, build] =
            [&record.version, &record.build_id].map(|it| it.as_deref().unwrap_or("unknown"));
        let detail = format!("{}, version {version}, build {build}", record.path);
        findings.push(Finding::ok("library", detail));
        let live = Live { load_bias: library.load_bias, read_word: &|at| target.read(at) };
        match &library.file {
            Some(file) => findings.extend(of_library(file, &library.families, Some(&live))),
            None => findings.push(
                Finding::untested("sites", "only root may open a mapped file")
                    .with_fix("run it with sudo"),
            ),
        }
    }
    if !mapped.is_empty() || maps.iter().any(|mapping| mapping.doorbell_gpu().is_some()) {
        findings.push(of_queues(target, &maps));
    }
    let title = title(target.pid);
    findings.into_iter().map(|finding| finding.about(&title)).collect()
}

fn of_library(file: &File, families: &[Family], live: Option<&Live>) -> Vec<Finding> {
    const REPORT: &str = "report this output, with where the library came from";
    let analyse = || -> io::Result<_> {
        let bytes = probe::read_sparsely(file)?;
        let library = Library::parse(&bytes).map_err(io::Error::other)?;
        let (mut functions, mut limits) = (Vec::new(), Vec::new());
        for &family in families {
            let found = library.functions(&|symbol| family.owns(symbol), live);
            limits.extend(library.limits(family, &found));
            functions.extend(found);
        }
        let mut findings = vec![sites(&functions)];
        findings.extend(live.and_then(|_| api_table(&functions)));
        if families.contains(&Family::Rccl) {
            findings.push(Finding::ok("communicators", "their ranks and sizes can be read"));
        }
        if families.contains(&Family::Hsa) {
            findings.push(Finding::ok("doorbell", "its function is found"));
            findings.push(Finding::ok("loader-hook", "found, so each load of code is seen"));
            limits.extend(library.dispatch_limits());
        }
        for Limit { check, detail } in limits {
            findings.retain(|finding| finding.check != check || finding.status != Status::Ok);
            findings.push(Finding::limited(check, detail, REPORT));
        }
        Ok(findings)
    };
    analyse().unwrap_or_else(|error| {
        vec![Finding::limited("sites", format!("it cannot be probed: {error}"), REPORT)]
    })
}

fn sites(functions: &[Function]) -> Finding {
    let cheap = functions.iter().filter(|function| function.entry.emulated).count();
    let exits = functions.iter().filter(|function| !function.exits.is_empty()).count();
    let all = functions.len();
    let detail = format!("{all} functions: {cheap} have a cheap entry, {exits} a seen exit");
    Finding::ok("sites", detail)
}

/// `None` for a library with no API table.
fn api_table(functions: &[Function]) -> Option<Finding> {
    let detail = match functions.iter().filter(|function| function.is_hooked).count() {
        0 if functions.iter().all(|function| function.slot.is_none()) => return None,
        0 => "no other tool has hooked it".into(),
        count => format!("a tool has hooked {count} functions, so the originals are probed"),
    };
    Some(Finding::ok("api-table", detail))
}

fn of_queues(target: &Target, maps: &[Mapping]) -> Finding {
    let mut gpus: Vec<_> = queues::all(target, maps).iter().map(|queue| queue.gpu_id).collect();
    gpus.sort_unstable();
    let counts = gpus.chunk_by(u32::eq).map(|on| format!("{} on GPU {}", on.len(), on[0]));
    let counts = counts.collect::<Vec<_>>().join(", ");
    Finding::ok("queues", if gpus.is_empty() { "none yet" } else { &counts })
}
