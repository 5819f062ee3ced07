//! What a session gave, for the lines that close it.

use std::collections::BTreeMap;

use hsatrace_trace::{
    Record,
    text::{self, counted},
};

use crate::{catalog::Tier, correlate::Estimate};

const WARN_PERCENT: f64 = 5.0;

#[derive(Default)]
pub struct Tally {
    dispatches: u64,
    unnamed: u64,
    calls: u64,
    markers: u64,
    others: u64,
    span_ns: [u64; 2],
    /// By what was lost and why: how many, and whether there were more that could not be counted.
    losses: BTreeMap<(String, String), (u64, bool)>,
    has_gaps: bool,
    /// By `--max-overhead`.
    is_limited: bool,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, record: &Record) {
        match record {
            Record::Dispatch(dispatch) => {
                self.dispatches += 1;
                self.unnamed += u64::from(dispatch.kernel.is_none());
            }
            Record::Call(_) => self.calls += 1,
            Record::Marker(_) => self.markers += 1,
            Record::Barrier(_) | Record::Copy(_) | Record::Memory(_) | Record::GpuEvent(_) => {
                self.others += 1
            }
            Record::Session(session) => {
                self.span_ns[0] = session.start_ns;
                self.is_limited = session
                    .options
                    .get("max_overhead_percent")
                    .is_some_and(|limit| limit.is_number());
            }
            Record::End(end) => self.span_ns[1] = end.time_ns,
            Record::Coverage(coverage) => {
                self.has_gaps |= !coverage.covered && coverage.what != "gpu_event"
            }
            Record::Loss(loss) => {
                let (count, has_more) =
                    self.losses.entry((loss.what.clone(), loss.cause.clone())).or_default();
                (*count, *has_more) = (
                    count.saturating_add(loss.count.unwrap_or(0)),
                    *has_more || loss.count.is_none(),
                );
            }
            _ => {}
        }
    }

    /// Such as `1,000 dispatches and 12 calls in 2.01 s`.
    pub fn totals(&self) -> String {
        let span = text::duration(self.span_ns[1].saturating_sub(self.span_ns[0]));
        if self.dispatches + self.calls + self.markers + self.others == 0 {
            return format!("no events in {span}: the target was idle, or used no ROCm");
        }
        let mut dispatches = counted(self.dispatches, "dispatch", "dispatches");
        if self.unnamed > 0 {
            dispatches += &format!(" ({} with no name)", text::count(self.unnamed));
        }
        let markers = if self.markers > 0 {
            format!(", {}", counted(self.markers, "marker", "markers"))
        } else {
            String::new()
        };
        format!("{dispatches}{markers} and {} in {span}", counted(self.calls, "call", "calls"))
    }

    /// Says what the probes cost, and what is missing.
    pub fn close(&self, estimate: Option<Estimate>) {
        let overhead = |percent: f64| {
            format!("estimated overhead: {percent:.1}% of the busiest thread's time")
        };
        match estimate {
            Some(estimate) if self.is_limited => {
                log::info!("{}, while that was probed", overhead(estimate.percent))
            }
            Some(Estimate { percent, most_expensive }) if percent > WARN_PERCENT => {
                let remedy = match most_expensive {
                    Tier::Doorbells => "use --no-probes",
                    Tier::Launches => "use --trace dispatch",
                    Tier::OtherCalls => "narrow --calls or --trace",
                    Tier::Ioctls => "leave kfd and memory out of --trace",
                    Tier::HotCalls => "leave out --hot and the hot functions",
                };
                log::warn!(
                    "{}, mostly for {}; to lower it, {remedy}, or set --max-overhead",
                    overhead(percent),
                    most_expensive.name()
                );
            }
            Some(estimate) => log::info!("{}", overhead(estimate.percent)),
            None => log::info!("estimated overhead: none, since no probe was hit"),
        }
        for ((what, cause), &(count, has_more)) in &self.losses {
            match (count, has_more) {
                (0, _) => log::warn!("an unknown number of {what} records may be missing: {cause}"),
                (_, false) => log::warn!("lost {} {what} records: {cause}", text::count(count)),
                (_, true) => {
                    log::warn!("lost at least {} {what} records: {cause}", text::count(count))
                }
            }
        }
        if self.has_gaps {
            log::info!(
                "some things were not watched the whole time; the coverage records say which"
            );
        }
    }
}
