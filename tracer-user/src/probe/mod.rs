//! Loads the BPF programs, attaches them, and drains what they send.

mod attach;
mod btf;
mod calibrate;
mod drain;
mod hooks;
mod mmaps;
mod opens;
mod plan;
mod sys;
mod tables;

use std::{io, os::unix::fs::MetadataExt, sync::Arc};

pub use crate::catalog::{Probed, Selection, Tier};
use crate::host::has_privileges;
pub use attach::{Attacher, Attachment, FileId, Links};
use aya::{Ebpf, EbpfLoader};
use btf::Btf;
pub use drain::{Event, Rings};
pub use hooks::{DriverHook, Hooks};
pub use mmaps::{Mmaps, NewCode};
pub use opens::{Nodes, Opens};
pub use plan::{Functions, read_sparsely};
use sys::Loader;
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
    /// Report every process's end, and no ioctls.
    pub whole_machine: bool,
    /// Report every open of `/dev/kfd`, where the driver can be hooked.
    pub reports_opens: bool,
    /// Attach a program that does nothing, as the benchmark's floor.
    pub is_empty: bool,
}

impl Options {
    /// The driver's hook would run in every target, and most of the whole machine's are only polled.
    fn wants_ioctls(&self) -> bool {
        self.selection.wants_ioctls() && !self.whole_machine
    }
}

/// The loaded programs, in the parts that different threads use.
pub struct Probes {
    /// The uprobes' program needs Linux 5.17, and the hooks do not.
    pub attacher: io::Result<Attacher>,
    pub functions: Arc<Functions>,
    pub rings: Rings,
    pub tables: Tables,
    pub hooks: Hooks,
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
        let hooks = Hooks::attach(&mut ebpf, &loader, &kernel, options)?;
        let (rings, tables) = (Rings::take(&mut ebpf)?, Tables::take(&mut ebpf)?);
        let in_libc = options.wants_ioctls() && hooks.ioctls.is_none();
        let table = take_map(&mut ebpf, "FUNCTIONS")?;
        let functions = Arc::new(Functions::new(table, &options.selection, in_libc));
        let attacher = Attacher::new(ebpf, &loader, options, functions.clone(), in_libc);
        Ok(Self { attacher, functions, rings, tables, hooks })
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

fn take_map<T: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> io::Result<T> {
    ebpf.take_map(name).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(io::Error::other)
}
