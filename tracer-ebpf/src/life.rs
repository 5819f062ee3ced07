//! Forks, execs and exits, which keep the map of targets.

use aya_ebpf::{
    bindings::BPF_ANY, helpers::bpf_get_current_uid_gid, macros::raw_tracepoint,
    programs::RawTracePointContext,
};
use aya_log_ebpf::debug;
use tracer_common::{
    maps::{Counter, Lost},
    wire::{AnyExit, Header, Message, NewProgram, ProcessEnd, kind},
};

use crate::{
    helpers::{member, now_ns},
    kfd::count_missed_return,
    maps::{CONTROL, QUIETLY, TARGETS, advance, count_loss, send_control, setting, shared},
    task::Task,
    thread::Thread,
};

pub const SIGNAL_GROUP_EXIT: u32 = 4;

#[inline(always)]
pub fn number_of(pid: u32) -> Option<u32> {
    shared(TARGETS.get_ptr_mut(pid)).copied()
}

/// Gives `pid` a new number, and says so.
#[inline(always)]
fn begin(context: &RawTracePointContext, kind: u8, pid: u32, program: NewProgram) {
    let process = advance(Counter::Processes, 1) as u32 + 1;
    if let Err(error) = TARGETS.insert(pid, process, BPF_ANY.into()) {
        debug!(context, "pid {} could not be added to the targets: error {}", pid, error);
        return count_loss(0, Lost::Control, 0);
    }
    send_control(kind, process, pid, program);
}

#[raw_tracepoint]
fn forked(context: RawTracePointContext) -> i32 {
    let (parent, child) = (Task::current(), Task(context.arg(1)));
    if setting(|s| &s.follow_children) != 0
        && child.leader().0 == child.0
        && let Some(parent) = number_of(parent.pid())
    {
        begin(&context, kind::FORK, child.pid(), NewProgram { from: parent, by_leader: 0 });
    }
    0
}

#[raw_tracepoint]
fn executed(context: RawTracePointContext) -> i32 {
    let task = Task::current();
    let pid = task.pid();
    if let Some(old) = number_of(pid) {
        if let Some(thread) = Thread::known() {
            thread.process = 0;
        }
        let was_leader = context.arg::<u64>(1) as u32 == task.global_tid();
        begin(&context, kind::EXEC, pid, NewProgram { from: old, by_leader: was_leader.into() });
    }
    0
}

#[raw_tracepoint]
fn exited(_: RawTracePointContext) -> i32 {
    if let Some(thread) = Thread::known() {
        count_missed_return(thread);
    }
    let task = Task::current();
    let signal = member(task.0, setting(|s| &s.layout.task_signal));
    if member::<u32>(signal, setting(|s| &s.layout.signal_live)) != 0 {
        if let Some(thread) = Thread::known() {
            send_control(kind::THREAD_END, thread.process, thread.tid, ());
        }
        return 0;
    }
    let pid = task.pid();
    // Two last threads can both get here. The one that removes the entry reports.
    let process = number_of(pid).filter(|_| TARGETS.remove(pid).is_ok());
    if process.is_some() || setting(|s| &s.all_exits) != 0 {
        let flags: u32 = member(signal, setting(|s| &s.layout.signal_flags));
        let status: u32 = if flags & SIGNAL_GROUP_EXIT != 0 {
            member(signal, setting(|s| &s.layout.signal_group_exit_code))
        } else {
            member(task.leader().0, setting(|s| &s.layout.task_exit_code))
        };
        let is_oom_victim = member::<u64>(signal, setting(|s| &s.layout.signal_oom_mm)) != 0;
        let end = ProcessEnd {
            status: status as u16,
            is_oom_victim: is_oom_victim.into(),
            parent_pid: 0,
        };
        if setting(|s| &s.all_exits) != 0 && pid != 0 {
            send_any_exit(task, process.unwrap_or(0), pid, end);
        }
        if let Some(process) = process {
            send_control(kind::PROCESS_END, process, pid, end);
        }
    }
    0
}

/// Few of these are of any use, so they wake nobody.
#[inline(always)]
fn send_any_exit(task: Task, process: u32, pid: u32, end: ProcessEnd) {
    let parent_pid = Task(member(task.0, setting(|s| &s.layout.task_real_parent))).pid();
    let name = member(task.leader().0, setting(|s| &s.layout.task_comm));
    let (time_ns, count) = (now_ns(), bpf_get_current_uid_gid() as u32);
    let header =
        Header { time_ns, process, tid: pid, kind: kind::ANY_EXIT, count, ..Header::default() };
    let body = AnyExit { end: ProcessEnd { parent_pid, ..end }, name };
    if CONTROL.output::<Message<AnyExit>>(Message { header, body }, QUIETLY).is_err() {
        count_loss(0, Lost::Control, 0);
    }
}
