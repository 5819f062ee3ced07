//! The lines that a process's launching threads were in while one of its GPUs was idle.

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Default)]
pub struct IdleTime {
    pub ns: f64,
    /// The part in the time for which the process is judged.
    pub usual_ns: f64,
    /// The parts between two kernels: in stalls, and in shorter gaps.
    pub stalled_ns: f64,
    pub brief_ns: f64,
}

impl IdleTime {
    pub fn add(&mut self, other: Self) {
        self.ns += other.ns;
        self.usual_ns += other.usual_ns;
        self.stalled_ns += other.stalled_ns;
        self.brief_ns += other.brief_ns;
    }
}

/// A line is a place among the frames, or `None` for a stack that has none.
#[derive(Default)]
pub struct IdleLines {
    pub all: FxHashMap<Option<u32>, IdleTime>,
    /// The part since the GPU last had work.
    recent: FxHashMap<Option<u32>, f64>,
}

impl IdleLines {
    pub fn add(&mut self, line: Option<u32>, ns: f64, is_usual: bool) {
        let time = self.all.entry(line).or_default();
        time.ns += ns;
        time.usual_ns += if is_usual { ns } else { 0.0 };
        *self.recent.entry(line).or_default() += ns;
    }

    /// The GPU has work again. Gives the line that most of the gap was spent in, if there is one.
    /// `is_stall` gives `None` for a gap that is not counted.
    #[inline]
    pub fn end_gap(&mut self, is_stall: impl FnOnce() -> Option<bool>) -> Option<u32> {
        if self.recent.is_empty() {
            return None;
        }
        let is_stall = is_stall();
        let (whole_ns, mut most): (f64, _) = (self.recent.values().sum(), None);
        for (line, ns) in std::mem::take(&mut self.recent) {
            let time = self.all.entry(line).or_default();
            match is_stall {
                Some(true) => time.stalled_ns += ns,
                Some(false) => time.brief_ns += ns,
                None => {}
            }
            most = most.or(line.filter(|_| ns > whole_ns / 2.0));
        }
        most
    }
}
