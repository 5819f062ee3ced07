//! The kernel that headed a queue as its process failed, and the line that launched it.

use hsatrace_trace::{Frame, HeadState, LastLook, text::short_names};

use super::Evidence;
use crate::{
    collect::queues::Unfinished,
    words::{self, NAME_IN_SENTENCE},
};

/// The oldest packet of a queue that was never seen to end, unless that is a barrier.
pub fn unfinished(evidence: &Evidence, queue: usize) -> Option<LastLook> {
    let queues = &evidence.analysis.queues;
    let (of, names) = (&queues.queues[queue], &queues.kernels.names);
    let Unfinished { index, kernel, grid, workgroup, .. } = of.unfinished?;
    let (name, head) = (&names[kernel?], HeadState::Kernel);
    let (symbol, kernel) = (name.symbol.clone(), name.kernel.clone());
    let (queue, gpu_id) = (of.id, of.gpu_id);
    Some(LastLook {
        queue,
        gpu_id,
        index,
        head,
        symbol,
        kernel,
        grid,
        workgroup,
        ..Default::default()
    })
}

pub fn launcher<'a>(evidence: &Evidence<'a>, process: usize, look: &LastLook) -> Option<&'a Frame> {
    let queue = evidence.analysis.queues.queues.find(&(process, look.queue))?;
    let &(index, path) = evidence.analysis.shared.launches.heads.get(&queue)?;
    evidence.line(path.filter(|_| index == look.index))
}

/// Such as `gemm (grid 64×1×1, workgroup 64×1×1), launched in step (train.py:9)`.
pub fn described(evidence: &Evidence, process: usize, look: &LastLook) -> String {
    let mut text = match (look.head, &look.kernel) {
        (HeadState::Kernel, Some(name)) => short_names(&[name], 2 * NAME_IN_SENTENCE).concat(),
        (HeadState::Kernel, None) => "a kernel that could not be named".into(),
        _ => return format!("whatever queue {} was at, which could not be told", look.queue),
    };
    if let Some((grid, workgroup)) = look.grid.zip(look.workgroup) {
        text += &format!(" ({})", words::shape(grid, workgroup));
    }
    text.extend(
        launcher(evidence, process, look).map(|it| format!(", launched in {}", words::line(it))),
    );
    text
}
