//! Safe forms of the kernel's helpers.

use core::{
    ffi::c_void,
    intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd},
    mem::MaybeUninit,
    ptr,
};

use aya_ebpf::{bindings::pt_regs, helpers::generated as kernel};
use bytemuck::Pod;

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: it takes no arguments.
    unsafe { kernel::bpf_ktime_get_boot_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { kernel::bpf_get_prandom_u32() }
}

#[inline(always)]
pub fn attach_cookie(context: *mut c_void) -> u64 {
    // SAFETY: the verifier checks that this is the program's context.
    unsafe { kernel::bpf_get_attach_cookie(context) }
}

/// Fills `to` from the target. It never faults a page in, and fails where it would have to.
#[inline(always)]
pub fn read_into<T: Pod>(to: &mut T, address: u64) -> bool {
    read_bytes(bytemuck::bytes_of_mut(to), size_of::<T>(), address)
}

/// Fills the first `count` bytes of `to` from the target.
#[inline(always)]
pub fn read_bytes(to: &mut [u8], count: usize, address: u64) -> bool {
    let count = at_most(count, to.len()) as u32;
    // SAFETY: `to` has room, and the helper checks the address.
    unsafe { kernel::bpf_probe_read_user(to.as_mut_ptr().cast(), count, address as _) == 0 }
}

#[inline(always)]
pub fn read<T: Pod>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    let (to, size) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
    // SAFETY: on success the helper has filled it, and any bytes are a `T`.
    unsafe {
        (kernel::bpf_probe_read_user(to, size, address as _) == 0).then(|| value.assume_init())
    }
}

/// Copies a string of the target. Gives its size with the NUL, or 0 if it cannot be read.
#[inline(always)]
pub fn read_text(to: &mut [u8], address: u64) -> usize {
    let room = to.len() as u32;
    // SAFETY: `to` has room, and the helper checks the address.
    let size =
        unsafe { kernel::bpf_probe_read_user_str(to.as_mut_ptr().cast(), room, address as _) };
    size.max(0) as usize
}

/// Reads a member of a kernel struct, or gives 0.
#[inline(always)]
pub fn member<T: Pod>(object: u64, offset: u32) -> T {
    let mut value = T::zeroed();
    let (to, from) = (ptr::from_mut(&mut value).cast(), object + u64::from(offset));
    // SAFETY: `value` has room, and the helper checks the address.
    unsafe { kernel::bpf_probe_read_kernel(to, size_of::<T>() as u32, from as _) };
    value
}

/// `min`, in a form that the verifier follows even where the compiler knows it to be needless.
#[inline(always)]
pub fn at_most(value: usize, limit: usize) -> usize {
    opaque(value).min(limit)
}

/// Hides a value from the compiler, so that a test of it reaches the verifier as it is written.
/// The compiler ends loops with `!=`, which Linux 6.1 can follow only between constants.
#[inline(always)]
pub fn opaque<T: Copy>(value: T) -> T {
    // SAFETY: it is a local.
    unsafe { ptr::read_volatile(&value) }
}

/// Adds atomically, and gives the old value.
#[inline(always)]
pub fn fetch_add(counter: &mut u64, amount: u64) -> u64 {
    // SAFETY: it comes from a reference.
    unsafe { atomic_xadd::<u64, u64, { SeqCst }>(counter, amount) }
}

/// Replaces `old` by `new` atomically, and gives what was there.
#[inline(always)]
pub fn compare_exchange(word: &mut u64, old: u64, new: u64) -> u64 {
    // SAFETY: it comes from a reference.
    unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(word, old, new).0 }
}

/// Whether [`repeat`] goes on.
#[repr(i64)]
pub enum Flow {
    Continue,
    Stop,
}

/// Calls `step` up to `times`. A number that changes from step to step belongs in a map's value,
/// such as the thread's: on the stack, some verifiers follow it through every step, and give up.
#[inline(always)]
pub fn repeat<T>(times: u32, state: &mut T, step: extern "C" fn(u64, &mut T) -> Flow) {
    // SAFETY: the helper calls `step` with `state`, and with nothing else.
    unsafe { kernel::bpf_loop(times, step as *mut c_void, ptr::from_mut(state).cast(), 0) };
}

/// The registers that the current thread had when it entered the kernel.
#[inline(always)]
pub fn user_registers() -> &'static pt_regs {
    // SAFETY: the helper gives the thread's saved registers.
    unsafe { &*(kernel::bpf_task_pt_regs(kernel::bpf_get_current_task_btf()) as *const pt_regs) }
}

/// A word of a struct of the target, or 0.
#[inline(always)]
pub fn word(base: u64, offset: u32) -> u64 {
    read(base.wrapping_add(offset.into())).unwrap_or(0)
}
