//! Statistics, findings, diff and the HTML report of hsatrace. Not a stable interface.
//!
//! An [`Analysis`] takes one file's records. It keeps totals in memory (`collect`) and spills what
//! needs an order, which `timeline` sweeps at the end. That gives a [`Part`], and the parts of a
//! job give a [`Report`](report::Report). Times and sizes are summed as `f64`, which no file can
//! overflow.
//!
//! Each of these uses only those before it: `flame`, `failure`, `rows`, `collect`, `timeline`, `attribution`,
//! `evidence`, `profile`, `ranks`, `findings`, `report`, `part`, and then `diff`, `estimates` and `html`.

#[doc(hidden)]
pub mod activity;
mod attribution;
mod collect;
mod communication;
pub mod diff;
mod estimates;
mod evidence;
pub mod failure;
mod findings;
pub mod flame;
pub mod frames;
mod group;
pub mod html;
mod operation;
pub mod operators;
mod part;
mod profile;
mod ranks;
mod registry;
pub mod report;
mod rows;
mod spill;
mod step_rules;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod synthetic;
mod tally;
mod timeline;
mod windows;
mod words;

pub use collect::{Analysis, Selection, kernels::UNNAMED};
pub use communication::is_communication;
pub use estimates::{Estimates, Estimator, KernelEstimate};
pub use evidence::Subject;
pub use findings::Finding;
pub use group::Group;
pub use operation::Operation;
pub use part::Part;
pub use step_rules::StepRules;
pub use tally::Basis;
pub use words::paragraph;
