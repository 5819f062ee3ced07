//! The trace's extent in time, and the part of it that was asked for.

/// A part of a trace, in nanoseconds from its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selection {
    /// Where the part starts.
    pub from_ns: Option<u64>,
    /// Where it ends.
    pub to_ns: Option<u64>,
}

#[derive(Default)]
pub struct Clock {
    selection: Selection,
    origin: Option<u64>,
    /// The selection, on the trace's clock.
    from: u64,
    to: u64,
    pub latest: u64,
}

impl Clock {
    pub fn new(selection: Selection) -> Self {
        Self { selection, ..Self::default() }
    }

    /// Only the first call counts. If the `session` record was lost, any time will do.
    #[inline]
    pub fn start(&mut self, time: u64) {
        if self.origin.is_none() {
            let Selection { from_ns, to_ns } = self.selection;
            self.origin = Some(time);
            self.from = from_ns.map_or(0, |from| time.saturating_add(from));
            self.to = to_ns.map_or(u64::MAX, |to| time.saturating_add(to)).max(self.from);
            self.latest = time;
        }
    }

    #[inline]
    pub fn saw(&mut self, time: u64) {
        self.start(time);
        self.latest = self.latest.max(time);
    }

    /// Notes an interval, and gives the selected part of it.
    #[inline]
    pub fn clip(&mut self, start: u64, end: u64) -> Option<(u64, u64)> {
        self.start(start);
        self.saw(end.max(start));
        self.selected(start, end)
    }

    /// Notes an instant, and gives whether it is selected.
    pub fn at(&mut self, time: u64) -> bool {
        self.clip(time, time).is_some()
    }

    pub fn is_before_start(&self, time: u64) -> bool {
        self.origin.is_some_and(|origin| time < origin)
    }

    pub fn is_before_selection(&self, time: u64) -> bool {
        self.is_before_start(time) || time < self.from
    }

    #[inline]
    pub fn selected(&self, start: u64, end: u64) -> Option<(u64, u64)> {
        let is_in =
            self.origin.is_none() || start < self.to && (start >= self.from || end > self.from);
        is_in.then(|| (start.max(self.from), end.min(self.to).max(start).max(self.from)))
    }

    /// The part that was asked for, if it is not the whole, from the trace's start.
    pub fn window(&self) -> Option<(u64, u64)> {
        let (Selection { from_ns, to_ns }, (start, end)) = (self.selection, self.extent());
        from_ns.or(to_ns).map(|_| (self.offset(start), self.offset(end)))
    }

    pub fn is_past_selection(&self, time: u64) -> bool {
        self.origin.is_some() && time >= self.to
    }

    /// The time since the trace began.
    pub fn offset(&self, time: u64) -> u64 {
        time.saturating_sub(self.origin.unwrap_or(time))
    }

    /// The selected part of the trace.
    pub fn extent(&self) -> (u64, u64) {
        self.span(self.origin.unwrap_or(0), self.latest)
    }

    /// `first..last`, but with each end of the selection where one was given.
    pub fn span(&self, first: u64, last: u64) -> (u64, u64) {
        let start = self.selection.from_ns.map_or(first, |_| self.from);
        let end = self.selection.to_ns.map_or(last, |_| self.to.min(self.latest));
        (start, end.max(start))
    }
}
