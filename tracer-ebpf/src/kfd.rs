//! KFD's ioctls: at the driver's own function where the kernel allows it, else at every syscall.

use aya_ebpf::{
    bindings::pt_regs,
    macros::{btf_tracepoint, fentry, fexit},
    programs::{BtfTracePointContext, FEntryContext, FExitContext},
};
use tracer_common::{
    maps::Lost,
    wire::{Entry, Exit, Header, MAX_IOCTL_BYTES, kind},
};

use crate::{
    helpers::{member, now_ns, read_bytes, user_stack_pointer},
    maps::{count_loss, send, send_rare, setting},
    task::Task,
    thread::Thread,
};

const SYS_IOCTL: u64 = 16;
const FILE_WORDS: usize = 3;

#[fentry]
fn kfd_opened(_: FEntryContext) -> u32 {
    send_rare(kind::KFD_OPEN, 0, 0, [Task::current().pid().into(), 0, 0]);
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
    leave(context.arg(1), context.arg(2), context.arg(3));
    0
}

#[btf_tracepoint]
fn syscall_entered(context: BtfTracePointContext) -> i32 {
    if context.arg::<u64>(1) != SYS_IOCTL {
        return 0;
    }
    // SAFETY: the tracepoint passes the thread's saved registers.
    let registers = unsafe { &*context.arg::<*const pt_regs>(0) };
    if (registers.rsi >> 8) as u8 == b'K'
        && let Some(thread) = Thread::current()
    {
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
        enter(thread, registers.rsi as u32, registers.rdx, FILE_WORDS);
    }
    0
}

#[btf_tracepoint]
fn syscall_left(context: BtfTracePointContext) -> i32 {
    // SAFETY: the tracepoint passes the thread's saved registers.
    let registers = unsafe { &*context.arg::<*const pt_regs>(0) };
    if registers.orig_rax == SYS_IOCTL && (registers.rsi >> 8) as u8 == b'K' {
        leave(registers.rsi as u32, registers.rdx, context.arg(1));
    }
    0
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
        (thread.frames.innermost(user_stack_pointer()), thread.new_correlation());
    let function = command as u16 & 0xff;
    let header = Header { function, count: words as u32, ..thread.header(kind::ENTRY, now_ns()) };
    let draft = thread.entry_draft();
    draft.head = Entry { header, correlation, parent };
    let bytes = read_argument(&mut draft.tail[words * 8..], command, argument);
    if send(draft, size_of::<Entry>() + words * 8 + bytes) {
        thread.ioctl = correlation;
    } else {
        count_loss(header.process, Lost::Entry, function);
    }
}

#[inline(always)]
fn leave(command: u32, argument: u64, result: u64) {
    let Some(thread) = Thread::known().filter(|thread| thread.ioctl != 0) else { return };
    let (header, correlation) =
        (thread.header(kind::EXIT, now_ns()), core::mem::take(&mut thread.ioctl));
    let draft = thread.exit_draft();
    draft.head = Exit { header, correlation, result };
    let bytes = read_argument(&mut draft.tail, command, argument);
    if !send(draft, size_of::<Exit>() + bytes) {
        count_loss(header.process, Lost::Exit, 0);
    }
}
