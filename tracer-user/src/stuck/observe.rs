//! Watches one process.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use hsatrace_trace::{Owner, Process};

use super::{
    calls::{self, Exports, ThreadState},
    observation::{Observation, State},
    ring::{Kernels, Look, Ring},
};
use crate::{
    correlate::Names,
    host::{self, identity, topology, usage},
    poll::{Code, MAX_INDEX, take},
    process::{
        Target, libraries, maps,
        queues::{self, Search},
    },
};

/// How long after the watch a running thread may still be sampled, and its call be named. The
/// verdict does not wait longer for them.
const SAMPLING: Duration = Duration::from_millis(300);
const NAMING: Duration = Duration::from_millis(600);

type Queues = BTreeMap<u64, Look>;

/// Gives `None` if the process ends first.
pub fn observe(owner: Owner, duration: Duration, exports: Arc<Exports>) -> Option<Observation> {
    let observation = Target::open(owner.pid).map(Arc::new).and_then(|target| {
        let observation = watch(&target, owner, duration, exports);
        if target.has_lost_memory() { Err(io::ErrorKind::NotFound.into()) } else { observation }
    });
    match observation {
        Ok(observation) => Some(observation),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => None,
        Err(error) => {
            let process = Process { owner, ..identity::describe(owner.pid).ok()? };
            Some(Observation::unreadable(process, &error))
        }
    }
}

fn watch(
    target: &Arc<Target>,
    owner: Owner,
    duration: Duration,
    exports: Arc<Exports>,
) -> io::Result<Observation> {
    let (maps, mut search) = (maps::read(target)?, Search::default());
    let before = find_queues(target, &maps, &mut search, &Queues::new());
    let began = Instant::now();

    // All that is slow is done while the watch runs.
    let libraries = libraries::all(target, &maps);
    let (mut code, mut names) = (Code::default(), Names::new(owner));
    code.loader_state = libraries.iter().find_map(|library| library.loader_state);
    let mut records: Vec<_> = libraries.iter().map(|library| library.record.clone()).collect();
    records.dedup();
    let ((sender, threads), its_target) = (mpsc::channel(), target.clone());
    let sampled_by = began + duration + SAMPLING;
    thread::Builder::new().name("calls".into()).spawn(move || {
        sender.send(calls::of_threads(&its_target, &maps, &libraries, &exports, sampled_by)).ok()
    })?;
    code.read_all(target, &mut names);
    let process = Process { owner, libraries: records, ..identity::describe(owner.pid)? };
    let gpu_indexes = topology::indexes(owner.pid);
    thread::sleep(duration.saturating_sub(began.elapsed()));

    let watched = began.elapsed();
    let after = find_queues(target, &maps::read(target)?, &mut search, &before);
    let rings: Vec<_> =
        after.iter().map(|(id, &now)| Ring::read(&**target, owner, before.get(id), now)).collect();
    code.read_all(target, &mut names);
    let kernels = name_kernels(&rings, &mut names);
    let has_unloaded = rings.iter().map(Ring::loads).sum::<u64>() > code.objects() as u64;
    let describe = |ring: &Ring| {
        let mut queue = ring.state(&**target, &rings, &kernels);
        queue.gpu_index = queue.gpu_id.and_then(|gpu_id| gpu_indexes.get(&gpu_id).copied());
        if has_unloaded {
            queue.forget_retired_names();
        }
        queue
    };
    let queues: Vec<_> = rings.iter().map(describe).collect();
    let state = match state(&indexes(&before), &indexes(&after)) {
        State::Idle if queues.iter().any(|queue| queue.doubt.is_some()) => State::Unknown,
        State::Idle if queues.iter().any(|queue| queue.unpublished.is_some()) => State::Waiting,
        state => state,
    };
    let threads = threads.recv_timeout((duration + NAMING).saturating_sub(began.elapsed()));
    let threads = threads.unwrap_or_else(|_| {
        let unknown = Some("its stack was not read in time; try a longer --for".into());
        vec![ThreadState { tid: owner.pid, unknown, ..ThreadState::default() }]
    });
    Ok(Observation {
        process,
        host: host::host_name(),
        state,
        waiting_in: calls::most_telling(&threads),
        watched_ns: Some(watched.as_nanos() as u64),
        threads,
        queues,
        ..Observation::default()
    })
}

/// Searches what `search` has not seen, and then reads every queue at nearly one instant.
fn find_queues(
    target: &Target,
    maps: &[maps::Mapping],
    search: &mut Search,
    known: &Queues,
) -> Queues {
    let round = search.round(maps);
    let new = search.look(target, maps, &[round.likely, round.unlikely].concat());
    let found = known
        .values()
        .map(|look| &look.found)
        .chain(&new)
        .filter_map(|old| queues::at(target, maps, old.address));
    let sound = found.filter(|found| found.head.write_index.max(found.head.read_index) < MAX_INDEX);
    // The write index is read first, so the read index can seem to have passed it.
    let looks = sound.map(|mut found| {
        found.head.write_index = found.head.write_index.max(found.head.read_index);
        let front = take::front(target, &found.head, found.head.read_index);
        (found.head.id, Look { found, front, occupied_cus: None })
    });
    let (mut looks, mut by_gpu): (Queues, _) = (looks.collect(), BTreeMap::new());
    for Look { found, occupied_cus, .. } in looks.values_mut() {
        let ask = || usage::occupied_cus(target.pid, found.gpu_id);
        *occupied_cus = *by_gpu.entry(found.gpu_id).or_insert_with(ask);
    }
    looks
}

/// Each queue's front and write index, by its id.
pub(super) type Indexes = BTreeMap<u64, (u64, u64)>;

fn indexes(queues: &Queues) -> Indexes {
    queues.iter().map(|(&id, queue)| (id, (queue.front, queue.found.head.write_index))).collect()
}

/// Work that was sent during the watch has not waited for all of it, and so counts as progress.
pub(super) fn state(before: &Indexes, after: &Indexes) -> State {
    let then = |id| before.get(id).copied().unwrap_or_default();
    if after.iter().any(|(id, now)| now.0 != then(id).0) {
        State::Progressing
    } else if after.keys().any(|id| then(id).0 < then(id).1) {
        State::Waiting
    } else if before == after {
        State::Idle
    } else {
        State::Progressing
    }
}

fn name_kernels(rings: &[Ring], names: &mut Names) -> Kernels {
    let unwanted = &mut Vec::new();
    names.advance(u64::MAX, unwanted);
    let named = |address| Some((address, names.kernel(address, u64::MAX, (None, None), unwanted)?));
    rings.iter().flat_map(Ring::kernel_objects).filter_map(named).collect()
}
