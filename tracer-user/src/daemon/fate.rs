//! Whether a process's end is an incident, and of which kind. No I/O.

use hsatrace_analysis::{
    failure::{self, Outcome, Progress, Vram},
    frames,
};
use hsatrace_trace::{
    Death, Exit, HeadState, Incident, Record,
    gaps::CoverageKind,
    text::{bytes, cut},
};

const MAX_KERNEL_CHARS: usize = 1000;
const MAX_LINE_CHARS: usize = 160;

/// What one process's records say of how it will end.
#[derive(Default)]
pub struct Fate {
    /// Whether a GPU has faulted, with that GPU if it is known.
    fault: Option<Option<u32>>,
    /// The time and size of its last failed allocation.
    shortage: Option<(u64, Option<u64>)>,
    progress: Progress,
    has_calls: bool,
    has_lost_probes: bool,
    /// Whether its end has been judged.
    pub is_told: bool,
}

pub fn kernel_text(name: &str) -> String {
    cut(name, MAX_KERNEL_CHARS)
}

pub fn line_text(frame: &hsatrace_trace::Frame) -> String {
    frames::brief(frame, MAX_LINE_CHARS)
}

impl Fate {
    #[inline]
    pub fn add(&mut self, record: &Record) {
        match record {
            Record::Dispatch(it) => self.progress.launched(it.packet.submit_ns),
            Record::Memory(memory) => self.progress.add(memory),
            Record::Coverage(it) if CoverageKind::of(it) == CoverageKind::Memory => {
                self.has_lost_probes = !it.covered
            }
            Record::Call(call) if failure::is_out_of_memory(call) => {
                self.shortage =
                    Some((call.end_ns.unwrap_or(call.start_ns), failure::asked_bytes(call)))
            }
            Record::Call(_) => self.has_calls = true,
            Record::GpuFault(it) => self.fault = Some(self.fault.flatten().or(it.gpu_id)),
            Record::GpuEvent(it) if it.event == "fault" => self.fault = Some(Some(it.gpu_id)),
            _ => {}
        }
    }

    /// It lacks its wall-clock time and its user. A signal's `exit` may be yet to come.
    pub fn incident(&self, exit: &Exit, death: Option<&Death>, vram: &Vram) -> Option<Incident> {
        let Exit { owner, time_ns, signal, .. } = *exit;
        let has_work = death.is_some_and(|it| it.queues.iter().any(|look| look.pending > 0));
        let is_crash =
            signal.is_some_and(|it| failure::is_crash(it) || it == libc::SIGKILL && has_work);
        let shortage =
            self.shortage.filter(|it| self.progress.outcome(it.0, Some(exit)) == Outcome::Died);
        // Where calls are probed, a failed allocation would have been seen.
        let full = vram.nearly_full(exit).filter(|_| !self.has_calls || self.has_lost_probes);
        let (cause, why) = if death.is_some_and(|it| it.oom_killed == Some(true)) {
            ("out-of-memory", ", by Linux's out-of-memory killer".into())
        } else if self.fault.is_some() && failure::is_failure(exit) {
            ("fault", " after a GPU's memory fault".into())
        } else if let Some((_, size)) = shortage {
            let size = size.map_or("memory".into(), bytes);
            ("out-of-memory", format!(" after it could not allocate {size}"))
        } else if is_crash {
            ("crash", String::new())
        } else {
            (full.as_ref().filter(|_| signal.is_none()).map(|_| "low-memory")?, String::new())
        };
        let look = death.and_then(|death| match self.fault {
            Some(gpu_id) => match Vec::from_iter(failure::suspects(death, gpu_id))[..] {
                [only] if only.at_signal && only.head == HeadState::Kernel => Some(only),
                _ => None,
            },
            None => failure::running(death),
        });
        let kernel = look.and_then(|it| it.kernel.as_deref()).map(kernel_text);
        let is_sent = death.is_some_and(|it| it.from_outside == Some(true));
        let line_of = if cause == "fault" { failure::line_at_fault } else { failure::line };
        let line = death.and_then(line_of).map(line_text);
        let main = death.filter(|_| cause != "fault" && !is_sent).and_then(failure::main_line);
        let mut text = format!("pid {} {}{why}", owner.pid, failure::ending(exit));
        text.extend(is_sent.then_some(", sent from outside"));
        text.extend(line.iter().map(|line| format!(", in {line}")));
        text.extend(main.map(|it| format!(", with its main thread in {}", line_text(it))));
        text.extend(kernel.iter().map(|kernel| format!(", while {} ran", cut(kernel, 200))));
        text.extend(full.iter().map(|full| format!("; {full}")));
        let gpu_id =
            self.fault.flatten().or(look.and_then(|it| it.gpu_id)).or(full.map(|it| it.gpu_id));
        let (owner, cause) = (Some(owner), cause.into());
        Some(Incident { owner, time_ns, cause, gpu_id, text, kernel, line, ..Incident::default() })
    }
}
