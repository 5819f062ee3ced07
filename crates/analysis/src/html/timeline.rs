//! Turns records into spans.

use std::mem;

use hsatrace_trace::{
    Call, Coverage, Dispatch, Function, IdleSample, LaunchSample, Loss, Marker, MemoryCopy, Owner,
    Packet, Record, State, Timing,
    gaps::GapTally,
    text::{count, word},
};

use super::{
    lanes::{Detail, File, Group, Kind, Lane, Legend, Look, Queue},
    spans::{FOR_EVER, Span, Spans},
};
use crate::{
    Selection,
    collect::{clock::Clock, context::kept},
    registry::AddressCache,
};

/// A span's times on the trace's clock, and what they mean.
type When = (u64, u64, Look);

#[derive(Default)]
pub struct Timeline {
    legend: Legend,
    spans: Spans,
    functions: AddressCache<Function>,
    clock: Clock,
    gaps: GapTally,
    /// Whether the file has sampled launches, which are tied to their packets by index.
    is_profile: bool,
}

impl Timeline {
    pub fn begin_file(&mut self, name: &str, selection: Selection) {
        self.end_file();
        self.clock = Clock::new(selection);
        self.legend.files.push(File { name: name.into(), ..File::default() });
    }

    pub fn finish(mut self) -> (Legend, Spans) {
        self.end_file();
        self.spans.finish();
        (self.legend.spans, self.legend.grain_ns) = (self.spans.len(), self.spans.grain_ns);
        (self.legend, self.spans)
    }

    fn end_file(&mut self) {
        for gap in mem::take(&mut self.gaps).open_gaps() {
            self.not_watched(gap, self.clock.latest);
        }
        let (start, end) = self.clock.extent();
        let extent = (self.offset(start), self.offset(end));
        self.legend.files.last_mut().into_iter().for_each(|file| file.extent = extent);
    }

    pub fn call(&mut self, call: &Call, path: Option<u32>) {
        let failure = call.result.filter(|_| call.failed());
        let when = match (call.end_ns, call.state) {
            (Some(end), _) if failure.is_some() => (call.start_ns, end, Look::Failed),
            (Some(end), _) => (call.start_ns, end, Look::Measured),
            (None, State::Unfinished) => (call.start_ns, u64::MAX, Look::Open),
            (None, _) => (call.start_ns, call.start_ns, Look::Instant),
        };
        let new = || Some(self.legend.names.id(&call.function.name) as usize);
        let name = self.functions.id(&call.function, new).unwrap_or(0) as u32;
        let detail =
            self.detail(failure.map(|status| Detail::Status(call.function.domain, status)));
        let (link, path) = (link(Some(call.correlation)), numbered(path));
        let span = Span { name, detail, link, path, ..Span::default() };
        self.add(Some(call.owner), Kind::Call, call.tid.into(), Some(when), span);
    }

    pub fn launch(&mut self, sample: &LaunchSample, path: Option<u32>) {
        let (link, path) = (packet_link(sample.queue, sample.index), numbered(path));
        let span = Span { link, path, ..self.named("sampled launch", None) };
        let when = (sample.time_ns, sample.time_ns, Look::Instant);
        self.add(Some(sample.owner), Kind::Call, sample.tid.into(), Some(when), span);
    }

    pub fn idle(&mut self, sample: &IdleSample, line: &str, path: Option<u32>) {
        let span = Span { path: numbered(path), ..self.named(line, None) };
        let when = (sample.start_ns, sample.end_ns, Look::Sampled);
        self.add(Some(sample.owner), Kind::Idle, sample.tid.into(), Some(when), span);
    }

    pub fn dispatch(&mut self, dispatch: &Dispatch, kernel: Option<usize>) {
        let shape = dispatch.grid.zip(dispatch.workgroup);
        let detail = self.detail(shape.map(|(grid, group)| Detail::Shape(grid, group)));
        let name = kernel.map_or(0, |id| id as u32 + 1);
        self.packet(&dispatch.packet, Kind::Kernel, Span { name, detail, ..Span::default() })
    }

    pub fn take(&mut self, record: &Record) {
        match record {
            Record::Barrier(barrier) => {
                let span = self.named("barrier", None);
                self.packet(&barrier.packet, Kind::Barrier, span);
            }
            Record::QueueSample(run) => {
                let Some(index) = run.index.filter(|_| run.samples > 0) else {
                    return self.clock.saw(run.end_ns);
                };
                let span = Span { index: index as u32, ..self.named("work pending", None) };
                let when = (run.start_ns, run.end_ns, Look::Sampled);
                self.add(Some(run.owner), Kind::Sample, run.queue, Some(when), span);
            }
            Record::Marker(marker) => self.marker(marker),
            Record::Copy(copy) => self.copy(copy),
            Record::Loss(loss) => self.loss(loss),
            Record::Coverage(change) => self.coverage(change),
            Record::GpuEvent(event) => {
                let name = format!("{} on GPU {}", event.event, event.gpu_id);
                self.event(event.owner, event.time_ns, &name);
            }
            Record::Exit(exit) => {
                let signal = exit.signal.map(|signal| format!("killed by signal {signal}"));
                self.event(Some(exit.owner), exit.time_ns, &signal.unwrap_or(word(exit.reason)));
                for gap in self.gaps.end_process(exit.owner) {
                    self.not_watched(gap, exit.time_ns);
                }
                if let Some(group) = self.group(Some(exit.owner)) {
                    self.legend.groups[group].exit_ns = Some(self.offset(exit.time_ns));
                }
            }
            Record::End(end) => self.clock.saw(end.time_ns),
            Record::Clock(pair) => self.clock.saw(pair.time_ns),
            Record::Memory(memory) => self.clock.saw(memory.time_ns),
            other => drop(self.label(other)),
        }
    }

    fn label(&mut self, record: &Record) -> Option<()> {
        match record {
            Record::Session(session) => {
                self.clock.start(session.start_ns);
                self.is_profile = session.options.get("profile") == Some(&true.into());
                let file = self.legend.files.last_mut()?;
                file.host = session.host.as_deref().map(kept);
                file.start_time = session.start_time.as_deref().map(kept);
            }
            Record::Process(process) => {
                let group = self.group(Some(process.owner))?;
                let path =
                    process.label.as_ref().or(process.command.first()).or(process.exe.as_ref());
                let group = &mut self.legend.groups[group];
                group.rank = process.rank;
                group.program = path.and_then(|path| path.rsplit('/').next()).map(kept);
            }
            Record::Thread(thread) => {
                let key = (self.group(Some(thread.owner))?, thread.tid);
                let row = self.legend.threads.row(&key, || (key.0, key.1, None))?;
                row.2 = thread.name.as_deref().map(kept);
            }
            Record::Queue(queue) => drop(self.queue(queue.owner, queue.queue, queue.gpu_id)?),
            _ => {}
        }
        Some(())
    }

    /// A bounded packet is drawn from the end of the one before it. Those that retired together
    /// share one slice, which is never divided.
    fn packet(&mut self, packet: &Packet, kind: Kind, mut span: Span) {
        let mut when = gpu_time(packet.timing, packet.submit_ns, packet.start_ns, packet.end_ns);
        if let Some((start, end, look @ (Look::Measured | Look::Bounded))) = &mut when
            && let Some(Queue { last, .. }) = self.queue(packet.owner, packet.queue, packet.gpu_id)
        {
            if *look == Look::Bounded && last.1 <= *end {
                let drawn = if last.1 == *end { last.0 } else { last.1 }.max(*start);
                span.lead = (drawn - *start).min(FOR_EVER);
                *start = drawn;
            }
            *last = (*start, *end);
        }
        let by_index = self.is_profile.then(|| packet_link(packet.queue, packet.index));
        (span.link, span.index) =
            (by_index.unwrap_or(link(packet.correlation)), packet.index as u32);
        self.add(Some(packet.owner), kind, packet.queue, when, span)
    }

    fn marker(&mut self, marker: &Marker) {
        let when = match (marker.start_ns, marker.end_ns) {
            (Some(start), Some(end)) if start == end => Some((start, end, Look::Instant)),
            (Some(start), Some(end)) => Some((start, end, Look::Measured)),
            (Some(start), None) => Some((start, u64::MAX, Look::Open)),
            (None, end) => end.map(|end| (0, end, Look::Open)),
        };
        let name = self.legend.markers.id(marker.text.as_deref().map_or("[no text]", |text| text));
        let span = Span { name, ..Span::default() };
        self.add(Some(marker.owner), Kind::Marker, marker.tid.into(), when, span);
    }

    fn copy(&mut self, copy: &MemoryCopy) {
        let name = copy.direction.map_or("copy".into(), word);
        let span = self.named(&name, copy.bytes.map(Detail::Bytes));
        let when = gpu_time(copy.timing, copy.submit_ns, copy.start_ns, copy.end_ns);
        self.add(
            Some(copy.owner),
            Kind::Copy,
            0,
            when,
            Span { link: link(copy.correlation), ..span },
        );
    }

    fn loss(&mut self, loss: &Loss) {
        let number = loss.count.map_or("an unknown number".into(), count);
        let detail = Detail::Text(kept(&format!("{number}: {}", loss.cause)));
        let span = self.named(&format!("lost: {}", loss.what), Some(detail));
        // A loss without times happened about where it stands in the file.
        let start = loss.start_ns.or(loss.end_ns).unwrap_or(self.clock.latest);
        let when = (start, loss.end_ns.unwrap_or(start), Look::Bounded);
        self.add(loss.owner, Kind::Lost, 0, Some(when), span);
    }

    fn coverage(&mut self, change: &Coverage) {
        let (what, cause) = (kept(&change.what), kept(&change.cause));
        if let Some(gap) = self.gaps.add_coverage(Coverage { what, cause, ..*change }) {
            self.not_watched(gap, change.time_ns);
        }
    }

    fn not_watched(&mut self, gap: Coverage, until: u64) {
        let name = format!("not watched: {}", gap.what);
        let span = self.named(&name, Some(Detail::Text(gap.cause)));
        self.add(gap.owner, Kind::Unwatched, 0, Some((gap.time_ns, until, Look::Measured)), span);
    }

    fn event(&mut self, owner: Option<Owner>, time: u64, name: &str) {
        let span = self.named(name, None);
        self.add(owner, Kind::Event, 0, Some((time, time, Look::Instant)), span);
    }

    /// One with no time counts as not drawn if the present is selected.
    #[inline]
    fn add(&mut self, owner: Option<Owner>, kind: Kind, id: u64, when: Option<When>, span: Span) {
        let (start, end, look) =
            when.unwrap_or((self.clock.latest, self.clock.latest, Look::Instant));
        // The report's extent is that of what was seen to happen.
        if when.is_some() && !matches!(kind, Kind::Lost | Kind::Unwatched) {
            self.clock.saw(if end == u64::MAX { start } else { end });
        }
        if self.clock.selected(start, end).is_none() {
            return;
        }
        let lane = when.and(self.group(owner)).map(|group| Lane { group, kind, id, look });
        match lane.and_then(|lane| self.legend.lanes.id(&lane, || lane)) {
            Some(lane) => {
                let (start, end) = (self.offset(start), self.offset(end.max(start)));
                self.spans.push(Span { start, end, lane: lane as u32, ..span });
            }
            None => self.legend.not_drawn += 1,
        }
    }

    fn offset(&self, time: u64) -> u64 {
        self.clock.offset(time).min(FOR_EVER)
    }

    fn group(&mut self, owner: Option<Owner>) -> Option<usize> {
        let file = self.legend.files.len().checked_sub(1)?;
        let new = || Group { file, pid: owner.map(|owner| owner.pid), ..Group::default() };
        self.legend.groups.id(&(file, owner), new)
    }

    fn queue(&mut self, owner: Owner, id: u64, gpu_id: Option<u32>) -> Option<&mut Queue> {
        let group = self.group(Some(owner))?;
        let queue =
            self.legend.queues.row(&(group, id), || Queue { group, id, ..Queue::default() })?;
        queue.gpu_id = queue.gpu_id.or(gpu_id);
        Some(queue)
    }

    fn named(&mut self, name: &str, detail: Option<Detail>) -> Span {
        Span { name: self.legend.names.id(name), detail: self.detail(detail), ..Span::default() }
    }

    fn detail(&mut self, detail: Option<Detail>) -> u32 {
        let id = detail.and_then(|detail| self.legend.details.id(&detail, || detail.text()));
        id.map_or(0, |id| id as u32 + 1)
    }
}

fn gpu_time(
    timing: Timing,
    submit: Option<u64>,
    start: Option<u64>,
    end: Option<u64>,
) -> Option<When> {
    match (timing, start.or(submit).zip(end)) {
        (Timing::Measured, Some((start, end))) => Some((start, end, Look::Measured)),
        (Timing::Bounded, Some((start, end))) => Some((start, end, Look::Bounded)),
        _ => submit.or(end).map(|time| (time, time, Look::Instant)),
    }
}

/// A correlation that fits a JavaScript number. The modulus is prime, so high bits still count.
fn link(correlation: Option<u64>) -> u64 {
    correlation.map_or(0, |id| id % ((1 << 48) - 59) + 1)
}

fn packet_link(queue: u64, index: u64) -> u64 {
    link(Some(index.wrapping_add(queue << 40)))
}

fn numbered(path: Option<u32>) -> u32 {
    path.map_or(0, |path| path + 1)
}
