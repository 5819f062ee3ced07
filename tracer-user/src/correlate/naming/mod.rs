//! Names the kernels of a process's packets. Code is read and demangled on another thread, so this
//! makes requests, and holds each packet's lookup until the answers that it depends on have come.

mod loads;
mod names;
mod registers;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use hsatrace_trace::{Kernel, Owner, Record};
use loads::Loads;
pub use names::{Change, Names};
use rustc_hash::FxHashSet;

use super::{Gpu, MILLISECOND, PacketId, Span};
use crate::process::code::CodeObject;

/// How long a packet waits for its code to be read, and then for its name to be demangled.
pub const NAME_TIMEOUT_NS: u64 = 5000 * MILLISECOND;
/// More than a queue holds back.
const MAX_LOOKUPS: usize = 1 << 18;
/// How much the loads that wait to be read may hold, with `LOAD_BYTES` for each.
const MAX_UNREAD_BYTES: usize = 64 << 20;
const LOAD_BYTES: usize = 2048;

/// Each gets one [`CodeAnswer`], in order.
pub enum CodeRequest {
    /// The loader's probe reported an object, with a copy of its file if that was small.
    Load {
        time_ns: u64,
        base: u64,
        uri: String,
        copy: Vec<u8>,
    },
    /// The objects that are at none of these bases, and the bases that have no object.
    Others(FxHashSet<u64>),
    /// What has changed since the last such request.
    Changes(ListRequest),
    Demangle(Arc<Kernel>),
}

#[derive(Clone, Copy, Debug)]
pub struct ListRequest {
    /// How many objects at the list's end are read even if their entries are as before.
    pub newest: u64,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    /// The end of the list, which shows every load.
    Tail,
    /// All of it, which shows every unload too.
    Whole,
    /// All of it, with every object taken for new.
    Afresh,
}

pub enum CodeAnswer {
    Load(Change),
    /// `None` if the list cannot be read.
    List(Option<Listing>),
    Demangled(Arc<Kernel>),
}

#[derive(Default)]
pub struct Listing {
    /// When it was read.
    pub span: Span,
    pub objects: Vec<Listed>,
    /// Those that have been replaced too.
    pub unloaded: Vec<Unloaded>,
    /// Whether every listed object was read.
    pub is_all_read: bool,
    /// By the loader's probe, or 0.
    pub last_unload_ns: u64,
}

pub struct Listed {
    pub object: CodeObject,
    pub is_new: bool,
}

pub struct Unloaded {
    pub base: u64,
    /// When it was last known to be there.
    pub present_ns: u64,
}

/// A packet that wants the name at an address.
#[derive(Clone, Copy)]
pub struct Lookup {
    pub packet: PacketId,
    pub address: u64,
    pub gpu: Gpu,
    /// Its kernel was loaded at some time from `sent_after_ns`, and it had been sent by `time_ns`.
    pub sent_after_ns: u64,
    pub time_ns: u64,
    /// Whether it looks like one of ROCr's own kernels, on a queue that has had no others.
    pub may_be_built_in: bool,
}

pub enum Name {
    Known(Arc<Kernel>),
    Unknown,
    /// It will come from [`Namer::settle`].
    Awaited,
}

/// A kernel that is being demangled, with the packets that wait for it.
struct Mangled {
    kernel: Arc<Kernel>,
    lookups: Vec<Lookup>,
    /// When they stop waiting: 0 once it is demangled.
    until_ns: u64,
}

#[derive(Default)]
pub struct Namer {
    names: Names,
    /// Whether a probe reports each load. If not, `loads` follows them.
    is_hooked: bool,
    /// The probe is being removed, so its last reports do not turn `is_hooked` on again.
    ignores_reports: bool,
    loads: Loads,
    /// The time and size of each reported load that is yet to be read.
    unread: VecDeque<(u64, usize)>,
    unread_bytes: usize,
    loads_since_list: usize,
    /// Whether the list has been asked for, and whether any such request has been answered.
    is_listing: bool,
    pub has_listed: bool,
    /// Whether the list that is being read is no longer wanted.
    is_answer_stale: bool,
    /// Objects may have been replaced unseen, so all are to be read again.
    needs_refresh: bool,
    needs_list: bool,
    /// Packets from before this wait for no list.
    given_up_ns: u64,
    settled_ns: u64,
    lookups: VecDeque<Lookup>,
    /// By `kernel_id`.
    mangled: BTreeMap<u32, Mangled>,
    pub requests: Vec<CodeRequest>,
}

impl Namer {
    /// `is_new` if the process's queues are followed from their first packets.
    pub fn new(owner: Owner, is_new: bool) -> Self {
        let mut namer = Self { names: Names::new(owner), ..Self::default() };
        namer.loads.sees_all = is_new;
        namer
    }

    /// Starts or stops relying on the loader's probe.
    pub fn set_hooked(&mut self, is_hooked: bool) {
        self.ignores_reports = !is_hooked;
        if std::mem::replace(&mut self.is_hooked, is_hooked) != is_hooked {
            self.abandon_loads();
            self.needs_refresh = is_hooked && self.names.bases().len() > 0;
        }
        self.needs_list = true;
    }

    /// The loader's probe reported an object.
    pub fn loaded(&mut self, time_ns: u64, base: u64, uri: String, copy: Vec<u8>) {
        let bytes = copy.len() + LOAD_BYTES;
        if self.ignores_reports {
            return;
        } else if !self.is_hooked {
            self.set_hooked(true);
        }
        if self.unread_bytes + bytes > MAX_UNREAD_BYTES {
            return self.names.schedule(time_ns, Change::Doubt(base));
        }
        self.unread.push_back((time_ns, bytes));
        self.unread_bytes += bytes;
        self.requests.push(CodeRequest::Load { time_ns, base, uri, copy });
        // Only the list shows unloads. It is read so seldom that a load's share does not grow.
        self.loads_since_list += 1;
        self.needs_list |= self.loads_since_list > 64.max(self.names.bases().len() / 2);
    }

    /// Reports of loads from this time on may have been lost.
    pub fn doubt(&mut self, since_ns: u64) {
        if self.is_hooked {
            self.names.schedule(since_ns, Change::Doubt(0));
        }
    }

    /// So many PM4 packets were sent in `window`.
    pub fn note_pm4(&mut self, count: u64, window: Span) {
        if !self.is_hooked && count > 0 {
            self.loads.note(count, window);
        }
    }

    /// Every PM4 packet from before `time_ns` has been noted.
    pub fn polled(&mut self, time_ns: u64) {
        self.loads.confirm(time_ns, &mut self.names);
    }

    /// Has the list read, even if no packet needs it yet.
    pub fn prepare(&mut self) {
        self.needs_list |= !self.is_hooked;
    }

    /// No further PM4 packet will be seen, so packets up to this time wait for no poll.
    pub fn give_up_loads(&mut self, until_ns: u64) {
        if !self.is_hooked {
            self.give_up(until_ns);
        }
    }

    fn abandon_loads(&mut self) {
        self.loads.abandon(&mut self.names);
        self.is_answer_stale = self.is_listing;
    }

    pub fn answer(&mut self, answer: CodeAnswer, now_ns: u64) {
        match answer {
            CodeAnswer::Load(change) => {
                let (time_ns, bytes) = self.unread.pop_front().unwrap_or_default();
                self.unread_bytes -= bytes;
                self.names.schedule(time_ns, change);
            }
            CodeAnswer::Demangled(kernel) => {
                let waiting = self.mangled.entry(kernel.kernel_id);
                waiting.and_modify(|it| (it.kernel, it.until_ns) = (kernel, 0));
            }
            CodeAnswer::List(listing) => {
                (self.is_listing, self.has_listed) = (false, true);
                match listing {
                    _ if std::mem::take(&mut self.is_answer_stale) => {}
                    Some(listing) if self.is_hooked => self.add_others(listing),
                    Some(listing) => self.loads.answer(listing, &self.names),
                    None => self.give_up(now_ns),
                }
            }
        }
    }

    fn add_others(&mut self, Listing { span, objects, unloaded, last_unload_ns, .. }: Listing) {
        // A listed object has been there since the last unload, unless a later load replaced it.
        let (since_ns, window) = (last_unload_ns, Span::at(last_unload_ns.min(span.start_ns)));
        for Listed { object, .. } in objects {
            self.names.schedule(window.start_ns, Change::Load { object, window, since_ns });
        }
        unloaded.iter().for_each(|it| self.names.schedule(span.start_ns, Change::Unload(it.base)));
        (self.names.listed_ns, self.needs_refresh) = (span.start_ns, false);
    }

    /// Names the packets so far from what is certain, since the list will not be read for them.
    pub fn give_up(&mut self, now_ns: u64) {
        self.abandon_loads();
        if std::mem::take(&mut self.needs_refresh) {
            self.names.schedule(0, Change::Doubt(0));
        }
        self.given_up_ns = self.given_up_ns.max(now_ns);
    }

    /// The name of a packet's kernel, now or later.
    #[inline]
    pub fn look_up(&mut self, lookup: Lookup, out: &mut Vec<Record>) -> Name {
        let name = self.lookups.is_empty().then(|| self.resolve(lookup, out)).flatten();
        name.unwrap_or_else(|| match self.lookups.len() {
            MAX_LOOKUPS => Name::Unknown,
            _ => {
                self.lookups.push_back(lookup);
                Name::Awaited
            }
        })
    }

    /// `None` if a load or the list is yet to be read.
    #[inline]
    fn resolve(&mut self, lookup: Lookup, out: &mut Vec<Record>) -> Option<Name> {
        let Lookup { address, gpu, sent_after_ns, time_ns, .. } = lookup;
        let may_wait = time_ns > self.given_up_ns;
        let is_unsettled = match self.is_hooked {
            true => self.needs_refresh,
            false => may_wait && self.loads.unsettled_from_ns().is_some_and(|ns| ns <= time_ns),
        };
        if is_unsettled || self.unread.front().is_some_and(|load| load.0 <= time_ns) {
            return None;
        }
        self.names.advance(time_ns, out);
        if let Some(kernel) = self.names.launched(address, sent_after_ns) {
            let Some(mangled) = self.mangled.get_mut(&kernel.kernel_id) else {
                return Some(Name::Known(kernel.clone()));
            };
            mangled.lookups.push(lookup);
            return Some(Name::Awaited);
        }
        let Some(kernel) = self.names.first_launch(address, sent_after_ns, gpu, out) else {
            let waits = may_wait && self.names.needs_list(address, time_ns);
            self.needs_list |= waits && !self.is_listing;
            let is_built_in = !waits && lookup.may_be_built_in;
            let built_in = is_built_in.then(|| self.names.built_in(address, out)).flatten();
            return (!waits).then(|| built_in.map_or(Name::Unknown, Name::Known));
        };
        if !kernel.symbol.starts_with("_Z") {
            out.push(Record::Kernel(kernel.clone()));
            return Some(Name::Known(kernel));
        }
        self.requests.push(CodeRequest::Demangle(kernel.clone()));
        let until_ns = time_ns.max(self.settled_ns).saturating_add(NAME_TIMEOUT_NS);
        self.mangled.insert(kernel.kernel_id, Mangled { kernel, lookups: vec![lookup], until_ns });
        Some(Name::Awaited)
    }

    /// Hands `name` each awaited name that is settled or overdue, and makes the next request.
    pub fn settle(
        &mut self,
        now_ns: u64,
        out: &mut Vec<Record>,
        mut name: impl FnMut(PacketId, Option<Arc<Kernel>>),
    ) {
        let overdue_ns = now_ns.saturating_sub(NAME_TIMEOUT_NS);
        self.settled_ns = now_ns;
        while let Some(&lookup) = self.lookups.front() {
            match self.resolve(lookup, out) {
                Some(Name::Known(kernel)) => name(lookup.packet, Some(kernel)),
                Some(Name::Awaited) => {}
                None if lookup.time_ns >= overdue_ns => break,
                None | Some(Name::Unknown) => name(lookup.packet, None),
            }
            self.lookups.pop_front();
        }
        while let Some(first) = self.mangled.first_entry()
            && first.get().until_ns <= now_ns
        {
            let Mangled { kernel, lookups, .. } = first.remove();
            self.names.rename(lookups[0].address, &kernel);
            lookups.iter().for_each(|lookup| name(lookup.packet, Some(kernel.clone())));
            out.push(Record::Kernel(kernel));
        }
        if self.loads.is_open_since(overdue_ns) {
            self.give_up(overdue_ns);
        }
        if self.lookups.is_empty() && self.unread.is_empty() {
            // Without this, a process that loads code and launches none would pile up changes.
            self.names.advance(overdue_ns, out);
        }
        if !self.is_listing {
            self.request_list(now_ns);
        }
    }

    fn request_list(&mut self, now_ns: u64) {
        let is_needed = std::mem::take(&mut self.needs_list);
        let request = if self.is_hooked {
            let known = self.names.bases().filter(|_| !self.needs_refresh);
            (is_needed || self.needs_refresh).then(|| CodeRequest::Others(known.collect()))
        } else {
            let is_needed = is_needed || !self.loads.has_list && !self.lookups.is_empty();
            self.loads.request(is_needed, now_ns).map(CodeRequest::Changes)
        };
        if request.is_some() {
            (self.is_listing, self.loads_since_list) = (true, 0);
        }
        self.requests.extend(request);
    }

    /// Whether a list that has been read waits for a poll.
    pub fn awaits_poll(&self) -> bool {
        self.loads.awaits_poll()
    }

    /// Whether further polls could name packets that wait.
    pub fn needs_polls(&self) -> bool {
        !self.is_hooked && !self.lookups.is_empty()
    }

    /// Whether any answer or name is awaited.
    pub fn is_busy(&self) -> bool {
        let is_idle = self.unread.is_empty() && self.lookups.is_empty() && self.mangled.is_empty();
        !is_idle || self.is_listing && !self.is_answer_stale
    }

    pub fn finish(&mut self, out: &mut Vec<Record>) {
        self.names.finish(out);
    }
}
