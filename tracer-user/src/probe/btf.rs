//! The running kernel's type information, for the offsets and function ids that aya does not give.

use std::{fs, io};

use aya_obj::generated::*;
use tracer_common::maps::LinuxLayout;

/// The BTF of the kernel, or of a module, whose ids and names continue the kernel's.
pub struct Btf<'a> {
    base: Option<&'a Btf<'a>>,
    bytes: Vec<u8>,
    /// Where each type starts.
    types: Vec<usize>,
}

impl<'a> Btf<'a> {
    pub fn kernel() -> io::Result<Self> {
        Self::read("vmlinux", None)
    }

    pub fn module(&'a self, name: &str) -> io::Result<Self> {
        Self::read(name, Some(self))
    }

    fn read(name: &str, base: Option<&'a Self>) -> io::Result<Self> {
        let bytes = fs::read(format!("/sys/kernel/btf/{name}"))?;
        let mut btf = Self { base, bytes, types: Vec::new() };
        let mut at = (btf.word(4) + btf.word(8)) as usize;
        let end = at + btf.word(12) as usize;
        while at < end {
            btf.types.push(at);
            let members = btf.members(at);
            let extra_bytes = match btf.kind(at) {
                BTF_KIND_INT | BTF_KIND_VAR | BTF_KIND_DECL_TAG => 4,
                BTF_KIND_ARRAY => 12,
                BTF_KIND_STRUCT | BTF_KIND_UNION | BTF_KIND_DATASEC | BTF_KIND_ENUM64 => {
                    12 * members
                }
                BTF_KIND_ENUM | BTF_KIND_FUNC_PROTO => 8 * members,
                _ => 0,
            };
            at += 12 + extra_bytes;
        }
        Ok(btf)
    }

    fn word(&self, at: usize) -> u32 {
        self.bytes.get(at..at + 4).map_or(0, bytemuck::pod_read_unaligned)
    }

    fn kind(&self, at: usize) -> u32 {
        self.word(at + 4) >> 24 & 31
    }

    fn members(&self, at: usize) -> usize {
        self.word(at + 4) as usize & 0xffff
    }

    fn is_string(&self, offset: u32, name: &str) -> bool {
        let inherited = self.base.map_or(0, |base| base.word(20));
        let Some(offset) = offset.checked_sub(inherited) else {
            return self.base.is_some_and(|base| base.is_string(offset, name));
        };
        let text = self.bytes.get((self.word(4) + self.word(16) + offset) as usize..);
        text.and_then(|text| text.strip_prefix(name.as_bytes()))
            .is_some_and(|rest| rest.first() == Some(&0))
    }

    fn position(&self, kind: u32, name: &str) -> Option<usize> {
        let is_wanted = |&at: &usize| self.kind(at) == kind && self.is_string(self.word(at), name);
        self.types.iter().position(is_wanted)
    }

    /// The type id of a function.
    pub fn function(&self, name: &str) -> Option<u32> {
        let inherited = self.base.map_or(0, |base| base.types.len());
        Some((inherited + self.position(BTF_KIND_FUNC, name)? + 1) as u32)
    }

    /// The byte offset of a member, which may be inside an anonymous struct or union.
    fn offset_in(&self, at: usize, name: &str) -> Option<u32> {
        matches!(self.kind(at), BTF_KIND_STRUCT | BTF_KIND_UNION).then_some(())?;
        (1..=self.members(at)).map(|index| at + 12 * index).find_map(|member| {
            let offset = (self.word(member + 8) & 0xff_ffff) / 8;
            if self.word(member) != 0 {
                return self.is_string(self.word(member), name).then_some(offset);
            }
            let inner = *self.types.get((self.word(member + 4) as usize).checked_sub(1)?)?;
            Some(offset + self.offset_in(inner, name)?)
        })
    }

    pub fn layout(&self) -> io::Result<LinuxLayout> {
        let offset = |of: &str, member: &str| {
            let position = self.position(BTF_KIND_STRUCT, of);
            let found = position.and_then(|at| self.offset_in(self.types[at], member));
            found.ok_or_else(|| io::Error::other(format!("this kernel has no {of}.{member}")))
        };
        Ok(LinuxLayout {
            task_pid: offset("task_struct", "pid")?,
            task_tgid: offset("task_struct", "tgid")?,
            task_thread_pid: offset("task_struct", "thread_pid")?,
            task_group_leader: offset("task_struct", "group_leader")?,
            task_signal: offset("task_struct", "signal")?,
            task_exit_code: offset("task_struct", "exit_code")?,
            task_files: offset("task_struct", "files")?,
            task_real_parent: offset("task_struct", "real_parent")?,
            task_comm: offset("task_struct", "comm")?,
            task_fsbase: offset("task_struct", "thread")? + offset("thread_struct", "fsbase")?,
            signal_live: offset("signal_struct", "live")?,
            signal_flags: offset("signal_struct", "flags")?,
            signal_group_exit_code: offset("signal_struct", "group_exit_code")?,
            signal_oom_mm: offset("signal_struct", "oom_mm")?,
            pid_level: offset("pid", "level")?,
            pid_numbers: offset("pid", "numbers")?,
            pid_namespace_inum: offset("pid_namespace", "ns")? + offset("ns_common", "inum")?,
            files_fdt: offset("files_struct", "fdt")?,
            fdtable_max_fds: offset("fdtable", "max_fds")?,
            fdtable_fd: offset("fdtable", "fd")?,
            file_inode: offset("file", "f_inode")?,
            inode_ino: offset("inode", "i_ino")?,
            inode_rdev: offset("inode", "i_rdev")?,
            inode_sb: offset("inode", "i_sb")?,
            super_block_dev: offset("super_block", "s_dev")?,
            vma_pgoff: offset("vm_area_struct", "vm_pgoff")?,
        })
    }
}
