//! What aya 0.14 lacks: loading a program with an attach type, uprobe_multi links, and fentry in
//! a module.

use std::{
    ffi::CString,
    io, mem,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
    path::Path,
};

use aya::{Ebpf, maps::Map};
use aya_obj::Object;
use aya_obj::generated::{bpf_attach_type::*, bpf_attr, bpf_cmd, bpf_prog_type::*};
use bpf_cmd::*;

/// Where a program is to run.
#[derive(Clone, Copy)]
pub enum Hook<'a> {
    UprobeMulti,
    RawTracepoint,
    /// With a module's BTF if the function is in one, and the function's id.
    FunctionEntry(Option<&'a OwnedFd>, u32),
    FunctionExit(Option<&'a OwnedFd>, u32),
}

/// # Safety
/// `attributes` must be those of `command`, with pointers that are valid for it.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<RawFd> {
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes as *mut T, size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// # Safety
/// As [`bpf`], for a command that returns a new descriptor.
unsafe fn bpf_open<T>(command: bpf_cmd, mut attributes: T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, &mut attributes)?)) }
}

/// The programs, tied to the maps that aya has made.
pub struct Loader {
    object: Object,
    btf: OwnedFd,
}

impl Loader {
    pub fn new(bytes: &[u8], ebpf: &Ebpf) -> io::Result<Self> {
        let mut object = Object::parse(bytes).map_err(io::Error::other)?;
        let features = aya::features().btf().ok_or(io::ErrorKind::Unsupported)?;
        let btf = object.fixup_and_sanitize_btf(features).map_err(io::Error::other)?;
        let btf = btf.ok_or(io::ErrorKind::InvalidData)?.to_bytes();
        // SAFETY: the attributes are the address of the bytes, no log, and their size.
        let btf = unsafe { bpf_open(BPF_BTF_LOAD, [btf.as_ptr() as u64, 0, btf.len() as u64]) }?;
        let descriptor = |name: &str| match ebpf.map(name) {
            Some(
                Map::Array(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::PerCpuArray(map)
                | Map::PerCpuHashMap(map)
                | Map::RingBuf(map)
                | Map::Unsupported(map),
            ) => map.fd().as_fd().as_raw_fd(),
            _ => -1,
        };
        let (maps, text) =
            (mem::take(&mut object.maps), object.functions.keys().map(|key| key.0).collect());
        let maps = maps.iter().map(|(name, map)| (name.as_str(), descriptor(name), map));
        object.relocate_maps(maps, &text).map_err(io::Error::other)?;
        object.relocate_calls(&text).map_err(io::Error::other)?;
        Ok(Self { object, btf })
    }

    pub fn load(&self, name: &str, hook: Hook) -> io::Result<OwnedFd> {
        let function = &self.object.functions[&self.object.programs[name].function_key()];
        let info = function.func_info.func_info_bytes();
        // SAFETY: it is a union of plain numbers.
        let mut attributes: bpf_attr = unsafe { mem::zeroed() };
        // SAFETY: as above.
        let load = unsafe { &mut attributes.__bindgen_anon_3 };
        let (program_type, attach_type, btf, id) = match hook {
            Hook::UprobeMulti => (BPF_PROG_TYPE_KPROBE, BPF_TRACE_UPROBE_MULTI as u32, None, 0),
            Hook::RawTracepoint => (BPF_PROG_TYPE_RAW_TRACEPOINT, 0, None, 0),
            Hook::FunctionEntry(btf, id) => {
                (BPF_PROG_TYPE_TRACING, BPF_TRACE_FENTRY as u32, btf, id)
            }
            Hook::FunctionExit(btf, id) => (BPF_PROG_TYPE_TRACING, BPF_TRACE_FEXIT as u32, btf, id),
        };
        (load.prog_type, load.expected_attach_type) = (program_type as u32, attach_type);
        load.attach_btf_id = id;
        load.__bindgen_anon_1.attach_btf_obj_fd = btf.map_or(0, |btf| btf.as_raw_fd() as u32);
        (load.insns, load.insn_cnt) =
            (function.instructions.as_ptr() as u64, function.instructions.len() as u32);
        (load.prog_btf_fd, load.func_info) = (self.btf.as_raw_fd() as u32, info.as_ptr() as u64);
        (load.func_info_cnt, load.func_info_rec_size) =
            (function.func_info.len() as u32, function.func_info_rec_size as u32);
        load.license = self.object.license.as_ptr() as u64;
        for (to, from) in load.prog_name.iter_mut().zip(format!("hsat_{name}").bytes().take(15)) {
            *to = from as _;
        }
        // SAFETY: every pointer in the attributes is to something that is still borrowed.
        unsafe { bpf_open(BPF_PROG_LOAD, attributes) }.map_err(|error| {
            log::debug!("the kernel refused the program {name}: {error}");
            if log::log_enabled!(log::Level::Debug) {
                let log = verifier_log(attributes);
                let skipped = log.lines().count().saturating_sub(40);
                log.lines().skip(skipped).for_each(|line| log::debug!("  {line}"));
            }
            explain_refusal(name, error)
        })
    }
}

/// The verifier's errors read as "Permission denied" and "Argument list too long".
fn explain_refusal(program: &str, error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EACCES | libc::E2BIG | libc::EINVAL) => io::Error::other(format!(
            "its verifier refused the program `{program}`; on 5.17 or later that is a fault of \
             hsatrace, so please report what `hsatrace doctor -v` prints"
        )),
        _ => error,
    }
}

fn verifier_log(mut attributes: bpf_attr) -> String {
    let mut text = vec![0u8; 1 << 20];
    // SAFETY: the attributes are those of a load, and the log outlives the call.
    unsafe {
        let load = &mut attributes.__bindgen_anon_3;
        (load.log_level, load.log_buf, load.log_size) =
            (1, text.as_mut_ptr() as u64, text.len() as u32);
        drop(bpf_open(BPF_PROG_LOAD, attributes));
    }
    crate::process::c_text(&text)
}

/// Attaches a tracing program where it was loaded for, or a raw one to the tracepoint `name`.
pub fn attach(program: &OwnedFd, name: Option<&str>) -> io::Result<OwnedFd> {
    let name = name.map(CString::new).transpose()?;
    let address = name.as_ref().map_or(0, |name| name.as_ptr() as u64);
    // SAFETY: the attributes are a name and a program.
    unsafe { bpf_open(BPF_RAW_TRACEPOINT_OPEN, [address, program.as_raw_fd() as u64]) }
}

/// One link for many offsets of a file. `pid` 0 is every process.
pub fn link_uprobes(
    program: &OwnedFd,
    path: &Path,
    sites: &[(u64, u64)],
    pid: u32,
) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attributes([u32; 4], [u64; 4], [u32; 4]);
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    let (offsets, cookies): (Vec<_>, Vec<_>) = sites.iter().copied().unzip();
    let attributes = Attributes(
        [program.as_raw_fd() as u32, 0, BPF_TRACE_UPROBE_MULTI as u32, 0],
        [path.as_ptr() as u64, offsets.as_ptr() as u64, 0, cookies.as_ptr() as u64],
        [sites.len() as u32, 0, pid, 0],
    );
    // SAFETY: the path and both arrays outlive the call.
    unsafe { bpf_open(BPF_LINK_CREATE, attributes) }
}

/// The kernel's handle on a module's BTF.
pub fn module_btf(module: &str) -> io::Result<OwnedFd> {
    let mut id = 0u32;
    loop {
        let mut next = [id, 0, 0];
        // SAFETY: the attributes are an id, the next one and flags.
        unsafe { bpf(BPF_BTF_GET_NEXT_ID, &mut next) }?;
        id = next[1];
        // SAFETY: as above.
        let Ok(btf) = (unsafe { bpf_open(BPF_BTF_GET_FD_BY_ID, [id, 0, 0]) }) else { continue };
        let mut name = [0u8; 64];
        let mut info = [0, 0, name.as_mut_ptr() as u64, name.len() as u64];
        let mut query =
            [btf.as_raw_fd() as u64 | (size_of_val(&info) as u64) << 32, info.as_mut_ptr() as u64];
        // SAFETY: `info` is a `bpf_btf_info` that points at `name`.
        unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut query) }?;
        let is_the_kernels = info[3] >> 32 == 1;
        if is_the_kernels && crate::process::c_text(&name) == module {
            return Ok(btf);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_by_the_verifier_is_not_taken_for_a_lack_of_privileges() {
        let refusal = |code| explain_refusal("site", io::Error::from_raw_os_error(code));
        for code in [libc::EACCES, libc::E2BIG, libc::EINVAL] {
            assert_ne!(refusal(code).kind(), io::ErrorKind::PermissionDenied);
            assert!(refusal(code).to_string().contains("verifier refused the program `site`"));
        }
        assert_eq!(refusal(libc::EPERM).kind(), io::ErrorKind::PermissionDenied);
    }
}
