//! Answers to announced requests, which belong to the thread that will read them.
//!
//! Bytes that are read in order go straight from the connection to their reader, while still in the core's cache.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::{panic, thread};

use super::{Source, Stream};
use crate::fault::Result;

const PARALLEL_REQUESTS: usize = 8;
/// A smaller read that goes back in a stream is left to the cache.
const WORTH_REOPENING: usize = 32 << 10;
/// A reader that guesses at a length may read this far into what the next one wants.
const LOOK_BACK: usize = 1 << 10;

thread_local! {
    static WINDOWS: RefCell<Vec<Window>> = const { RefCell::new(Vec::new()) };
}

pub struct Request {
    pub source: Arc<dyn Source>,
    /// Sorted, apart, and at least one.
    pub pieces: Vec<Range<u64>>,
    pub is_kept: bool,
}

struct Window {
    source: Arc<dyn Source>,
    span: Range<u64>,
    content: Content,
}

enum Content {
    /// Each piece with its offset.
    Kept(Vec<(u64, Vec<u8>)>),
    Streamed {
        stream: Box<dyn Stream>,
        position: u64,
        /// The last bytes before `position`.
        recent: Vec<u8>,
    },
}

impl Window {
    fn open(Request { source, pieces, is_kept }: Request) -> Result<Self> {
        let span = pieces[0].start..pieces[pieces.len() - 1].end;
        let mut stream = source.clone().open(span.clone())?;
        let content = if is_kept {
            let keep = |piece: Range<u64>| {
                let mut data = vec![0; (piece.end - piece.start) as usize];
                stream.read_at(piece.start, &mut data).map(|()| (piece.start, data))
            };
            Content::Kept(pieces.into_iter().map(keep).collect::<Result<_>>()?)
        } else {
            Content::Streamed { stream, position: span.start, recent: Vec::new() }
        };
        Ok(Self { source, span, content })
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<bool> {
        match &mut self.content {
            Content::Kept(pieces) => {
                let (start, data) = &pieces[pieces.partition_point(|(start, _)| *start <= offset) - 1];
                let kept = data.get((offset - start) as usize..).and_then(|rest| rest.get(..buffer.len()));
                Ok(kept.map(|kept| buffer.copy_from_slice(kept)).is_some())
            }
            Content::Streamed { stream, position, recent } => {
                if offset + (recent.len() as u64) < *position {
                    if buffer.len() < WORTH_REOPENING {
                        return Ok(false);
                    }
                    *stream = self.source.clone().open(offset..self.span.end)?;
                    *position = offset;
                    recent.clear();
                } else if offset > *position {
                    *position = offset;
                    recent.clear();
                }
                let known = &recent[recent.len() - (*position - offset) as usize..];
                let (again, fresh) = buffer.split_at_mut(known.len().min(buffer.len()));
                again.copy_from_slice(&known[..again.len()]);
                stream.read_at(*position, fresh)?;
                *position += fresh.len() as u64;
                recent.extend_from_slice(&fresh[fresh.len().saturating_sub(LOOK_BACK)..]);
                recent.drain(..recent.len().saturating_sub(LOOK_BACK));
                Ok(true)
            }
        }
    }
}

/// Closes the windows that one call of [`hold`] opened.
pub struct Held {
    earlier: usize,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Drop for Held {
    fn drop(&mut self) {
        WINDOWS.with_borrow_mut(|windows| windows.truncate(self.earlier));
    }
}

/// Uses threads of its own: waiting on the pool's would let this thread take up another task, and its memory.
pub fn hold(requests: Vec<Request>) -> Result<Held> {
    let helpers = 1..requests.len().min(PARALLEL_REQUESTS);
    let queue = Mutex::new(requests.into_iter());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || std::iter::from_fn(next).map(Window::open).collect::<Result<Vec<_>>>();
    let opened = thread::scope(|scope| {
        let helpers: Vec<_> = helpers.flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
        let mut opened = work()?;
        for helper in helpers {
            opened.extend(helper.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?);
        }
        Ok(opened)
    })?;
    let earlier = WINDOWS.with_borrow(Vec::len);
    WINDOWS.with_borrow_mut(|windows| windows.extend(opened));
    Ok(Held { earlier, stays_on_its_thread: PhantomData })
}

/// Whether one of this thread's windows filled `buffer`.
pub fn read(source: &Arc<dyn Source>, offset: u64, buffer: &mut [u8]) -> Result<bool> {
    let end = offset + buffer.len() as u64;
    WINDOWS.with_borrow_mut(|windows| {
        let covers =
            |it: &&mut Window| it.span.start <= offset && end <= it.span.end && Arc::ptr_eq(&it.source, source);
        windows.iter_mut().rfind(covers).map_or(Ok(false), |window| window.read(offset, buffer))
    })
}
