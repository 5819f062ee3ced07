//! Names whole stacks, once for all the threads that have the same one.

use std::sync::Arc;

use hsatrace_trace::Frame;
use rustc_hash::FxHashMap;

use super::{
    Unwinder,
    join::Place,
    native::{Native, Walk},
};

/// What the stacks of one process may take. Past it, each keeps only its innermost frames.
const MAX_BYTES: usize = 64 << 20;
const MIN_STACK_BYTES: usize = 8 << 10;
/// One thread leaves room for the others.
const MAX_STACK_BYTES: usize = MAX_BYTES / 2;

/// The kernel's frames, and the places of the others.
type Unnamed = (Vec<Frame>, Vec<Place>);

#[derive(Default)]
pub(super) struct Names {
    known: FxHashMap<Unnamed, Arc<[Frame]>>,
    bytes: usize,
}

impl Names {
    /// Counts a native stack that is kept beside its names, and cuts it if there is no room.
    pub fn keep(&mut self, walk: &mut Walk) {
        let most = self.room() / size_of::<Native>();
        walk.cut |= walk.frames.len() > most;
        walk.frames.truncate(most);
        walk.frames.shrink_to_fit();
        self.bytes += size_of_val(&walk.frames[..]);
    }

    fn room(&self) -> usize {
        MAX_BYTES.saturating_sub(self.bytes).clamp(MIN_STACK_BYTES, MAX_STACK_BYTES)
    }

    /// The kernel's frames and then those at `places`, and whether some had to be left out.
    pub fn of(
        &mut self,
        unwinder: &mut Unwinder,
        kernel: Vec<Frame>,
        places: Vec<Place>,
    ) -> (Arc<[Frame]>, bool) {
        let (count, mut key) = (kernel.len() + places.len(), (kernel, places));
        if let Some(frames) = self.known.get(&key) {
            return (frames.clone(), false);
        }
        let (mut frames, end) = (key.0.clone(), self.bytes + self.room());
        for place in &key.1 {
            if self.bytes > end {
                break;
            }
            let frame = place.frame(unwinder);
            let texts = [&frame.function, &frame.file].into_iter().flatten();
            self.bytes += size_of::<(Frame, Place)>() + texts.map(String::len).sum::<usize>();
            frames.push(frame);
        }
        let frames: Arc<[Frame]> = frames.into();
        if frames.len() == count {
            key.1.shrink_to_fit();
            self.known.insert(key, frames.clone());
        }
        let is_short = frames.len() < count;
        (frames, is_short)
    }
}
