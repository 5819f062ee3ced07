//! KFD's opens and ioctls: at the driver's own functions, by fentry or else by kprobe, or at the
//! target's own `ioctl`.

use aya_ebpf::{
    bindings::pt_regs,
    macros::{fentry, fexit, kprobe, kretprobe},
    programs::{FEntryContext, FExitContext, ProbeContext, RetProbeContext},
};
use tracer_common::{
    cookie::Cookie,
    maps::Lost,
    wire::{Entry, Exit, Header, MAX_IOCTL_BYTES, kind},
};

use crate::{
    helpers::{member, now_ns, read_bytes, user_registers},
    maps::{count_loss, send, send_control, setting},
    task::Task,
    thread::Thread,
};

const FILE_WORDS: usize = 3;

/// The ioctl that a thread is in. Only fexit is given the arguments again.
#[repr(C)]
pub struct Ioctl {
    /// 0 if it is in none.
    pub correlation: u64,
    argument: u64,
    command: u32,
    awaits_kretprobe: bool,
}

#[fentry]
fn kfd_opened(_: FEntryContext) -> u32 {
    report_open()
}

#[kprobe]
fn kprobe_open(_: ProbeContext) -> u32 {
    report_open()
}

#[inline(always)]
fn report_open() -> u32 {
    send_control(kind::KFD_OPEN, 0, Task::current().pid(), ());
    0
}

#[fentry]
fn kfd_ioctl_entered(context: FEntryContext) -> u32 {
    if let Some(thread) = Thread::current() {
        enter(thread, context.arg(1), context.arg(2), 0);
    }
    0
}

#[fexit]
fn kfd_ioctl_left(context: FExitContext) -> u32 {
    if let Some(thread) = Thread::known() {
        leave(thread, context.arg(3));
    }
    0
}

#[kprobe]
fn kprobe_ioctl(context: ProbeContext) -> u32 {
    // SAFETY: the kernel passes the function's registers.
    let registers = unsafe { &*context.regs };
    if let Some(thread) = Thread::current() {
        count_missed_return(thread);
        enter(thread, registers.rsi as u32, registers.rdx, 0);
        thread.ioctl.awaits_kretprobe = true;
    }
    0
}

#[kretprobe]
fn kretprobe_ioctl(context: RetProbeContext) -> u32 {
    if let Some(thread) = Thread::known() {
        // SAFETY: as above.
        leave(thread, unsafe { (*context.regs).rax });
    }
    0
}

/// For a thread that is known to be outside the driver. A kretprobe follows only so many calls at
/// a time, in the whole machine, and passes over the others.
#[inline(always)]
pub fn count_missed_return(thread: &mut Thread) {
    if thread.ioctl.awaits_kretprobe && core::mem::take(&mut thread.ioctl.correlation) != 0 {
        count_loss(thread.process, Lost::IoctlReturn, 0);
    }
}

/// A site in libc's `ioctl`. At both, `rsi` holds the command.
#[inline(never)]
pub fn in_libc(thread: &mut Thread, registers: &pt_regs, cookie: Cookie) {
    let command = registers.rsi as u32;
    if cookie.argument() == Cookie::AFTER_SYSCALL.into() {
        // A signal's handler may make an ioctl inside another.
        if command == thread.ioctl.command {
            leave(thread, registers.rax);
        }
    } else if (command >> 8) as u8 == b'K' {
        // The console's ioctls use the same letter, so the collector checks the file.
        let inode = inode_of(registers.rdi as u32);
        let file_system = member(inode, setting(|s| &s.layout.inode_sb));
        let file: [u64; FILE_WORDS] = [
            member::<u32>(file_system, setting(|s| &s.layout.super_block_dev)).into(),
            member(inode, setting(|s| &s.layout.inode_ino)),
            member::<u32>(inode, setting(|s| &s.layout.inode_rdev)).into(),
        ];
        // SAFETY: the draft's tail is aligned, and longer than this.
        unsafe { thread.entry_draft().tail.as_mut_ptr().cast::<[u64; FILE_WORDS]>().write(file) };
        enter(thread, command, registers.rdx, FILE_WORDS);
    }
}

#[inline(always)]
fn inode_of(descriptor: u32) -> u64 {
    let files = member(Task::current().0, setting(|s| &s.layout.task_files));
    let table = member(files, setting(|s| &s.layout.files_fdt));
    if descriptor >= member(table, setting(|s| &s.layout.fdtable_max_fds)) {
        return 0;
    }
    let array: u64 = member(table, setting(|s| &s.layout.fdtable_fd));
    member(member(array + u64::from(descriptor) * 8, 0), setting(|s| &s.layout.file_inode))
}

/// Copies the ioctl's argument struct, and gives how much of it.
#[inline(always)]
fn read_argument(to: &mut [u8], command: u32, address: u64) -> usize {
    let bytes = (command as usize >> 16 & 0x3fff).min(MAX_IOCTL_BYTES);
    if read_bytes(&mut to[..MAX_IOCTL_BYTES], bytes, address) { bytes } else { 0 }
}

/// `words` of the draft's tail are filled already.
#[inline(always)]
fn enter(thread: &mut Thread, command: u32, argument: u64, words: usize) {
    let (parent, correlation) =
        (thread.frames.innermost(user_registers().rsp), thread.new_correlation());
    let function = command as u16 & 0xff;
    let header = Header { function, count: words as u32, ..thread.header(kind::ENTRY, now_ns()) };
    let draft = thread.entry_draft();
    draft.head = Entry { header, correlation, parent };
    let bytes = read_argument(&mut draft.tail[words * 8..], command, argument);
    if send(draft, size_of::<Entry>() + words * 8 + bytes) {
        (thread.ioctl.correlation, thread.ioctl.argument) = (correlation, argument);
        thread.ioctl.command = command;
    } else {
        thread.ioctl.correlation = 0;
        count_loss(header.process, Lost::Entry, function);
    }
}

#[inline(always)]
fn leave(thread: &mut Thread, result: u64) {
    let Ioctl { correlation, argument, command, .. } = thread.ioctl;
    if correlation == 0 {
        return;
    }
    thread.ioctl.correlation = 0;
    let header = thread.header(kind::EXIT, now_ns());
    let draft = thread.exit_draft();
    draft.head = Exit { header, correlation, result };
    let bytes = read_argument(&mut draft.tail, command, argument);
    if !send(draft, size_of::<Exit>() + bytes) {
        count_loss(header.process, Lost::Exit, 0);
    }
}
