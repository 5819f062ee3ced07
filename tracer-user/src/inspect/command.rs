//! Starts COMMAND, holding it before its exec until the probes are in place.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, PipeWriter, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::PermissionsExt, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
};

use crate::{
    catalog::Family,
    host::{Root, users},
    process::{elf::Image, libraries},
};

/// x86-64's ABI fixes this path.
const DYNAMIC_LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// Wrappers such as `env` and `numactl` are followed by the program, within this many words.
const MAX_WORDS: usize = 32;

/// A child that has not yet called exec. If this is dropped, it exits.
pub struct Held {
    pub pid: u32,
    pub program: String,
    gate: PipeWriter,
    spawning: JoinHandle<io::Result<Child>>,
}

impl Held {
    pub fn new(words: &[OsString]) -> io::Result<Self> {
        let ((mut pid_reader, pid_writer), (gate_reader, gate)) = (io::pipe()?, io::pipe()?);
        let (mut command, our_end) = (as_invoking_user(&words[0]), gate.as_raw_fd());
        let wait = move || {
            // SAFETY: this is the child's copy, which nothing else in the child uses.
            unsafe { libc::close(our_end) };
            (&pid_writer).write_all(&std::process::id().to_ne_bytes())?;
            (&gate_reader)
                .read_exact(&mut [0])
                .or(Err(io::Error::from_raw_os_error(libc::ECANCELED)))
        };
        // SAFETY: the closure makes only system calls, and allocates nothing.
        unsafe { command.args(&words[1..]).pre_exec(wait) };
        // `spawn` returns only after the exec.
        let spawning = thread::Builder::new().spawn(move || command.spawn())?;
        let mut pid = [0; 4];
        if let Err(error) = pid_reader.read_exact(&mut pid) {
            return Err(spawning.join().ok().and_then(Result::err).unwrap_or(error));
        }
        Ok(Self {
            pid: u32::from_ne_bytes(pid),
            program: words[0].to_string_lossy().into_owned(),
            gate,
            spawning,
        })
    }

    pub fn release(mut self) -> io::Result<Child> {
        self.gate.write_all(&[1])?;
        self.spawning.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn as_invoking_user(program: &OsStr) -> Command {
    let mut command = Command::new(program);
    let Some((uid, gid)) = users::invoking_user() else { return command };
    let mut groups = vec![gid];
    if let Some((name, home)) = users::account(uid) {
        groups = users::groups_of(&name, gid);
        let name = OsStr::from_bytes(name.as_bytes());
        command
            .env("USER", name)
            .env("LOGNAME", name)
            .env("HOME", OsStr::from_bytes(home.as_bytes()));
    }
    let become_user = move || {
        // SAFETY: the list has that length.
        let results = unsafe {
            [libc::setgroups(groups.len(), groups.as_ptr()), libc::setgid(gid), libc::setuid(uid)]
        };
        if results == [0; 3] { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(become_user) };
    command
}

/// The ROCm libraries among [`linked_files`].
pub fn linked_libraries(words: &[OsString]) -> Vec<(File, Vec<Family>)> {
    let identify = |file| {
        let families = libraries::families(&Image::in_file(&file)?);
        (!families.is_empty()).then_some((file, families))
    };
    linked_files(words).into_iter().filter_map(identify).collect()
}

/// The programs named in a command and what they link, as the dynamic loader finds it.
pub fn linked_files(words: &[OsString]) -> Vec<File> {
    let (mut variables, mut paths) = (Vec::new(), BTreeSet::new());
    for word in words.iter().take(MAX_WORDS) {
        if let Some((name, value)) = word.to_str().and_then(|word| word.split_once('=')) {
            variables.extend(name.starts_with("LD_").then_some((name, value)));
        } else if let Some(program) = find_program(word) {
            let mut loader = as_invoking_user(DYNAMIC_LOADER.as_ref());
            loader.arg("--list").arg(&program).envs(variables.iter().copied()).stdin(Stdio::null());
            let listing = loader.output().map(|output| output.stdout).unwrap_or_default();
            let path_in = |line: &str| {
                Some(PathBuf::from(line.rsplit("=> ").next()?.rsplit_once(" (0x")?.0.trim()))
            };
            paths.extend(
                String::from_utf8_lossy(&listing).lines().filter_map(path_in).chain([program]),
            );
        }
    }
    let open = |path: PathBuf| {
        Root::open(Path::new("/")).ok()?.file(&std::path::absolute(path).ok()?).ok()
    };
    paths.into_iter().filter_map(open).collect()
}

pub fn find_program(word: &OsStr) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|about| about.is_file() && about.permissions().mode() & 0o111 != 0)
    };
    if word.as_bytes().contains(&b'/') {
        return Some(word.into()).filter(is_program);
    }
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(word)).find(is_program)
}
