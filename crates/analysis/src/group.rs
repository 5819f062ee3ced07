//! RCCL's groups. An operation in a group is launched by the call that ends the outermost one.

use std::mem;

use hsatrace_trace::Call;

/// One thread's groups, with a `T` for the operations that wait there.
#[derive(Default)]
pub struct Group<T> {
    depth: u32,
    waiting: T,
}

impl<T: Default> Group<T> {
    /// Takes the thread's next RCCL call, and gives what that launches. `add` is called if it is an
    /// operation.
    pub fn launched_by(&mut self, call: &Call, add: impl FnOnce(&mut T)) -> T {
        let name = call.function.name.as_str();
        match name {
            "ncclGroupStart" => self.depth = self.depth.saturating_add(1),
            "ncclGroupEnd" | "ncclGroupSimulateEnd" => self.depth = self.depth.saturating_sub(1),
            _ if call.arg("count").or(call.arg("bytes")).is_some() && !call.failed() => {
                add(&mut self.waiting);
            }
            _ => {}
        }
        let ended = (self.depth == 0).then(|| mem::take(&mut self.waiting));
        ended.filter(|_| name != "ncclGroupSimulateEnd").unwrap_or_default()
    }
}
