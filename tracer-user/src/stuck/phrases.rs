//! The parts of a verdict's sentences: an operation, a rank's trouble, the ranks that are missing.

use hsatrace_trace::text::{self, counted, short_names, word};

use super::{
    Cause, Observation, State,
    chain::Place,
    words::{NAME_WIDTH, ranges},
};

pub fn not_seen(missing: &[u32]) -> String {
    let (ranks, was, it) =
        if missing.len() == 1 { ("Rank", "was", "it has") } else { ("Ranks", "were", "they have") };
    let missing = ranges(missing.iter().copied());
    format!(
        "{ranks} {missing} {was} not seen on a GPU: {it} died, or must be added with -p or --merge."
    )
}

/// What tells one operation or call from another.
pub fn label(place: Place) -> (Option<u64>, String) {
    (place.communicator(), phrase(place))
}

/// `all-reduce #418 (4 MiB)`.
pub fn phrase(place: Place) -> String {
    let pending = match place {
        Place::Operation(_, pending) => pending,
        Place::Call(name) => return name.to_owned(),
    };
    let kind = pending.operation.map_or("collective".into(), |kind| word(kind).replace('_', "-"));
    let size = pending.bytes.map(|bytes| format!(" ({})", exactly(bytes))).unwrap_or_default();
    match pending.number {
        Some(number) => format!("{kind} #{number}{size}"),
        None => format!("the {kind}{size}"),
    }
}

/// Two sizes that differ must not read alike.
fn exactly(bytes: u64) -> String {
    match [("GiB", 30), ("MiB", 20), ("KiB", 10)]
        .into_iter()
        .find(|it| bytes > 0 && bytes.trailing_zeros() >= it.1)
    {
        Some((unit, shift)) => format!("{} {unit}", text::count(bytes >> shift)),
        None => counted(bytes, "byte", "bytes"),
    }
}

/// What holds up a process that waits for no other, unless that is its own code on the host.
pub fn reason(seen: &Observation, is_one: bool) -> Option<String> {
    let (it_is, it_has, its) =
        if is_one { ("it is", "it has", "its") } else { ("they are", "they have", "their") };
    let hung = seen.hung_queue();
    let kernel = hung.and_then(|queue| queue.oldest.as_ref()?.launch());
    Some(match (kernel, seen.cause()) {
        _ if seen.is_stopped() => format!("{it_is} stopped"),
        (Some(kernel), _) => {
            let name = &short_names(&[kernel.name()], NAME_WIDTH)[0];
            let gpu =
                hung?.gpu_id.filter(|_| is_one && seen.queues.iter().any(|it| it.gpu_progressing));
            format!(
                "{its} kernel {name} has not ended{}",
                gpu.map(|id| format!(" on GPU {id}")).unwrap_or_default()
            )
        }
        (_, Some(Cause::Call)) => format!("{it_is} still in {}", seen.stays_in()?),
        (_, Some(Cause::Barrier)) => format!("{its} GPU waits at a barrier"),
        (_, Some(Cause::Unpublished)) => format!("{it_has} reserved a slot and not published it"),
        _ if seen.state == State::Waiting => format!("{its} queue has not advanced"),
        _ if seen.state == State::Progressing => format!("{it_is} still running kernels"),
        _ => return None,
    })
}
