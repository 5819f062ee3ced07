//! rocprofv3's flags, which people type from habit.

use std::{collections::BTreeSet, time::Duration};

use clap::{Arg, ArgAction, ArgMatches, Command, builder::BoolishValueParser};

use crate::{
    InProcess,
    Trace::{self, *},
};

const HEADING: &str = "As in rocprofv3";

/// A flag, its letter, its other names, and what it stands for. Later rows override earlier ones.
type Switch = (&'static str, Option<char>, &'static [&'static str], &'static [Trace]);
const SWITCHES: [Switch; 9] = [
    ("sys-trace", Some('s'), &[], &[Dispatch, Hsa, Hip, Marker, Rccl, Memory]),
    ("runtime-trace", Some('r'), &[], &[Dispatch, Hip, Marker, Rccl, Memory]),
    ("hip-trace", None, &["hip-runtime-trace"], &[Hip]),
    ("hsa-trace", None, &["hsa-core-trace", "hsa-amd-trace"], &[Hsa]),
    ("kernel-trace", None, &[], &[Dispatch]),
    ("marker-trace", None, &[], &[Marker]),
    ("rccl-trace", None, &[], &[Rccl]),
    ("kfd-trace", None, &[], &[Kfd]),
    ("memory-copy-trace", None, &["memory-allocation-trace", "scratch-memory-trace"], &[Memory]),
];

const REFUSED: [(&str, Option<char>, InProcess); 10] = [
    ("pmc", None, InProcess::Counters),
    ("input", Some('i'), InProcess::Counters),
    ("list-avail", Some('L'), InProcess::Counters),
    ("extra-counters", Some('E'), InProcess::Counters),
    ("att", None, InProcess::ThreadTrace),
    ("advanced-thread-trace", None, InProcess::ThreadTrace),
    ("pc-sampling-beta-enabled", None, InProcess::PcSampling),
    ("pc-sampling-method", None, InProcess::PcSampling),
    ("pc-sampling-unit", None, InProcess::PcSampling),
    ("pc-sampling-interval", None, InProcess::PcSampling),
];

#[derive(Default)]
pub struct Flags {
    switches: Vec<(&'static [Trace], bool)>,
    pub duration: Option<Duration>,
    /// The first flag that only rocprofv3 can serve.
    pub refused: Option<(&'static str, InProcess)>,
}

impl Flags {
    /// Adds to what `--trace` lists. With neither, everything is traced.
    pub fn apply(&self, listed: BTreeSet<Trace>) -> BTreeSet<Trace> {
        let has_choice = !listed.is_empty() || self.switches.iter().any(|switch| switch.1);
        let mut trace = if has_choice { listed } else { Trace::ALL.into() };
        for &(traces, is_on) in &self.switches {
            if is_on { trace.extend(traces) } else { trace.retain(|trace| !traces.contains(trace)) }
        }
        trace
    }
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str| Arg::new(name).long(name);
        let switches = SWITCHES.map(|(name, letter, aliases, traces)| {
            let words: Vec<_> = traces.iter().map(Trace::to_string).collect();
            flag(name)
                .short(letter)
                .aliases(aliases)
                .overrides_with(name)
                .num_args(0..=1)
                .default_missing_value("true")
                .value_parser(BoolishValueParser::new())
                .value_name("BOOL")
                .hide_possible_values(true)
                .help(format!("--trace {}", words.join(",")))
                .help_heading(HEADING)
        });
        let refused = REFUSED.map(|(name, letter, _)| {
            flag(name).short(letter).num_args(0..).action(ArgAction::Append).hide(true)
        });
        let duration = flag("attach-duration-msec").value_parser(clap::value_parser!(u64));
        command.args(switches).args(refused).arg(duration.conflicts_with("duration").hide(true))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let switches = SWITCHES.iter().filter_map(|it| Some((it.3, *matches.get_one(it.0)?)));
        let duration = matches.get_one("attach-duration-msec").copied().map(Duration::from_millis);
        let refused = REFUSED.iter().find(|flag| matches.contains_id(flag.0));
        let refused = refused.map(|&(name, _, feature)| (name, feature));
        Ok(Self { switches: switches.collect(), duration, refused })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
