//! Ranks that call different operations, or give different sizes, for one collective.

use hsatrace_trace::text::{bytes, count, counted};

use super::{Finding, MISMATCH};
use crate::{
    ranks::{Attendance, Call, Group},
    words::offset,
};

const MOST: usize = 4;

pub fn mismatches(groups: &[Group]) -> Vec<Finding> {
    // Ranks that only seem to share a communicator may rightly differ.
    let known = groups.iter().filter(|group| group.members[0].communicator.is_some());
    known.filter_map(mismatch).take(MOST).collect()
}

/// The first one. After it, the ranks' calls may be out of step.
fn mismatch(group: &Group) -> Option<Finding> {
    let mut collectives = group.collectives().map(|mut ranks| {
        ranks.retain(|rank| rank.is_certain);
        ranks
    });
    let ranks =
        collectives.find(|ranks| ranks.iter().any(|it| it.arrival.differs(ranks[0].arrival)))?;
    let like =
        |one: &Attendance| ranks.iter().filter(|it| !it.arrival.differs(one.arrival)).count();
    let usual = ranks.iter().rev().max_by_key(|rank| like(rank))?;
    let odd = ranks.iter().find(|rank| rank.arrival.differs(usual.arrival))?;
    let (member, (its, theirs)) =
        (group.members[odd.member], odd.arrival.call.as_ref().zip(usual.arrival.call.as_ref())?);
    let others = match like(usual) {
        1 => group.members[usual.member].subject.process().to_lowercase(),
        ranks => counted(ranks as u64, "rank", "other ranks"),
    };
    let when = odd.arrival.end_ns.wrapping_sub(member.origin_ns);
    let text = format!(
        "{} called {} where {others} called {}, at {} in communicator {}. The collective then hangs, \
         or gives wrong results. Look for a branch or a shape that depends on the rank or its data.",
        member.subject.process(),
        phrase(its, theirs),
        phrase(theirs, its),
        offset(when),
        member.communicator.as_ref()?,
    );
    Some(Finding {
        id: "collective-mismatch",
        text,
        name: Some(its.name.to_string()),
        subject: member.subject,
        moment: Some((when, 0)),
        weight: MISMATCH,
        ..Finding::default()
    })
}

/// Such as `ncclAllReduce of 4.0 MiB`, or with the exact size if `other` would read the same.
fn phrase(call: &Call, other: &Call) -> String {
    match call.bytes {
        Some(size) if other.bytes.is_some_and(|it| it != size && bytes(it) == bytes(size)) => {
            format!("{} of {} bytes", call.name, count(size))
        }
        Some(size) => format!("{} of {}", call.name, bytes(size)),
        None => call.name.to_string(),
    }
}
