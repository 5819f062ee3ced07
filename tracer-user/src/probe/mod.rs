//! Loads the BPF programs, attaches them, and drains what they send.

mod attach;
mod btf;
mod calibrate;
mod drain;
mod mmaps;
mod opens;
mod plan;
mod selection;
mod sys;
mod tables;

use std::{
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
};

pub use attach::{Attacher, Attachment, FileId, Links};
use aya::{Ebpf, EbpfLoader};
use btf::Btf;
pub use drain::{Event, Rings};
pub use mmaps::{Mmaps, NewCode};
pub use opens::Opens;
pub use plan::{Functions, Probed, Tier, read_sparsely};
pub use selection::Selection;
use sys::{Hook, Loader};
pub use tables::Tables;
use tracer_common::maps::Settings;

static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.bpf.o");

/// How the programs are to behave.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub selection: Selection,
    /// A power of two, and at least a page.
    pub buffer_bytes: u32,
    pub count_only: bool,
    pub follow_children: bool,
    /// Report every process's end, and where the kernel allows it every open of `/dev/kfd`.
    pub whole_machine: bool,
    /// Attach a program that does nothing, as the benchmark's floor.
    pub is_empty: bool,
}

/// Where KFD's ioctls are seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoctlHook {
    /// In the driver, at no cost to anything else.
    Driver,
    /// At every system call of the machine.
    Syscalls,
}

/// The loaded programs, in the parts that different threads use.
pub struct Probes {
    pub attacher: Attacher,
    pub rings: Rings,
    pub tables: Tables,
    pub hooks: Hooks,
}

/// The programs that run in the kernel's own code. They stop when this is dropped.
pub struct Hooks {
    links: Vec<OwnedFd>,
    pub ioctls: Option<IoctlHook>,
    /// Whether opens of `/dev/kfd` are reported.
    pub sees_kfd_opens: bool,
}

impl Probes {
    pub fn load(options: &Options) -> io::Result<Self> {
        let kernel = Btf::kernel().map_err(|error| {
            io::Error::new(io::ErrorKind::Unsupported, format!("this kernel has no BTF ({error})"))
        })?;
        let namespace = std::fs::metadata("/proc/self/ns/pid")?.ino() as u32;
        let settings = Settings {
            pid_namespace: if namespace == crate::host::FIRST_PID_NAMESPACE {
                0
            } else {
                namespace
            },
            count_only: options.count_only.into(),
            follow_children: options.follow_children.into(),
            all_exits: options.whole_machine.into(),
            layout: kernel.layout()?,
        };
        let mut ebpf = create_maps(&settings, options.buffer_bytes)?;
        let loader = Loader::new(OBJECT, &ebpf)?;
        let hooks = Hooks::attach(&loader, &kernel, options)?;
        let (rings, tables) = (Rings::take(&mut ebpf)?, Tables::take(&mut ebpf)?);
        let attacher = Attacher::new(ebpf, &loader, options)?;
        Ok(Self { attacher, rings, tables, hooks })
    }
}

fn create_maps(settings: &Settings, buffer_bytes: u32) -> io::Result<Ebpf> {
    // Without the right to, aya's own tests of the kernel fail and blame the kernel.
    if !has_privileges() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    EbpfLoader::new()
        .btf(None)
        .allow_unsupported_maps()
        .override_global("SETTINGS", bytemuck::bytes_of(settings), true)
        .map_max_entries("EVENTS", buffer_bytes)
        .load(OBJECT)
        .map_err(io::Error::other)
}

/// Uprobes need `CAP_SYS_ADMIN`.
pub fn has_privileges() -> bool {
    use rustix::thread::{CapabilitySet, capabilities};
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

fn take_map<T: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> io::Result<T> {
    ebpf.take_map(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(io::Error::other)
}

impl Hooks {
    fn attach(loader: &Loader, kernel: &Btf, options: &Options) -> io::Result<Self> {
        let mut hooks = Self { links: Vec::new(), ioctls: None, sees_kfd_opens: false };
        for (program, event) in [("forked", "fork"), ("executed", "exec"), ("exited", "exit")] {
            let program = loader.load(program, Hook::RawTracepoint)?;
            hooks.links.push(sys::attach(&program, Some(&format!("sched_process_{event}")))?);
        }
        if options.whole_machine {
            hooks.sees_kfd_opens =
                hooks.in_driver(loader, kernel, "kfd_open", None, "kfd_opened").is_ok();
        }
        // This hook would run in every target, and most of the whole machine's are only polled.
        if options.selection.wants_ioctls() && !options.whole_machine {
            let in_driver = hooks.in_driver(
                loader,
                kernel,
                "kfd_ioctl",
                Some("kfd_ioctl_left"),
                "kfd_ioctl_entered",
            );
            hooks.ioctls = match in_driver {
                Ok(()) => Some(IoctlHook::Driver),
                // Every system call is slowed only on request.
                Err(_) if !options.selection.records_ioctls() => None,
                Err(error) => {
                    log::debug!("cannot hook kfd_ioctl: {error}");
                    hooks.at_syscalls(loader, kernel)?;
                    Some(IoctlHook::Syscalls)
                }
            };
        }
        Ok(hooks)
    }

    fn in_driver(
        &mut self,
        loader: &Loader,
        kernel: &Btf,
        function: &str,
        exit: Option<&str>,
        entry: &str,
    ) -> io::Result<()> {
        let (module, id) = match kernel.function(function) {
            Some(built_in) => (None, built_in),
            None => {
                let id =
                    kernel.module("amdgpu")?.function(function).ok_or(io::ErrorKind::NotFound)?;
                (Some(sys::module_btf("amdgpu")?), id)
            }
        };
        let exit = exit.map(|program| (program, Hook::FunctionExit(module.as_ref(), id)));
        self.add(
            loader,
            exit.into_iter().chain([(entry, Hook::FunctionEntry(module.as_ref(), id))]),
        )
    }

    fn at_syscalls(&mut self, loader: &Loader, kernel: &Btf) -> io::Result<()> {
        let hook =
            |name| kernel.tracepoint(name).map(Hook::Tracepoint).ok_or(io::ErrorKind::Unsupported);
        self.add(
            loader,
            [("syscall_left", hook("sys_exit")?), ("syscall_entered", hook("sys_enter")?)],
        )
    }

    /// All or none. Exits come first, so that no entry lacks its exit.
    fn add<'a>(
        &mut self,
        loader: &Loader,
        programs: impl IntoIterator<Item = (&'a str, Hook<'a>)>,
    ) -> io::Result<()> {
        let links =
            programs.into_iter().map(|(name, hook)| sys::attach(&loader.load(name, hook)?, None));
        self.links.extend(links.collect::<io::Result<Vec<_>>>()?);
        Ok(())
    }
}
