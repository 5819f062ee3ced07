//! pprof's `Profile`, gzipped. The field numbers are those of its `profile.proto`.

use std::{io::Write, time::UNIX_EPOCH};

use flate2::{Compression, write::GzEncoder};
use hsatrace_analysis::flame::{self, CUT, IDLE, NO_STACK};
use hsatrace_trace::{FrameKind, text::printable};
use prost::Message;
use rustc_hash::FxHashMap;

use super::{Request, stacks};
use crate::error::Result;

const TYPES: [(&str, &str); 3] =
    [("gpu_time", "nanoseconds"), ("idle_time", "nanoseconds"), ("dispatches", "count")];

/// Each `i64` that names something is a place in `strings`.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "9")]
    time_ns: i64,
    #[prost(int64, tag = "10")]
    duration_ns: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
    #[prost(int64, repeated, tag = "13")]
    comments: Vec<i64>,
    #[prost(int64, tag = "14")]
    default_type: i64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

/// One that has all its names keeps readers from looking for a binary.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: FxHashMap<String, i64>,
    /// By name and file.
    functions: FxHashMap<(i64, i64), u64>,
}

impl Builder {
    fn string(&mut self, text: &str) -> i64 {
        let all = &mut self.profile.strings;
        *self.strings.entry(printable(text).into()).or_insert_with_key(|text| {
            all.push(text.clone());
            all.len() as i64 - 1
        })
    }

    /// Adds a location, and gives its id.
    fn location(&mut self, name: &str, file: &str, line: Option<u32>) -> u64 {
        let (name, file) = (self.string(name), self.string(file));
        let Profile { functions, locations, .. } = &mut self.profile;
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            functions.push(Function { id: functions.len() as u64 + 1, name, file });
            functions.len() as u64
        });
        let lines = vec![Line { function, line: line.unwrap_or(0).into() }];
        locations.push(Location { id: locations.len() as u64 + 1, mapping: 1, lines });
        locations.len() as u64
    }
}

/// Writes the file that `go tool pprof`, Pyroscope and Parca read.
pub fn pprof(request: Request<'_>, out: &mut dyn Write) -> Result<Vec<String>> {
    let stacks::Stacks { flame, start, duration_ns, warnings } = stacks::read(request)?;
    let mut to = Builder::default();
    to.string("");
    let frames = Vec::from_iter(flame.paths.frames().iter().map(|frame| {
        let function = frame.function.clone().filter(|_| frame.kind == FrameKind::Python);
        let name = function.unwrap_or_else(|| flame::name(frame));
        to.location(&name, frame.file.as_deref().unwrap_or_default(), frame.line)
    }));
    let kernels = Vec::from_iter(flame.kernels().iter().map(|it| to.location(&it.name, "", None)));
    let [cut, idle, no_stack] = [CUT, IDLE, NO_STACK].map(|name| to.location(name, "", None));
    let mut gzip = GzEncoder::new(out, Compression::default());
    for leaf in flame.leaves() {
        let mut locations = vec![leaf.kernel.map_or(idle, |id| kernels[id])];
        let path = leaf.path.map(|id| &flame.paths.all()[id as usize]);
        locations.extend(path.iter().flat_map(|it| &it.frames).map(|&id| frames[id as usize]));
        locations.extend(path.map_or(Some(no_stack), |it| it.is_cut.then_some(cut)));
        let times = if leaf.kernel.is_some() { [leaf.time_ns, 0.0] } else { [0.0, leaf.time_ns] };
        let values =
            times.into_iter().chain([leaf.dispatches]).map(|it| it.round() as i64).collect();
        let process = &flame.processes[leaf.process];
        let labels = [
            ("process", Some(process.name.clone())),
            ("pid", Some(process.pid.to_string())),
            ("rank", process.rank.map(|rank| rank.to_string())),
            ("host", process.host.clone()),
            ("operator", path.and_then(|it| it.operator.as_deref()).map(String::from)),
            ("basis", leaf.basis.map(|basis| basis.to_string())),
        ];
        let label = |(key, text): (_, Option<String>)| {
            Some(Label { text: to.string(&text?), key: to.string(key) })
        };
        let labels = labels.into_iter().filter_map(label).collect();
        // Messages that follow each other are one, so no sample need be kept.
        let samples = vec![Sample { locations, values, labels }];
        gzip.write_all(&Profile { samples, ..Profile::default() }.encode_to_vec())?;
    }
    let types =
        TYPES.map(|(name, unit)| ValueType { name: to.string(name), unit: to.string(unit) });
    let since_epoch = start.and_then(|start| start.duration_since(UNIX_EPOCH).ok());
    let comments = warnings.iter().map(|warning| to.string(warning)).collect();
    let profile = Profile {
        types: types.into(),
        mappings: vec![Mapping { id: 1, has_functions: true }],
        time_ns: since_epoch.unwrap_or_default().as_nanos() as i64,
        duration_ns: duration_ns as i64,
        period_type: Some(types[0]),
        period: 1,
        comments,
        default_type: types[0].name,
        ..to.profile
    };
    gzip.write_all(&profile.encode_to_vec())?;
    gzip.finish()?;
    Ok(warnings)
}
