//! A machine with software GPUs: a mount namespace that any command can be started in.

use std::{
    cell::Cell,
    env,
    ffi::{CString, OsStr},
    fs::{self, File, Permissions},
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, fs::PermissionsExt, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::Command,
    sync::{Condvar, LazyLock, Mutex},
    thread,
};

use rustix::thread::{
    CpuSet, LinkNameSpaceType, Pid, move_into_link_name_space, sched_getaffinity, sched_setaffinity,
};
use tempfile::TempDir;

use super::{Finished, Records, Running, Workload, hogs, hsatrace};

/// The user and group of commands that are not root.
pub const NOBODY: u32 = 65534;
/// The build, as every user of a machine sees it.
const INNER_BUILD: &str = "/dev/.softgpu/build";

/// A file of the software GPU's build, which is brought up to date first.
pub fn built(name: &str) -> PathBuf {
    static BUILD: LazyLock<PathBuf> = LazyLock::new(|| {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the checkout");
        let mut make = Command::new("make");
        make.args(["--silent", "--jobs=2", "--directory"]).arg(root.join("tests/softgpu"));
        // A guest is given the build, and has no compiler.
        if !super::is_guest() {
            Finished::run(&mut make).code(0);
        }
        root.join("target/softgpu")
    });
    BUILD.join(name)
}

/// One `softgpu-run`. Commands started through it see its devices and sysfs; others do not.
pub struct Machine {
    device: Running,
    scratch: TempDir,
    _turn: Turn,
}

impl Machine {
    /// Starts the device with these options of `softgpu-run`.
    pub fn boot(options: &str) -> Self {
        let turn = Turn::take(1);
        let scratch = TempDir::new().expect("a temporary directory");
        fs::set_permissions(&scratch, Permissions::from_mode(0o1777)).expect("our own directory");
        let mut command = Command::new(built("softgpu-run"));
        command.arg("--truth").arg(scratch.path().join("truth.jsonl"));
        command.args(options.split_whitespace()).args(["--", "sh", "-c", "echo up >&2; exec cat"]);
        let device = Running::spawn(&mut command);
        device.until_stderr("up\n");
        Self { device, scratch, _turn: turn }
    }

    /// The same once no other test has a machine, and none starts one while this lasts.
    pub fn boot_alone(options: &str) -> Self {
        let _turn = Turn::take(TURNS);
        Self::boot(options)
    }

    /// Leaves one core to the device, as no real GPU stops while a CPU looks at it. What this
    /// thread starts from now on gets the others.
    pub fn give_the_device_a_core(&self) {
        let (mut others, mut own) = (sched_getaffinity(None).expect("our cores"), CpuSet::new());
        let core = (0..CpuSet::MAX_CPU).find(|&core| others.is_set(core)).expect("a core");
        own.set(core);
        others.unset(core);
        sched_setaffinity(Pid::from_raw(self.device.pid() as i32), &own).expect("our child");
        sched_setaffinity(None, &others).expect("a second core");
    }

    /// Keeps every core busy while the result lasts. The device gets a real-time priority, as a
    /// real GPU's kernels take no longer on a loaded host.
    pub fn load_the_host(&self) -> Vec<Running> {
        let pid = self.device.pid().to_string();
        Finished::run(Command::new("chrt").args(["--fifo", "--pid", "1", &pid])).code(0);
        let cores = thread::available_parallelism().expect("our cores").get();
        hogs(cores, &format!("0-{}", cores - 1))
    }

    /// A file in a directory that lasts as long as the machine, and where its commands start.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// An absolute path of the machine, such as one in sysfs, as seen from outside it.
    pub fn inner_path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.device.pid()).into()
    }

    /// Makes `command` run on this machine, under the ROCm that is being tested, and with the
    /// workloads on its `PATH`.
    pub fn enter(&self, mut command: Command) -> Command {
        let mounts = File::open(format!("/proc/{}/ns/mnt", self.device.pid())).expect("a device");
        let scratch = CString::new(self.scratch.path().as_os_str().as_bytes()).expect("a path");
        // SAFETY: the closure makes two system calls, and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
                Ok(rustix::process::chdir(scratch.as_c_str())?)
            })
        };
        let inherited = env::var("PATH").expect("a PATH");
        let path = format!("{}:{INNER_BUILD}:/dev/.softgpu/bin:{inherited}", built("").display());
        command.env("PATH", path).env("LD_PRELOAD", format!("{INNER_BUILD}/libsoftgpu-shim.so"));
        command.env("PYTHONPATH", format!("{INNER_BUILD}/site-packages"));
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        // The system's ROCm is found as a user's would be, with no variable.
        match env::var_os("HSATRACE_TEST_ROCM") {
            Some(_) => command.env("LD_LIBRARY_PATH", hsatrace_trace::testing::rocm_lib_dir()),
            None => command.env_remove("LD_LIBRARY_PATH"),
        };
        command
    }

    /// A command on this machine, such as `hsa-load --count 5` or `env RANK=1 hip-train`.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("a program"));
        command.args(words);
        self.enter(command)
    }

    /// The same as [`NOBODY`], for whom `hsatrace` is a program too.
    pub fn unprivileged(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut program = PathBuf::from(words.next().expect("a program"));
        if program == OsStr::new("hsatrace") {
            // The checkout may lie where only its owner can go.
            program = self.path("hsatrace");
            if !program.exists() {
                let mut copy = Command::new("cp");
                Finished::run(copy.arg(hsatrace("").get_program()).arg(&program)).code(0);
            }
        }
        let setpriv = format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups");
        // setpriv still has root's rights when it searches PATH; env has not.
        let mut command = self.command(&format!("{setpriv} --pdeathsig keep env"));
        command.arg(program).args(words);
        command
    }

    /// hsatrace on this machine, where it sees the GPUs as its own.
    pub fn hsatrace(&self, arguments: &str) -> Command {
        self.enter(hsatrace(arguments))
    }

    /// Starts a workload, and waits until it has set itself up and paused.
    #[track_caller]
    pub fn start(&self, line: &str) -> Workload {
        Workload::start(self.command(line))
    }

    /// Gives the device a command, such as `smi 0 0 2 1:5`.
    pub fn control(&self, command: &str) {
        let file = self.inner_path("/dev/.softgpu/fuse/control");
        fs::write(file, command).unwrap_or_else(|e| panic!("the device refused `{command}`: {e}"));
    }

    /// All that the device has done up to now.
    pub fn truth(&self) -> Records {
        self.control("flush");
        let bytes = fs::read(self.path("truth.jsonl")).expect("the truth log");
        Records::parse(&String::from_utf8_lossy(&bytes))
    }
}

/// The right to run machines. Two tests hold it at a time, since each keeps several cores busy.
struct Turn;

const TURNS: u32 = 2;
static TURNS_TAKEN: (Mutex<u32>, Condvar) = (Mutex::new(0), Condvar::new());
thread_local! {
    static MACHINES: Cell<u32> = const { Cell::new(0) };
    static OWN_TURNS: Cell<u32> = const { Cell::new(0) };
}

impl Turn {
    fn take(turns: u32) -> Self {
        if MACHINES.replace(MACHINES.get() + 1) == 0 {
            let (taken, freed) = &TURNS_TAKEN;
            let taken = taken.lock().expect("no panic under the lock");
            *freed.wait_while(taken, |taken| *taken + turns > TURNS).expect("no panic") += turns;
            OWN_TURNS.set(turns);
        }
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if MACHINES.replace(MACHINES.get() - 1) == 1 {
            let (taken, freed) = &TURNS_TAKEN;
            *taken.lock().expect("no panic under the lock") -= OWN_TURNS.get();
            freed.notify_all();
        }
    }
}
