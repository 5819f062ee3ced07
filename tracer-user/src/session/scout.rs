//! A thread for each pid, which does all that can be slow: it reads the mappings, identifies and
//! probes libraries, and searches for queues. So one process never holds up another's polling.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    fs::{self, File},
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hsatrace_trace::Library;
use rustc_hash::FxHashSet;

use super::{
    Trace,
    inbox::{Message, News, Sender},
    traced::FileIdentity,
};
use crate::{
    catalog::Family,
    host::{
        clock::{now_ns, thread_time},
        processes,
    },
    probe::{Attacher, Attachment, FileId, Tier},
    sites::Live,
    target::{
        Memory, Target,
        libraries::{self, Mapped},
        maps::{self, Mapping},
        queues::Search,
    },
};

/// How long the first search may hold up the attach, once the likely places have been tried.
const FIRST_SEARCH: Duration = Duration::from_millis(100);
/// A look is followed by a rest this many times as long, and a search of everything by a longer one.
const REST: u32 = 25;
/// The rest grows to this while looks find nothing new, as in a process whose heap is growing.
const LONGEST_REST: u32 = 200;
const FULL_REST: u32 = 500;
const FULL_SEARCH_EVERY: Duration = Duration::from_secs(2);
/// For the whole machine, the period is this share of the time since the last change, up to a limit
/// in which a busy queue does not yet lap its ring.
const CALM_SHARE: u32 = 20;
const CALM_PERIOD: Duration = Duration::from_millis(250);
/// It rests longer too, since some programs change their mappings all day.
const CALM_REST: u32 = 200;
const CALM_FULL_SEARCH_EVERY: Duration = Duration::from_secs(10);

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
    /// It has called exec. The probes stay, unless the thread that they follow has gone.
    Replace { subject: Subject, keeps_probes: bool },
    /// Remove these probes, and restore any others.
    Shed(BTreeSet<Tier>),
    /// Whether it is to be probed from now on.
    Probe(bool),
    /// Probe these files before it maps them.
    Expect(Vec<(File, Vec<Family>)>),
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
    is_replaced: bool,
    /// How many looks there have been since an order, or since one found a new queue.
    vain_looks: u32,
    newest_queue: Option<u64>,
    shed: BTreeSet<Tier>,
    has_opened: bool,
    /// When its mappings last seemed to have changed.
    changed_ns: u64,
}

struct Scouting {
    brief: Arc<Brief>,
    subject: Subject,
    attachments: HashMap<FileId, Attachment>,
    seen: Seen,
}

impl Scouting {
    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        let (mut rest, mut full_search_at, mut is_due) =
            (Duration::ZERO, Instant::now() + FULL_SEARCH_EVERY, false);
        let mut check_at = Instant::now() + self.brief.period;
        loop {
            let first =
                match orders.recv_timeout(check_at.saturating_duration_since(Instant::now())) {
                    Err(mpsc::RecvTimeoutError::Disconnected) => break,
                    first => first.ok(),
                };
            let mut is_urgent = false;
            for order in first.into_iter().chain(orders.try_iter()) {
                (is_due, self.seen.vain_looks) = (true, 0);
                is_urgent |= self.obey(order);
            }
            let began = Instant::now();
            if !is_urgent && began < check_at {
                continue;
            }
            let is_full = began >= full_search_at;
            if is_full {
                self.seen.search.start_over();
            }
            self.follow_life();
            let has_changed = self.has_resized() | std::mem::take(&mut is_due);
            if has_changed {
                self.seen.changed_ns = now_ns();
            }
            self.find_open();
            if has_changed || is_full || self.seen.search.is_unsettled() {
                self.seen.vain_looks = self.seen.vain_looks.saturating_add(1);
                rest = self.look();
            }
            let (period, full_period) = self.periods(rest);
            if is_full {
                full_search_at = Instant::now() + full_period.max(rest * FULL_REST);
            }
            check_at = Instant::now() + period.max(std::mem::take(&mut rest) * self.rest_factor());
        }
        Attachment::remove_all(self.attachments.into_values());
    }

    fn rest_factor(&self) -> u32 {
        REST.saturating_add(self.seen.vain_looks.saturating_mul(4)).min(LONGEST_REST)
    }

    /// How long to wait for the next check, and for the next search of everything.
    fn periods(&self, look: Duration) -> (Duration, Duration) {
        if !self.brief.is_whole_machine {
            return (self.brief.period, FULL_SEARCH_EVERY);
        }
        let calm = Duration::from_nanos(now_ns() - self.seen.changed_ns);
        let period = (calm / CALM_SHARE).min(CALM_PERIOD).max(self.brief.period);
        let rest = (look * CALM_REST).min(FULL_SEARCH_EVERY);
        (period.max(rest), calm.clamp(FULL_SEARCH_EVERY, CALM_FULL_SEARCH_EVERY))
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
            Order::Look => {}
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
            Order::Expect(files) => {
                for (file, families) in files {
                    // If it fails here it fails again when the file is mapped, and is reported then.
                    let _ = self.attach(file, &families, None);
                }
            }
        }
        true
    }

    fn apply_tiers(&mut self) {
        for (attachment, attacher) in
            self.attachments.values_mut().zip(self.brief.attacher.iter().cycle())
        {
            if let Err(error) =
                attacher.set_tiers(attachment, |tier| !self.seen.shed.contains(&tier))
            {
                log::warn!(
                    "pid {}: some probes cannot be restored: {error}",
                    self.subject.target.pid
                );
            }
        }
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
        self.find_libraries(&maps, last_ns);
        let began = thread_time();
        self.find_queues(&maps, last_ns.is_none());
        reading + thread_time() - began
    }

    fn find_libraries(&mut self, maps: &[Mapping], last_look_ns: Option<u64>) {
        let (target, seen) = (&self.subject.target, &mut self.seen);
        let code = maps.iter().enumerate().filter(|(_, mapping)| mapping.is_code_of_a_file());
        let known = std::mem::replace(
            &mut seen.code,
            code.clone().map(|(_, code)| (code.range.start, code.inode)).collect(),
        );
        let new = code.filter(|(_, code)| !known.contains(&(code.range.start, code.inode)));
        let found: Vec<_> =
            new.filter_map(|(index, _)| libraries::identify(target, maps, index)).collect();
        if known != seen.code && !(found.is_empty() && seen.libraries.is_empty()) {
            self.brief.inbox.send(Message::News(self.subject.number, News::Code));
        }
        if found.is_empty() {
            return;
        }
        for library in &found {
            seen.loader_state = library.loader_state.or(seen.loader_state);
            if !seen.libraries.contains(&library.record) {
                seen.libraries.push(library.record.clone());
            }
        }
        let (all, loader_state) = (seen.libraries.clone(), seen.loader_state);
        self.tell(News::Libraries {
            all,
            loader_state,
            kfd: FileIdentity::of_kfd(&self.subject.target),
        });
        // A library that has only just been mapped may not be relocated yet.
        let is_loaded = last_look_ns.is_none() && self.subject.is_settled;
        let served = |library: &Mapped| {
            let selection = self.brief.attacher.iter().map(|attacher| &attacher.selection);
            selection
                .flat_map(|selection| {
                    library.families.iter().flat_map(|&family| selection.served_by(family))
                })
                .collect::<BTreeSet<_>>()
        };
        let mut pending: Vec<_> =
            found.into_iter().map(|library| (served(&library), library)).collect();
        // ROCr goes first. What two libraries serve is covered once both are probed.
        pending.sort_by_key(|(_, library)| library.loader_state.is_some());
        while let Some((mut traces, library)) = pending.pop() {
            traces.retain(|&trace| pending.iter().all(|later| !later.0.contains(&trace)));
            self.probe(
                library,
                Vec::from_iter(traces),
                is_loaded,
                last_look_ns.or(self.subject.born_ns),
            );
        }
    }

    fn probe(
        &mut self,
        library: Mapped,
        traces: Vec<Trace>,
        is_loaded: bool,
        absent_ns: Option<u64>,
    ) {
        if self.brief.attacher.is_none() || !self.subject.is_probed {
            return;
        }
        let target = self.subject.target.clone();
        let live =
            Live { load_bias: library.load_bias, read_word: &|address| target.read(address) };
        let file = library.file.ok_or_else(|| io::Error::other("its file cannot be opened"));
        match file.and_then(|file| self.attach(file, &library.families, is_loaded.then_some(&live)))
        {
            Ok((sees_loads, was_attached)) => {
                log::debug!("pid {}: probing {}", target.pid, library.record.path);
                self.tell(News::Probed {
                    traces,
                    sees_loads,
                    late_from_ns: absent_ns.filter(|_| !was_attached),
                    time_ns: now_ns(),
                });
            }
            Err(error) => {
                let cause = match target.has_lost_memory() {
                    true => "it ended before its probes were in place".to_owned(),
                    false => format!("cannot probe {}: {error}", library.record.path),
                };
                self.tell(News::Unprobed { traces, cause });
            }
        }
    }

    /// Gives whether loads are seen, and whether the probes were there already.
    fn attach(
        &mut self,
        file: File,
        families: &[Family],
        live: Option<&Live>,
    ) -> io::Result<(bool, bool)> {
        let (attacher, target) =
            (self.brief.attacher.as_ref().ok_or(io::ErrorKind::Unsupported)?, &self.subject.target);
        let place = match self.attachments.entry(FileId::of(&file)?) {
            Entry::Occupied(attached) => return Ok((attached.get().sees_loads(), true)),
            Entry::Vacant(place) => place,
        };
        let for_all = target.has_lost_leader() && !target.has_lost_memory();
        if for_all {
            log::info!(
                "the first thread of pid {} has exited, so its probes also cost other users of its libraries a trap",
                target.pid
            );
        }
        let mut attachment = attacher.prepare(file, families, live, target.pid, for_all)?;
        attacher.set_tiers(&mut attachment, |tier| !self.seen.shed.contains(&tier))?;
        Ok((place.insert(attachment).sees_loads(), false))
    }

    fn find_queues(&mut self, maps: &[Mapping], is_first: bool) {
        let mut round = self.seen.search.round(if self.brief.finds_queues { maps } else { &[] });
        let is_first_search = is_first && self.subject.born_ns.is_none();
        let (began, mut is_ready) = (Instant::now(), !is_first);
        round.unlikely.sort_by_key(|mapping| mapping.bytes());
        for places in [&round.likely[..]].into_iter().chain(round.unlikely.chunks(64)) {
            let found =
                self.seen.search.look(&self.subject.target, maps, places).unwrap_or_default();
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
