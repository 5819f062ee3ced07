//! Calls, by function.

use hsatrace_trace::{Call, Domain, Function, State, Value, is_failure};

use super::{Shared, context::kept};
use crate::{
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
    Sync,
    Copy,
    Launch,
    Other,
}

/// The first row whose text starts a function's name gives its role.
const ROLES: &[(&str, Role)] = &[
    // These take from a pool, in stream order, and stall nothing.
    ("hipMallocAsync", Role::Other),
    ("hipMallocFromPoolAsync", Role::Other),
    ("hipFreeAsync", Role::Other),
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
];

#[derive(Default)]
pub struct Calls {
    pub functions: Registry<(Domain, String), FunctionFacts, { 1 << 14 }>,
    pub failures: Registry<(usize, i64), Failure, 4096>,
    cache: AddressCache<Function>,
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
            let role =
                ROLES.iter().find(|row| name.starts_with(row.0)).map_or(Role::Other, |r| r.1);
            let key = (domain, name.clone());
            self.functions.id(&key, || FunctionFacts { row: CallRow::new(domain, name), role })
        })?;
        let open_until = (call.state == State::Unfinished).then_some(shared.clock.latest);
        let end = call.end_ns.or(open_until).unwrap_or(call.start_ns);
        let Some(time) = shared.clock.clip(call.start_ns, end) else { return Some(function) };
        let FunctionFacts { row, role } = &mut self.functions[function];
        row.calls += 1;
        if call.end_ns.is_some() {
            row.add_time(time.1 - time.0);
        }
        // What the runtime calls on its own behalf, and how that fails, is its own affair.
        let is_programs = call.parent.is_none();
        let in_loops = !matches!(role, Role::Launch | Role::Other);
        if is_programs && (in_loops || time.1 - time.0 >= NOTABLE_NS) {
            let thread = (process as u64) << 32 | u64::from(call.tid);
            shared.spill.push(Event::CALL, process, function, time, thread);
        }
        if let Some(status) = call.result.filter(|&it| it != 0 && is_failure(row.domain, it)) {
            let is_certain = call.failed();
            row.errors += u64::from(is_certain);
            let may_have_failed =
                is_certain || matches!(call.arg("as_status"), Some(Value::Text(_)));
            if may_have_failed && is_programs && !is_retried(row.domain, status) {
                let new = || Failure { function, status, count: 0, process, is_certain };
                self.failures.row(&(function, status), new)?.count += 1;
            }
        }
        Some(function)
    }
}

/// The runtime repeats an ioctl that gave `EINTR` or `EAGAIN`.
fn is_retried(domain: Domain, status: i64) -> bool {
    domain == Domain::Kfd && matches!(status, -4 | -11)
}
