//! Reading a trace.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufReader, Read},
    mem,
    path::Path,
};

use super::{
    Error,
    decoder::{Decoder, Slots},
    frame::{Damage, Frames},
    held::Held,
    shared::SharedReader,
};
use crate::{End, Loss, Record, gaps::LossKind};

/// Reads the records of a trace as a stream, in bounded memory.
///
/// It gives each operation once, those that never finished last, and then [`End`], unless the
/// trace was cut short. Damage costs only the chunks that it touches, and is given as a [`Loss`].
/// After an error there are no more records.
///
/// ```no_run
/// use hsatrace_trace::{Reader, Record};
///
/// for record in Reader::open("today.hsat")? {
///     if let Record::Call(call) = record? {
///         println!("{}", call.function.name);
///     }
/// }
/// # Ok::<(), hsatrace_trace::Error>(())
/// ```
pub struct Reader<R = File> {
    /// `None` once the file has been read to its end.
    frames: Option<Frames<BufReader<R>>>,
    chunk: Option<Box<Decoder>>,
    shared: SharedReader,
    slots: Slots,
    held: Held,
    end: Option<End>,
    /// What comes before the next record of `chunk`.
    ready: VecDeque<Record>,
}

impl Reader {
    /// Opens the trace at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(File::open(path)?)
    }
}

impl<R: Read> Reader<R> {
    /// Reads as far as the first intact chunk. `input` need not be buffered.
    pub fn new(input: R) -> Result<Self, Error> {
        let mut reader = Self {
            frames: Some(Frames::new(BufReader::new(input))?),
            chunk: None,
            shared: SharedReader::default(),
            slots: Slots::new(),
            held: Held::default(),
            end: None,
            ready: VecDeque::new(),
        };
        reader.advance()?;
        if reader.chunk.is_some() { Ok(reader) } else { Err(Error::NothingReadable) }
    }

    /// Lends the next record. That is quicker than [`Iterator::next`], which must move it.
    #[inline]
    pub fn next_ref(&mut self) -> Option<Result<&Record, Error>> {
        Some(self.step()?.map(|()| &*self.slots.current_mut()).map_err(Error::Io))
    }

    /// Makes the next record the current one of `slots`.
    #[inline(always)]
    fn step(&mut self) -> Option<io::Result<()>> {
        loop {
            if !self.ready.is_empty() {
                self.slots.put(self.ready.pop_front()?);
                return Some(Ok(()));
            }
            let Some(begun) = self.chunk.as_mut()?.next(&self.shared, &mut self.slots) else {
                if let Err(error) = self.advance() {
                    self.ready.clear();
                    return Some(Err(error));
                }
                continue;
            };
            match self.slots.current_mut() {
                Record::End(end) => self.end = Some(mem::take(end)),
                record if self.held.holds(record, begun) => {}
                _ => return Some(Ok(())),
            }
        }
    }

    /// Moves to the next chunk, or to the end.
    #[cold]
    fn advance(&mut self) -> io::Result<()> {
        if let Some(count @ 1..) = self.chunk.take().map(|chunk| chunk.unreadable) {
            self.lose(Some(count), "this version of hsatrace cannot read them".into());
        }
        let Some(mut frames) = self.frames.take() else { return Ok(()) };
        while self.chunk.is_none()
            && let Some(body) = frames.next()?
        {
            self.chunk = Decoder::new(body, &mut self.shared).map(Box::new);
            let missing = &mut frames.damage.missing_chunks;
            *missing = missing.saturating_add(self.chunk.is_none().into());
        }
        match mem::take(&mut frames.damage) {
            Damage { skipped_bytes: 0, missing_chunks: 0 } => {}
            Damage { skipped_bytes: 0, missing_chunks: chunks } => {
                self.lose(None, format!("the file is damaged: {chunks} of its chunks are missing"));
            }
            Damage { skipped_bytes: bytes, .. } => {
                self.lose(None, format!("the file is damaged: {bytes} bytes were skipped"));
            }
        }
        if self.chunk.is_some() {
            self.frames = Some(frames);
            return Ok(());
        }
        // In a whole trace, a later record replaced each one that we had no room for.
        if self.held.overflowed && self.end.is_none() {
            self.lose(None, "too many operations were unfinished at once".into());
        }
        self.ready.extend(self.held.drain().chain(self.end.take().map(Record::End)));
        Ok(())
    }

    fn lose(&mut self, count: Option<u64>, cause: String) {
        let loss = Loss { count, ..LossKind::Any.because(cause) };
        self.ready.push_back(Record::Loss(loss));
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<Record, Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match self.step()? {
            Ok(()) => Some(Ok(self.slots.take())),
            Err(error) => Some(Err(error.into())),
        }
    }
}
