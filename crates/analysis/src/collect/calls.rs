//! Calls, by function.

use std::mem;

use hsatrace_trace::{Call, Domain, Function, State, Value, is_failure};
use rustc_hash::FxHashSet;

use super::{Shared, context::kept};
use crate::{
    failure,
    registry::{AddressCache, Registry},
    rows::CallRow,
    spill::Event,
};

/// A shorter call or range cannot explain a gap.
pub const NOTABLE_NS: u64 = 100_000;

/// What a function does, as far as findings care.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Allocate,
    Free,
    /// These two use a pool, in stream order, and stall nothing.
    FromPool,
    ToPool,
    Sync,
    Copy,
    Launch,
    GraphLaunch,
    /// A wait for any event, in which a thread of the runtime spends its life.
    Listen,
    Other,
}

/// The first row whose text starts a function's name gives its role.
const ROLES: &[(&str, Role)] = &[
    ("hipMallocAsync", Role::FromPool),
    ("hipMallocFromPoolAsync", Role::FromPool),
    ("hipFreeAsync", Role::ToPool),
    ("hipMalloc", Role::Allocate),
    ("hipExtMalloc", Role::Allocate),
    ("hipHostMalloc", Role::Allocate),
    ("hipHostAlloc", Role::Allocate),
    ("hipMemAlloc", Role::Allocate),
    ("hipMemCreate", Role::Allocate),
    ("hsa_memory_allocate", Role::Allocate),
    ("hsa_amd_memory_pool_allocate", Role::Allocate),
    ("AMDKFD_IOC_ALLOC_MEMORY_OF_GPU", Role::Allocate),
    ("hipFree", Role::Free),
    ("hipHostFree", Role::Free),
    ("hipMemRelease", Role::Free),
    ("hsa_memory_free", Role::Free),
    ("hsa_amd_memory_pool_free", Role::Free),
    ("AMDKFD_IOC_FREE_MEMORY_OF_GPU", Role::Free),
    ("hipDeviceSynchronize", Role::Sync),
    ("hipStreamSynchronize", Role::Sync),
    ("hipEventSynchronize", Role::Sync),
    ("hipCtxSynchronize", Role::Sync),
    ("hipExecutionCtxSynchronize", Role::Sync),
    ("hsa_signal_wait", Role::Sync),
    ("hipMemcpy", Role::Copy),
    ("hsa_memory_copy", Role::Copy),
    ("hipLaunch", Role::Launch),
    ("hipDrvLaunch", Role::Launch),
    ("hipExtLaunch", Role::Launch),
    ("hipModuleLaunch", Role::Launch),
    ("hipExtModuleLaunch", Role::Launch),
    ("hipGraphLaunch", Role::GraphLaunch),
    ("AMDKFD_IOC_WAIT_EVENTS", Role::Listen),
    ("hsa_amd_signal_wait_any", Role::Listen),
];

impl Role {
    /// A function of CUDA has the role of its twin in HIP.
    fn of(name: &str) -> Self {
        let twin = name.strip_prefix("cuda").or(name.strip_prefix("cu"));
        let name = twin.map_or(name.to_owned(), |rest| format!("hip{rest}"));
        ROLES.iter().find(|row| name.starts_with(row.0)).map_or(Self::Other, |row| row.1)
    }

    /// Whether it is a fault to make such a call in every step.
    pub fn is_costly(self) -> bool {
        matches!(self, Self::Allocate | Self::Free | Self::Sync | Self::Copy)
    }
}

#[derive(Default)]
pub struct Calls {
    pub functions: Registry<(Domain, String), FunctionFacts, { 1 << 14 }>,
    pub failures: Registry<(usize, i64), Failure, 4096>,
    threads: Registry<(usize, u32), Thread, { 1 << 15 }>,
    /// The calls of the role `Listen`, by thread and function.
    waits: Registry<(usize, usize), Waits, { 1 << 15 }>,
    cache: AddressCache<Function>,
}

#[derive(Default)]
struct Thread {
    process: usize,
    /// Whether it has done what only the program's threads do.
    is_programs: bool,
}

struct Waits {
    thread: usize,
    function: usize,
    row: CallRow,
}

pub struct FunctionFacts {
    pub row: CallRow,
    pub role: Role,
}

/// The calls of one function that gave the program one error.
pub struct Failure {
    pub function: usize,
    pub status: i64,
    pub count: u64,
    /// That of the first.
    pub process: usize,
    /// False if the tracer did not know whether the function returns a status.
    pub is_certain: bool,
}

impl Calls {
    /// Gives the function's number.
    #[inline]
    pub fn add(&mut self, process: usize, call: &Call, shared: &mut Shared) -> Option<usize> {
        let function = self.cache.id(&call.function, || {
            let (domain, name) = (call.function.domain, kept(&call.function.name));
            let role = Role::of(&name);
            let key = (domain, name.clone());
            self.functions.id(&key, || FunctionFacts { row: CallRow::new(domain, name), role })
        })?;
        let open_until = (call.state == State::Unfinished).then_some(shared.clock.latest);
        let end = call.end_ns.or(open_until).unwrap_or(call.start_ns);
        let Some(time) = shared.clock.clip(call.start_ns, end) else { return Some(function) };
        let FunctionFacts { row, role } = &mut self.functions[function];
        // What the runtime calls on its own behalf, and how that fails, is its own affair.
        let is_programs = call.parent.is_none();
        let new_thread = || Thread { process, is_programs: false };
        let thread = self.threads.recent_id((process, call.tid), new_thread);
        if let Some(thread) = thread {
            let is_runtimes = matches!(row.domain, Domain::Hsa | Domain::Kfd);
            self.threads[thread].is_programs |= !is_runtimes || is_programs && *role == Role::Sync;
        }
        let waits = thread.filter(|_| *role == Role::Listen).and_then(|thread| {
            let new = || Waits { thread, function, row: CallRow::new(row.domain, String::new()) };
            self.waits.row(&(thread, function), new)
        });
        let counted = waits.map_or(&mut *row, |waits| &mut waits.row);
        counted.calls += 1;
        if call.end_ns.is_some() {
            counted.add_time(time.1 - time.0);
        }
        if is_programs && (role.is_costly() || time.1 - time.0 >= NOTABLE_NS) {
            let thread = (process as u64) << 32 | u64::from(call.tid);
            shared.spill.push(Event::CALL, process, function, time, thread);
        }
        if let Some(status) = call.result.filter(|&it| it != 0 && is_failure(row.domain, it)) {
            let is_certain = call.failed();
            row.errors += u64::from(is_certain);
            let may_have_failed =
                is_certain || matches!(call.arg("as_status"), Some(Value::Text(_)));
            // Running out of memory is a finding of its own.
            let is_told = is_retried(row.domain, status) || failure::is_out_of_memory(call);
            if may_have_failed && is_programs && !is_told {
                let new = || Failure { function, status, count: 0, process, is_certain };
                self.failures.row(&(function, status), new)?.count += 1;
            }
        }
        Some(function)
    }

    /// Sets the waits of the runtime's own threads apart. `launchers` are the threads, by process,
    /// that launched kernels.
    pub fn finish(&mut self, launchers: impl Iterator<Item = (usize, u32)>) {
        for thread in launchers.filter_map(|key| self.threads.find(&key)).collect::<Vec<_>>() {
            self.threads[thread].is_programs = true;
        }
        // Where no thread is known to be the program's, any may be.
        let told: FxHashSet<_> =
            self.threads.iter().filter(|it| it.is_programs).map(|it| it.process).collect();
        for Waits { thread, function, mut row } in mem::take(&mut self.waits).into_rows() {
            let Thread { process, is_programs } = self.threads[thread];
            if !is_programs && told.contains(&process) {
                (row.runtime_waits, row.runtime_wait_ns) =
                    (row.calls, row.time_ns.take().unwrap_or(0));
                row.longest_ns = None;
            }
            self.functions[function].row.add(row);
        }
    }
}

/// The runtime repeats an ioctl that gave `EINTR` or `EAGAIN`.
fn is_retried(domain: Domain, status: i64) -> bool {
    domain == Domain::Kfd && matches!(status, -4 | -11)
}
