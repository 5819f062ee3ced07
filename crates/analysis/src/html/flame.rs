//! The flame graph as the page has it, and the stacks that lead there from the timeline.

use hsatrace_trace::{FrameKind, Owner, Stack, text::short_names};
use serde_json::{Value, json};

use super::SHORT_NAME;
use crate::{
    collect::kernels::Kernels,
    flame::{self, Flame},
    frames, operators,
    registry::Registry,
};

#[derive(Default)]
pub struct Stacks {
    flame: Flame,
    /// The path of each of the file's stacks, by process and stack.
    records: Registry<(u32, u32), u32, { 1 << 18 }>,
}

impl Stacks {
    pub fn begin_file(&mut self) {
        self.records = Registry::default();
    }

    pub fn add(&mut self, stack: &Stack) {
        if let Some(path) = self.flame.paths.add(stack) {
            self.records.id(&(stack.owner.process, stack.stack), || path);
        }
    }

    #[inline]
    pub fn path(&self, owner: Owner, stack: Option<u32>) -> Option<u32> {
        Some(self.records[self.records.find(&(owner.process, stack?))?])
    }

    /// The name of a path's line.
    pub fn line(&self, path: Option<u32>) -> String {
        let paths = &self.flame.paths;
        let name = |id| frames::brief(&paths.frames()[id as usize], SHORT_NAME);
        paths.line(path).map_or(flame::NO_STACK.into(), name)
    }

    /// `Flame` in `web/types.d.ts`, with the leaves of the report's.
    pub fn data(mut self, of_report: &Flame, kernels: &Kernels) -> Value {
        if !of_report.paths.all().is_empty() {
            self.flame.add(of_report);
        }
        let flame = &self.flame;
        let frames = flame.paths.frames().iter().map(|frame| {
            let (name, is_python) = (flame::name(frame), frame.kind == FrameKind::Python);
            let short = if is_python { frames::label(frame) } else { short_names(&[&name], SHORT_NAME).concat() };
            json!({ "name": name, "short": short, "python": is_python, "operator": operators::of_frame(frame) })
        });
        let paths = flame
            .paths
            .all()
            .iter()
            .map(|it| json!({ "frames": it.frames, "cut": it.is_cut, "line": it.line }));
        let leaves = flame.leaves().iter().map(|leaf| {
            let symbol = |id: usize| flame.kernels()[id].symbol.as_deref().unwrap_or_default();
            json!({
                "process": leaf.process,
                "path": leaf.path,
                "idle": leaf.kernel.is_none(),
                "kernel": leaf.kernel.and_then(|id| kernels.names.find(symbol(id))),
                "dispatches": leaf.dispatches,
                "time_ns": leaf.time_ns,
                "basis": leaf.basis,
            })
        });
        json!({
            "frames": Vec::from_iter(frames),
            "paths": Vec::from_iter(paths),
            "processes": Vec::from_iter(flame.processes.iter().map(|it| json!({ "name": it.name, "pid": it.pid }))),
            "leaves": Vec::from_iter(leaves),
            "left_out_ns": flame.left_out_ns,
            "estimates_dispatches": flame.estimates_dispatches,
        })
    }
}
