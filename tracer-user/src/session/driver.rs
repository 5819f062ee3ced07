//! In a session of the whole machine: follows a driver that loads after us, and says in a
//! `coverage` record of [`OPENED`] whether every open of it is seen.

use std::{fs, path::Path};

use hsatrace_trace::{Coverage, Loss, Record};

use super::{collector::Collector, openers::OPENED};
use crate::{
    host::{self, clock::now_ns, topology},
    probe::{DriverHook, Nodes, Opens},
};

/// Misses that are closer together than this share a loss.
const BETWEEN_LOSSES_NS: u64 = 60_000_000_000;

#[derive(Default)]
pub struct Driver {
    /// `None` before the first look.
    nodes: Option<Nodes>,
    looked_ns: u64,
    /// `None` if the driver is hooked, or there is no node to watch.
    pub fanotify: Option<Opens>,
    /// Up to then, each open that may have been missed has its loss.
    told_ns: u64,
    has_missed: bool,
}

impl Collector {
    fn hook_on_opens(&self) -> Option<DriverHook> {
        self.kernel.as_ref()?.hooks.opens
    }

    /// Once a second.
    pub fn follow_driver(&mut self) {
        let (nodes, since_ns) = (Opens::nodes(), self.driver.looked_ns);
        let before = self.driver.nodes.replace(nodes);
        if before != Some(nodes) {
            if let Some(kernel) = self.kernel.as_mut().filter(|_| before.is_some()) {
                kernel.hooks.hook_opens_anew();
            }
            self.watch_opens(nodes);
            if before.is_some() && nodes != [None; 2] {
                self.lose_opens(since_ns, "the driver had just been loaded");
            }
        }
        self.driver.looked_ns = now_ns();
        if nodes[0].is_some() {
            self.machine.watch_own(&self.config, &self.inbox.sender, &mut self.out);
        }
    }

    fn watch_opens(&mut self, nodes: Nodes) {
        (self.driver.fanotify, self.driver.has_missed, self.driver.told_ns) =
            (None, false, now_ns());
        let way = match self.hook_on_opens() {
            Some(DriverHook::Fentry) => Ok("fentry"),
            Some(DriverHook::Kprobe) => Ok("a kprobe"),
            None if nodes == [None; 2] => Err("there is no such device yet".into()),
            None => Opens::watch(nodes, !may_be_partitioned())
                .map(|fanotify| self.driver.fanotify = Some(fanotify))
                .map(|()| "fanotify")
                .map_err(|error| error.to_string()),
        };
        match way {
            Ok(_) if !host::has_host_pids() => {
                self.cover_opens(false, "opens outside this pid namespace are not seen".into())
            }
            Ok(way) => self.cover_opens(true, format!("opens of /dev/kfd are seen by {way}")),
            Err(error) => self.cover_opens(false, format!(
                "opens of /dev/kfd cannot be watched ({error}), so a brief process may be missed"
            )),
        }
    }

    fn cover_opens(&mut self, covered: bool, cause: String) {
        log::log!(if covered { log::Level::Info } else { log::Level::Warn }, "{cause}");
        let (time_ns, what) = (now_ns(), OPENED.into());
        self.out.push(Record::Coverage(Coverage { owner: None, time_ns, what, covered, cause }));
    }

    fn lose_opens(&mut self, since_ns: u64, cause: &str) {
        self.driver.told_ns = now_ns();
        let (start_ns, end_ns) = (Some(since_ns), Some(self.driver.told_ns));
        let (what, cause) = ("process".into(), cause.into());
        self.out.push(Record::Loss(Loss { start_ns, end_ns, what, cause, ..Loss::default() }));
    }

    /// A search has found a process that has opened a GPU. If we should have been told of that, and
    /// were not, then briefer ones like it are missed.
    pub fn found_opener(&mut self, number: u32) {
        self.take_opens();
        let mounts = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
        let was_missed = self.hook_on_opens().is_none()
            && self.roster.traced.get(&number).is_some_and(|traced| {
                let has_own_mounts = || mounts(&traced.owner().pid.to_string()) != mounts("self");
                !traced.has_opened
                    && traced.record.start_ns > Some(self.start_ns)
                    && (self.driver.fanotify.is_none() || has_own_mounts())
            });
        self.confirm_open(number);
        if !was_missed {
            return;
        }
        let cause = "a process opened a node of /dev/kfd that is not watched, so briefer ones may be missed";
        if !std::mem::replace(&mut self.driver.has_missed, true) {
            self.cover_opens(false, cause.into());
        } else if now_ns() < self.driver.told_ns + BETWEEN_LOSSES_NS {
            return;
        }
        self.lose_opens(self.driver.told_ns, cause);
    }
}

/// No GPU can be while any process has opened the driver.
fn may_be_partitioned() -> bool {
    let root = Path::new("/");
    host::agents(root).iter().flatten().any(|gpu| topology::can_be_partitioned(root, gpu))
}
