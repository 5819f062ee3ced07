use std::{
    fs::{self, File},
    path::Path,
    time::{Duration, SystemTime},
};

use hsatrace_trace::testing::cases;
use tempfile::TempDir;

use super::*;
use crate::daemon::settings::Audit;

fn entry(number: u32, state: State) -> Entry {
    let mut entry = Entry { id: format!("{number:04}"), state, ..Entry::default() };
    entry.process.command = vec!["a\n\u{1b}\"é".repeat(number as usize % 7)];
    entry
}

fn write(store: &mut Store, entry: Entry) {
    store.write(&Line::Process(Box::new(entry)));
}

fn entries(top: &Path) -> Vec<Entry> {
    let mut entries = Vec::new();
    let take = |line| {
        if let Line::Process(entry) = line {
            entries.push(*entry);
        }
        Ok(())
    };
    read(top, None, take).unwrap();
    entries
}

fn segments(top: &Path) -> Vec<std::path::PathBuf> {
    let files = fs::read_dir(top.join("audit")).unwrap();
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Each run dies while it adds a last line: anywhere in it, or before it removes the file.
#[test]
fn property_each_process_is_read_once_wherever_the_daemon_dies() {
    for seed in cases(20) {
        let (mut random, top) = (fastrand::Rng::with_seed(seed), TempDir::new().unwrap());
        let (top, mut started) = (top.path(), 0);
        for _ in 0..4 {
            let (mut store, LastRun { unfinished, gap }) =
                Store::open(top, Audit::default()).unwrap();
            assert_eq!(gap.is_some(), started > 0);
            for entry in unfinished {
                write(&mut store, Entry { state: State::Vanished, ..entry });
            }
            for _ in 0..random.u32(..4) {
                write(&mut store, entry(started, State::Running));
                if random.bool() {
                    write(&mut store, entry(started, State::Ended));
                }
                started += 1;
            }
            let last = Line::Process(Box::new(entry(started, State::Ended)));
            store.write(&last);
            write(&mut store, entry(started, State::Running));
            started += 1;
            let file = File::options().write(true).open(segments(top).pop().unwrap()).unwrap();
            let torn = random.choice([0, 1, 2, last.to_bytes().len() / 2, last.to_bytes().len()]);
            file.set_len(file.metadata().unwrap().len() - torn.unwrap() as u64).unwrap();
            drop(store);

            let mut read: Vec<_> = entries(top).into_iter().map(|e| (e.id, e.process)).collect();
            read.sort_by(|a, b| a.0.cmp(&b.0));
            let all = (0..started).map(|number| entry(number, State::Ended));
            assert_eq!(read, all.map(|e| (e.id, e.process)).collect::<Vec<_>>(), "seed {seed}");
        }
    }
}

#[test]
fn the_oldest_lines_go_for_size_and_for_age() {
    let (top, limits) = (TempDir::new().unwrap(), Audit { max_size: 64 << 10, ..Audit::default() });
    let (mut store, ..) = Store::open(top.path(), limits.clone()).unwrap();
    (0..200).for_each(|number| write(&mut store, entry(number, State::Ended)));
    let (files, kept) = (segments(top.path()), entries(top.path()));
    let bytes: u64 = files.iter().map(|path| path.metadata().unwrap().len()).sum();
    assert!((48 << 10..=64 << 10).contains(&bytes), "{bytes}");
    assert_eq!(kept.last().unwrap().id, "0199");

    let long_ago = SystemTime::now() - limits.max_age - Duration::from_secs(60);
    files[..3].iter().for_each(|path| File::open(path).unwrap().set_modified(long_ago).unwrap());
    store.set_limits(limits);
    store.tick();
    assert_eq!(segments(top.path()), files[3..]);
}

#[test]
fn damage_and_new_kinds_are_skipped_and_a_new_version_is_refused() {
    let top = TempDir::new().unwrap();
    fs::create_dir(top.path().join("audit")).unwrap();
    let good = String::from_utf8(Line::Process(entry(1, State::Ended).into()).to_bytes()).unwrap();
    let path = top.path().join("audit/1.jsonl");
    fs::write(&path, format!("\0\0\n{{\"kind\":\"later\"}}\n{good}")).unwrap();
    assert_eq!(entries(top.path()), [entry(1, State::Ended)]);
    fs::write(&path, "{\"format_version\":2}\n").unwrap();
    assert!(
        format!("{:#}", read(top.path(), None, |_| Ok(())).unwrap_err())
            .ends_with("upgrade hsatrace")
    );
}

#[test]
fn gpu_time_is_cut_to_the_query() {
    let at = |hour: u32| format!("2026-01-01T{hour:02}:00:00Z");
    let held = Entry {
        open_time: at(1),
        last_seen_time: at(5),
        gpu_ids: vec![7, 8],
        ..entry(0, State::Ended)
    };
    let since =
        |hour| Query { since: humantime::parse_rfc3339(&at(hour)).ok(), ..Query::default() };
    let hours = |hour| Timelines::default().hold(&held, &since(hour)).time().as_secs() / 3600;
    assert_eq!([0, 4, 6].map(hours), [8, 2, 0]);
    let line = Line::Process(held.into());
    assert_eq!([4, 6].map(|hour| since(hour).matches(&line)), [true, false]);
}

/// Processes share GPUs, and the wall clock is set back and forth while they run.
#[test]
fn property_gpu_time_is_the_union_for_each_gpu_whatever_the_wall_clock_does() {
    const SECOND: u64 = 1_000_000_000;
    for seed in cases(100) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut holdings, mut is_held) = (Holdings::default(), [[false; 60]; 2]);
        let (mut timelines, mut seconds) = (Timelines::default(), 0);
        for _ in 0..random.u32(..12) {
            let (gpu, start, length) = (random.usize(..2), random.u64(..40), random.u64(..20));
            let boots = [(); 2].map(|()| random.u64(500_000..500_003) * 3600);
            let [first, second] = boots.map(|at| SystemTime::UNIX_EPOCH + Duration::from_secs(at));
            let open_time = rfc3339(first + Duration::from_secs(start));
            let mut entry = Entry { open_time, gpu_ids: vec![gpu as u32], ..Entry::default() };
            entry.see(start * SECOND, first);
            entry.see((start + length) * SECOND, second);
            seconds += holdings.add(0, &timelines.hold(&entry, &Query::default())).as_secs();
            is_held[gpu][start as usize..(start + length) as usize].fill(true);
        }
        let held = is_held.as_flattened().iter().filter(|&&is_held| is_held).count();
        assert_eq!(seconds, held as u64, "seed {seed}");
    }
}
