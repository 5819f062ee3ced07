//! Why a GPU that has work is not computing: it communicates, copies, or does not start.

use hsatrace_trace::text::short_names;

use super::{Evidence, Finding, idle};
use crate::{
    profile::Profile,
    timeline::occupancy::{Activity, Gap, Longest, Occupancy},
    words::{NAME_IN_SENTENCE, if_sampled, share, time},
};

/// The shares of the time from which each is a finding.
const EXPOSED: f64 = 0.15;
const COPIES: f64 = 0.1;
const WAITS: f64 = 0.1;
const BRIEF_WAITS: f64 = 0.3;
/// Shorter waits are the GPU's own cost of starting a kernel.
const BRIEF_NS: u64 = 200_000;

/// One GPU, and the process that uses it most.
pub struct Gpu<'a> {
    pub evidence: &'a Evidence<'a>,
    pub occupancy: &'a Occupancy,
    pub lead: &'a Profile,
    pub process: usize,
}

pub fn all(evidence: &Evidence, profiles: &[Profile]) -> Vec<Finding> {
    let (timeline, mut findings) = (evidence.timeline, Vec::new());
    for gpu in &timeline.gpus {
        let (occupancy, lead) = (timeline.occupancy(gpu), &profiles[gpu.lead]);
        if occupancy.basis.is_some() && occupancy.whole.span_ns > 0.0 {
            let gpu =
                Gpu { evidence, occupancy, lead, process: timeline.workers[gpu.lead].process };
            let own = [gpu.exposed(), gpu.copies(), gpu.waits()].into_iter().flatten();
            findings.extend(
                own.chain(idle::all(&gpu)).map(|it| Finding { subject: lead.subject, ..it }),
            );
        }
    }
    findings
}

impl Gpu<'_> {
    /// Such as `69% of the steady steps (sampled), 32.1 ms of the mean step of 46.5 ms`.
    pub fn of_the_time(&self, ns: f64) -> String {
        let span_ns = self.occupancy.usual().span_ns;
        let (share, sampled) = (share(ns, span_ns), if_sampled(self.occupancy.basis));
        match self.lead.steps.filter(|pace| pace.steps > 1.0) {
            Some(pace) => {
                let (each, step) = (time(ns / pace.steps), time(span_ns / pace.steps));
                format!("{share} of the steady steps{sampled}, {each} of a mean step of {step}")
            }
            None => format!("{share} of the time{sampled}"),
        }
    }

    pub fn finding(&self, id: &'static str, ns: f64, text: String) -> Finding {
        let weight = ns / self.occupancy.usual().span_ns;
        Finding { id, text, cost_ns: Some(ns as u64), weight, ..Finding::default() }
    }

    /// The time in which this alone went on, if that is at least `least` of it all.
    fn only(&self, activity: Activity, least: f64) -> Option<f64> {
        let shares = self.occupancy.usual();
        Some(shares.only(activity)).filter(|&ns| ns >= least * shares.span_ns)
    }

    /// Its advice depends on the other ranks, and is added when those are known.
    fn exposed(&self) -> Option<Finding> {
        let (ns, collective) =
            (self.only(Activity::Communication, EXPOSED)?, self.lead.main_collective()?);
        let text = format!(
            "{} runs collectives with nothing beside them for {}; the largest is {}.",
            self.lead.subject.gpu(),
            self.of_the_time(ns),
            short_names(&[collective.shown()], NAME_IN_SENTENCE).concat(),
        );
        Some(Finding {
            symbol: collective.symbol.clone(),
            ..self.finding("exposed-communication", ns, text)
        })
    }

    fn copies(&self) -> Option<Finding> {
        let (ns, gap) = (self.only(Activity::Copy, COPIES)?, self.occupancy.longest_copy.gap);
        let text = format!(
            "{} runs copies and no kernel for {}. Keep the data on the GPU, or copy it ahead from \
             pinned memory on another stream.",
            self.lead.subject.gpu(),
            self.of_the_time(ns),
        );
        Some(self.at(gap, self.finding("exposed-copies", ns, text)))
    }

    fn waits(&self) -> Option<Finding> {
        let Longest { gap, kernel } = self.occupancy.longest_wait;
        let ns =
            self.only(Activity::Waiting, if gap.ns < BRIEF_NS { BRIEF_WAITS } else { WAITS })?;
        let advice = match gap.ns {
            ..BRIEF_NS => "No wait is long, so fuse the kernels, or give each more work.".into(),
            _ => format!(
                "{} waited {} at {}. Look for an event of another stream or GPU that it depends on, \
                 for work that is not in the trace, or for an eviction.",
                kernel.map_or("A barrier or a copy", |id| self.evidence.kernel(id)),
                time(gap.ns as f64),
                self.evidence.when(gap.start),
            ),
        };
        let (gpu, share) = (self.lead.subject.gpu(), self.of_the_time(ns));
        let text = format!("{gpu} has work queued and runs none for {share}. {advice}");
        let symbol =
            kernel.and_then(|id| self.evidence.analysis.queues.kernels.names[id].symbol.clone());
        Some(self.at(gap, Finding { symbol, ..self.finding("delayed-start", ns, text) }))
    }

    /// Points a finding at a gap, and at the call that was open in it.
    pub fn at(&self, gap: Gap, finding: Finding) -> Finding {
        let name = gap.blame.function.map(|id| self.evidence.function(id as usize).into());
        let moment = (gap.ns > 0).then(|| self.evidence.moment(gap.start, gap.ns));
        Finding { name, moment, ..finding }
    }
}
