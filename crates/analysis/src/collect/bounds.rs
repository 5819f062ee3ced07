//! What the windows of a kernel's dispatches say of its time.

/// How many of the shortest windows are kept. One alone may rest on a clock's error.
const SHORTEST: usize = 4;

/// The window of a dispatch without stamps.
#[derive(Clone, Copy)]
pub struct Window {
    pub site: usize,
    pub start_ns: u64,
    pub submit_ns: u64,
    pub end_ns: u64,
    /// The size of its grid.
    pub work_items: u64,
}

/// Upper bounds on the time of one kernel's dispatches.
pub struct Bounds {
    /// How many windows there were, and their sum.
    pub windows: u64,
    pub windows_ns: f64,
    /// The largest grid so far, and its shortest windows in order.
    work_items: u64,
    shortest: [u64; SHORTEST],
}

impl Default for Bounds {
    fn default() -> Self {
        Self { windows: 0, windows_ns: 0.0, work_items: 0, shortest: [u64::MAX; SHORTEST] }
    }
}

impl Bounds {
    #[inline]
    pub fn add(&mut self, Window { start_ns, submit_ns, end_ns, work_items, .. }: Window) {
        self.windows += 1;
        self.windows_ns += end_ns.saturating_sub(start_ns.max(submit_ns)) as f64;
        if work_items > self.work_items {
            (self.work_items, self.shortest) = (work_items, [u64::MAX; SHORTEST]);
        }
        let ns = end_ns.checked_sub(start_ns).unwrap_or(u64::MAX);
        if work_items == self.work_items && ns < self.shortest[SHORTEST - 1] {
            self.shortest[SHORTEST - 1] = ns;
            self.shortest.sort_unstable();
        }
    }

    /// A time in which the kernel has been seen to get through its largest grid.
    pub fn sufficient_ns(&self) -> f64 {
        self.shortest[SHORTEST - 1] as f64
    }
}
