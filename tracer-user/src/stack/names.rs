//! Names whole stacks, once for all the threads that have the same one.

use std::sync::Arc;

use hsatrace_trace::Frame;
use rustc_hash::FxHashMap;

use super::{Unwinder, join::Place};

/// What the stacks of one process may take. Past it, each keeps only its innermost frames.
const MAX_BYTES: usize = 64 << 20;
const MIN_FRAMES: usize = 32;

/// The kernel's frames, and the places of the others.
type Unnamed = (Vec<Frame>, Vec<Place>);

#[derive(Default)]
pub(super) struct Names {
    known: FxHashMap<Unnamed, Arc<[Frame]>>,
    bytes: usize,
}

impl Names {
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
        let mut frames = key.0.clone();
        for place in &key.1 {
            if self.bytes > MAX_BYTES && frames.len() >= MIN_FRAMES {
                break;
            }
            let frame = match place {
                &Place::Native(address) => unwinder.frame(address),
                Place::Python(call) => call.frame(),
            };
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
