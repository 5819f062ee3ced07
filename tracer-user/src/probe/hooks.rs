//! The programs that run in the kernel's own code: at forks, execs, signals and exits, and in the
//! driver.
//! None is on the path of a system call that does not go to KFD.

use std::{io, os::fd::OwnedFd};

use aya::{
    Ebpf,
    programs::{KProbe, ProbeKind, kprobe::KProbeLink},
};

use super::{
    Options,
    btf::Btf,
    sys::{self, Hook, Loader},
};

/// How a function of the driver is hooked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverHook {
    /// Needs the module's BTF.
    Fentry,
    Kprobe,
}

/// The programs stop when this is dropped.
#[derive(Default)]
pub struct Hooks {
    links: Vec<OwnedFd>,
    kprobes: Vec<KProbeLink>,
    /// `None` if they are not wanted, or the driver cannot be hooked.
    pub ioctls: Option<DriverHook>,
    /// The same for opens of `/dev/kfd`.
    pub opens: Option<DriverHook>,
    /// The program for opens, kept for a driver that loads later.
    spare: Option<KProbe>,
}

/// A function of the driver, and the programs for it. That of its exit comes first, so that no
/// entry lacks its exit.
struct InDriver {
    function: &'static str,
    fexit: Option<&'static str>,
    fentry: &'static str,
    kprobes: &'static [&'static str],
}

const OPEN: InDriver =
    InDriver { function: "kfd_open", fexit: None, fentry: "kfd_opened", kprobes: &["kprobe_open"] };
const IOCTL: InDriver = InDriver {
    function: "kfd_ioctl",
    fexit: Some("kfd_ioctl_left"),
    fentry: "kfd_ioctl_entered",
    kprobes: &["kretprobe_ioctl", "kprobe_ioctl"],
};

impl Hooks {
    pub(super) fn attach(
        ebpf: &mut Ebpf,
        loader: &Loader,
        btf: &Btf,
        options: &Options,
    ) -> io::Result<Self> {
        let mut hooks = Self::default();
        for (program, event) in [("forked", "fork"), ("executed", "exec"), ("exited", "exit")] {
            let program = loader.load(program, Hook::RawTracepoint)?;
            hooks.links.push(sys::attach(&program, Some(&format!("sched_process_{event}")))?);
        }
        if !options.count_only {
            let program = loader.load("signalled", Hook::RawTracepoint);
            match program.and_then(|program| sys::attach(&program, Some("signal_deliver"))) {
                Ok(link) => hooks.links.push(link),
                Err(error) => log::warn!(
                    "signals cannot be hooked, which needs Linux 5.17, so a crash will have only its last poll ({error})"
                ),
            }
        }
        if options.reports_opens {
            hooks.opens = hooks.in_driver(ebpf, loader, btf, &OPEN);
            hooks.spare = spare(ebpf, OPEN.kprobes[0]).ok();
        }
        if options.wants_ioctls() {
            hooks.ioctls = hooks.in_driver(ebpf, loader, btf, &IOCTL);
        }
        Ok(hooks)
    }

    /// Hooks opens in a driver that has just been loaded. A kprobe does not outlast its module, and
    /// fentry keeps its module loaded.
    pub fn hook_opens_anew(&mut self) {
        let needs_kprobe = self.opens != Some(DriverHook::Fentry);
        let Some(program) = self.spare.as_mut().filter(|_| needs_kprobe) else { return };
        self.kprobes.clear();
        let link = program.attach(OPEN.function, 0).and_then(|link| program.take_link(link));
        self.opens = link.is_ok().then_some(DriverHook::Kprobe);
        self.kprobes.extend(link);
    }

    fn in_driver(
        &mut self,
        ebpf: &mut Ebpf,
        loader: &Loader,
        btf: &Btf,
        place: &InDriver,
    ) -> Option<DriverHook> {
        let function = place.function;
        match by_fentry(loader, btf, place) {
            Ok(links) => {
                self.links.extend(links);
                return Some(DriverHook::Fentry);
            }
            Err(error) => log::debug!("cannot hook {function} by fentry: {error}"),
        }
        let links = place.kprobes.iter().map(|program| by_kprobe(ebpf, program, function));
        let links = links.collect::<anyhow::Result<Vec<_>>>();
        let say = |error: &_| log::debug!("cannot hook {function} by kprobe: {error:#}");
        self.kprobes.extend(links.inspect_err(say).ok()?);
        log::debug!("{function} is hooked by kprobe");
        Some(DriverHook::Kprobe)
    }
}

fn by_fentry(loader: &Loader, btf: &Btf, place: &InDriver) -> io::Result<Vec<OwnedFd>> {
    let (module, id) = match btf.function(place.function) {
        Some(built_in) => (None, built_in),
        None => {
            let id = btf.module("amdgpu")?.function(place.function);
            let id = id.ok_or(io::ErrorKind::NotFound)?;
            (Some(sys::module_btf("amdgpu")?), id)
        }
    };
    let exit = place.fexit.map(|program| (program, Hook::FunctionExit(module.as_ref(), id)));
    let entry = (place.fentry, Hook::FunctionEntry(module.as_ref(), id));
    let programs = exit.into_iter().chain([entry]);
    programs.map(|(name, hook)| sys::attach(&loader.load(name, hook)?, None)).collect()
}

fn loaded<'a>(ebpf: &'a mut Ebpf, program: &str) -> anyhow::Result<&'a mut KProbe> {
    let program = ebpf.program_mut(program).ok_or(io::Error::from(io::ErrorKind::NotFound))?;
    let program: &mut KProbe = program.try_into()?;
    if program.fd().is_err() {
        program.load()?;
    }
    Ok(program)
}

fn spare(ebpf: &mut Ebpf, name: &'static str) -> anyhow::Result<KProbe> {
    let info = loaded(ebpf, name)?.info()?;
    // SAFETY: the program is a kprobe at an entry.
    Ok(unsafe { KProbe::from_program_info(info, name.into(), ProbeKind::Entry) }?)
}

fn by_kprobe(ebpf: &mut Ebpf, program: &str, function: &str) -> anyhow::Result<KProbeLink> {
    let program = loaded(ebpf, program)?;
    let link = program.attach(function, 0)?;
    Ok(program.take_link(link)?)
}
