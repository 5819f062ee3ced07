//! The collectives of each rank, matched across the ranks of a communicator.

mod align;
mod member;

use std::collections::BTreeMap;

use align::Alignment;
pub use member::{Arrival, Call, Member};

/// Without a communicator's id, ranks work together if this share of their kernels is common.
const ALIKE: f64 = 0.5;
/// And if those that only one of them runs take less than this share of its time.
const OWN: f32 = 0.25;
/// And if neither's collectives come this many times as often as the other's.
const OTHER_PACE: f64 = 1.5;

/// Ranks that call the same collectives.
pub struct Group<'a> {
    pub members: Vec<&'a Member>,
    /// For each, against the one with the most collectives.
    alignments: Vec<Alignment>,
    length: usize,
}

/// A member's part in one collective.
#[derive(Clone, Copy)]
pub struct Attendance<'a> {
    /// Its place in the group.
    pub member: usize,
    pub arrival: &'a Arrival,
    /// The member's collective before this.
    pub previous: Option<&'a Arrival>,
    /// Whether it is known to be this collective, and does not only look so.
    pub is_certain: bool,
}

impl<'a> Group<'a> {
    pub fn all(members: &'a [Member]) -> Vec<Self> {
        let mut communicators = BTreeMap::<_, Vec<Vec<&Member>>>::new();
        for member in members {
            let key = (&member.job, &member.communicator, member.size, member.has_calls());
            let roles = communicators.entry(key).or_default();
            let fits = |role: &&mut Vec<&Member>| {
                member.communicator.is_some() || have_one_role(role[0], member)
            };
            match roles.iter_mut().find(fits) {
                Some(role) => role.push(member),
                None => roles.push(vec![member]),
            }
        }
        communicators.into_values().flatten().filter(|it| it.len() > 1).map(Self::new).collect()
    }

    fn new(members: Vec<&'a Member>) -> Self {
        let longest =
            members.iter().rev().copied().max_by_key(|it| it.arrivals.len()).unwrap_or(members[0]);
        let align = |member: &&Member| {
            let is_one_clock = member.host.is_some() && member.host == longest.host;
            Alignment::of(&longest.arrivals, &member.arrivals, is_one_clock)
        };
        let alignments = members.iter().map(align).collect();
        Self { alignments, length: longest.arrivals.len(), members }
    }

    /// Each collective in order, as the members that have it saw it.
    pub fn collectives(&self) -> impl Iterator<Item = Vec<Attendance<'a>>> {
        let attendance = |place: usize, member: usize| {
            let (Alignment { shift, is_certain }, list) =
                (self.alignments[member], &self.members[member].arrivals);
            let place = place.checked_add_signed(shift)?;
            Some(Attendance {
                member,
                arrival: list.get(place)?,
                previous: list[..place].last(),
                is_certain,
            })
        };
        (0..self.length).map(move |place| {
            (0..self.members.len()).filter_map(|it| attendance(place, it)).collect()
        })
    }
}

/// The stages of a pipeline, or a server's prefill and decode workers, run other kernels or
/// communicate at another pace.
fn have_one_role(a: &Member, b: &Member) -> bool {
    let common = a.kernels.keys().filter(|kernel| b.kernels.contains_key(kernel)).count() as f64;
    let own = |a: &Member, b: &Member| -> f32 {
        a.kernels.iter().filter(|it| !b.kernels.contains_key(it.0)).map(|it| it.1).sum()
    };
    let paces = a.spacing_ns().zip(b.spacing_ns());
    common >= ALIKE * ((a.kernels.len() + b.kernels.len()) as f64 - common)
        && own(a, b).max(own(b, a)) < OWN
        && paces.is_none_or(|(a, b)| a.max(b) <= OTHER_PACE * a.min(b))
}
