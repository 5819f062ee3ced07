//! A thread for each pid, which does all that can be slow: it reads the mappings, identifies and
//! probes libraries, and searches for queues. So one process never holds up another's polling.

mod ioctls;
mod libraries;
mod schedule;

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hsatrace_trace::Library;
use ioctls::IoctlSearch;
use rustc_hash::FxHashSet;
use schedule::{Check, Schedule};

use super::inbox::{Message, News, Sender};
use crate::{
    host::{
        clock::{now_ns, thread_time},
        processes,
    },
    probe::{Attacher, Attachment, FileId, Tier},
    process::{
        Target,
        maps::{self, Mapping},
        queues::Search,
    },
};

/// How long the first search may hold up the attach, once the likely places have been tried.
const FIRST_SEARCH: Duration = Duration::from_millis(100);
/// What every scout of a session shares.
pub struct Brief {
    pub inbox: Sender,
    pub attacher: Option<Attacher>,
    pub finds_queues: bool,
    /// Without BPF, nothing else tells of forks and execs.
    pub finds_children: bool,
    pub finds_execs: bool,
    /// How often the process is checked for a change in its mappings.
    pub period: Duration,
    /// Opens of a GPU are looked for, and checks slow down while nothing changes.
    pub is_whole_machine: bool,
}

/// One program that a pid runs.
pub struct Subject {
    pub number: u32,
    pub target: Arc<Target>,
    /// When it began, or `None` if that was before the session.
    pub born_ns: Option<u64>,
    /// Whether it has been running for a while, so that its libraries are fully loaded.
    pub is_settled: bool,
    pub is_probed: bool,
}

pub enum Order {
    /// It has mapped code.
    Look,
    /// A queue has gone, and another may have its place.
    SearchSoon,
    /// The session is ending, and waits to hear of any new queue.
    LastSearch,
    /// It has called exec. The probes stay, unless the thread that they follow has gone.
    Replace { subject: Subject, keeps_probes: bool },
    /// Remove these probes, and restore any others.
    Shed(BTreeSet<Tier>),
    /// Whether it is to be probed from now on.
    Probe(bool),
    /// Probe what is to be probed of these files, before it maps them.
    Expect(Vec<File>),
}

/// Dropping it ends the thread, which removes its probes.
pub struct Scout {
    pub orders: mpsc::Sender<Order>,
    pub thread: JoinHandle<()>,
}

impl Scout {
    pub fn start(brief: Arc<Brief>, subject: Subject, first_order: Order) -> io::Result<Self> {
        let (orders, received) = mpsc::channel();
        let _ = orders.send(first_order);
        let scouting =
            Scouting { brief, subject, attachments: HashMap::new(), seen: Seen::default() };
        let thread =
            thread::Builder::new().name("scout".into()).spawn(move || scouting.run(&received))?;
        Ok(Self { orders, thread })
    }
}

/// What is known of the present subject.
#[derive(Default)]
struct Seen {
    /// The address and inode of each mapping of code.
    code: FxHashSet<(u64, u64)>,
    libraries: Vec<Library>,
    loader_state: Option<u64>,
    children: Vec<u32>,
    search: Search,
    /// When the last look began.
    looked_ns: Option<u64>,
    size: Option<String>,
    /// How many mappings it had then.
    mappings: usize,
    is_replaced: bool,
    /// How many looks there have been since an order, or since one found a new queue.
    vain_looks: u32,
    newest_queue: Option<u64>,
    shed: BTreeSet<Tier>,
    has_opened: bool,
    /// Since when some file of code may have been mapped that has yet to answer a read.
    unread_since_ns: Option<u64>,
    ioctl: IoctlSearch,
}

/// What a file is probed for. A program that has both linked in is probed twice.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Rocm,
    Ioctl,
}

struct Scouting {
    brief: Arc<Brief>,
    subject: Subject,
    attachments: HashMap<(FileId, Purpose), Attachment>,
    seen: Seen,
}

impl Scouting {
    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        let (mut schedule, mut is_due) =
            (Schedule::new(self.brief.period, self.brief.is_whole_machine), false);
        loop {
            let first = match orders.recv_timeout(schedule.until_check()) {
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
                first => first.ok(),
            };
            let (mut is_urgent, mut is_last) = (false, false);
            for order in first.into_iter().chain(orders.try_iter()) {
                (is_due, self.seen.vain_looks) = (true, 0);
                is_last |= matches!(order, Order::LastSearch);
                is_urgent |= self.obey(order);
                schedule.hurry();
            }
            if !is_urgent && !schedule.until_check().is_zero() {
                continue;
            }
            let (is_full, began) = (is_last || schedule.is_full_search_due(), thread_time());
            if is_full {
                self.seen.search.start_over();
            }
            self.follow_life();
            let has_changed = self.has_resized() | std::mem::take(&mut is_due);
            self.find_open();
            let mut work = thread_time() - began;
            if has_changed || is_full || self.seen.search.is_unsettled() {
                work += self.look();
            }
            if is_last {
                self.tell(News::Ready);
            }
            schedule.plan(Check { has_changed, is_full, work, vain_looks: self.seen.vain_looks });
        }
        Attachment::remove_all(self.attachments.into_values());
    }

    /// For a process whose open was before the session, or of a node that is not watched.
    fn find_open(&mut self) {
        let is_wanted = self.brief.is_whole_machine && !self.seen.has_opened;
        if is_wanted && processes::has_opened_gpu(self.subject.target.pid) {
            self.seen.has_opened = true;
            self.tell(News::Opened);
        }
    }

    /// Gives whether to look at once.
    fn obey(&mut self, order: Order) -> bool {
        match order {
            Order::Look | Order::LastSearch => {}
            Order::SearchSoon => return false,
            Order::Shed(shed) => {
                self.seen.shed = shed.clone();
                self.apply_tiers();
                self.tell(News::Tiers {
                    shed,
                    sees_loads: self.attachments.values().any(Attachment::sees_loads),
                });
                return false;
            }
            Order::Replace { subject, keeps_probes } => {
                (self.subject, self.seen) = (subject, Seen::default());
                if !keeps_probes {
                    Attachment::remove_all(
                        self.attachments.drain().map(|(_, attachment)| attachment),
                    );
                }
                self.apply_tiers();
            }
            Order::Probe(is_wanted) if is_wanted == self.subject.is_probed => return false,
            Order::Probe(is_wanted) => {
                self.subject.is_probed = is_wanted;
                // The next look then takes every library for new.
                self.seen.code.clear();
                if !self.attachments.is_empty() {
                    self.tell(News::Released);
                    Attachment::remove_all(std::mem::take(&mut self.attachments).into_values());
                }
            }
            Order::Expect(files) => files.into_iter().for_each(|file| self.expect(file)),
        }
        true
    }

    fn tell(&self, news: News) {
        self.brief.inbox.send(Message::News(self.subject.number, news));
    }

    /// A new queue or library changes the size of the address space, which is cheap to read.
    fn has_resized(&mut self) -> bool {
        let sizes = fs::read_to_string(self.subject.target.path("statm")).ok();
        let size = sizes.and_then(|sizes| Some(sizes.split_once(' ')?.0.to_owned()));
        std::mem::replace(&mut self.seen.size, size) != self.seen.size
    }

    fn follow_life(&mut self) {
        let target = &self.subject.target;
        let has_new_memory =
            || target.has_lost_memory() && Target::open(target.pid).is_ok() && !target.has_exited();
        if self.brief.finds_execs && !self.seen.is_replaced && has_new_memory() {
            self.seen.is_replaced = true;
            self.tell(News::Replaced);
        }
        if self.brief.finds_children {
            let children = processes::children(target.pid);
            for &child in children.iter().filter(|child| !self.seen.children.contains(child)) {
                self.brief.inbox.send(Message::Adopt(child));
            }
            self.seen.children = children;
        }
    }

    /// Gives the CPU time that it took, less that of attaching.
    fn look(&mut self) -> Duration {
        let (began, last_ns) = (thread_time(), self.seen.looked_ns.replace(now_ns()));
        // After an exec these are the next program's mappings.
        let maps = maps::read(&self.subject.target)
            .ok()
            .filter(|_| !self.subject.target.has_lost_memory());
        let (maps, reading) = (maps.unwrap_or_default(), thread_time() - began);
        // A heap that grows changes the size and no more.
        let is_as_before = std::mem::replace(&mut self.seen.mappings, maps.len()) == maps.len();
        let weight = if is_as_before && !self.seen.search.is_unsettled() { 16 } else { 1 };
        self.seen.vain_looks = self.seen.vain_looks.saturating_add(weight);
        self.find_libraries(&maps, last_ns);
        let began = thread_time();
        self.find_queues(&maps, last_ns.is_none());
        reading + thread_time() - began
    }

    fn find_queues(&mut self, maps: &[Mapping], is_first: bool) {
        let mut round = self.seen.search.round(if self.brief.finds_queues { maps } else { &[] });
        let is_first_search = is_first && self.subject.born_ns.is_none();
        let (began, mut is_ready) = (Instant::now(), !is_first);
        round.unlikely.sort_by_key(|mapping| mapping.bytes());
        for places in [&round.likely[..]].into_iter().chain(round.unlikely.chunks(64)) {
            let found = self.seen.search.look(&self.subject.target, maps, places);
            let newest = found.iter().map(|queue| queue.head.id).max();
            if newest > self.seen.newest_queue {
                (self.seen.newest_queue, self.seen.vain_looks) = (newest, 0);
            }
            if !found.is_empty() {
                self.tell(News::Queues { found, is_first_search });
            }
            if !is_ready && began.elapsed() > FIRST_SEARCH {
                is_ready = true;
                self.tell(News::Ready);
            }
        }
        if !is_ready {
            self.tell(News::Ready);
        }
    }
}
