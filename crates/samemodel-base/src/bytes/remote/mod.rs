//! Files that are read by ranges over a network, whatever the protocol.
//!
//! A read is served by a window that its task announced beforehand, by a copy on disk or, failing those, by a small
//! cache.

mod blocks;
mod downloaded;
mod prefetch;
mod window;

use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use blocks::Blocks;
pub use prefetch::Prefetch;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Blob, Provenance, Version};
use crate::fault::Result;

/// Set by memory, not by cores: each may hold a task's worth of bytes.
const THREADS: usize = 7;

/// One file behind some protocol, which does its own retrying.
pub trait Source: Send + Sync {
    /// Returns once the server has begun to answer.
    fn open(self: Arc<Self>, range: Range<u64>) -> Result<Box<dyn Stream>>;

    /// What the server calls the content to which all reads are pinned.
    fn version(&self) -> Option<String> {
        None
    }
}

/// The bytes of one range, from front to back.
pub trait Stream: Send {
    /// Fills `buffer` whole. `offset` is in the file, and not before the end of the last read.
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()>;
}

pub struct RemoteFile {
    pub name: String,
    pub len: u64,
    pub provenance: Option<Provenance>,
    pub source: Arc<dyn Source>,
    pub blocks: Arc<Blocks>,
}

impl Blob for RemoteFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        if buffer.is_empty()
            || window::read(&self.source, offset, buffer)?
            || downloaded::read(&self.source, offset, buffer)?
        {
            return Ok(());
        }
        self.blocks.read(self, offset, buffer)
    }

    fn announce(&self, range: Range<u64>, prefetch: &mut Prefetch) {
        let range = range.start.min(self.len)..range.end.min(self.len);
        prefetch.add(&self.source, if self.blocks.holds(self, &range) { 0..0 } else { range });
    }

    fn provenance(&self) -> Option<Provenance> {
        self.provenance.clone()
    }

    fn version(&self) -> Result<Option<Version>> {
        let sha256 = self.provenance.as_ref().and_then(Provenance::published_sha256);
        Ok(sha256.or_else(|| self.source.version()).map(Version::Named))
    }
}

/// Runs `work` so that its parallel parts have enough threads to wait on a network, if they will need to.
pub fn with_threads_for<T: Send>(is_remote: bool, work: impl FnOnce() -> T + Send) -> T {
    match is_remote.then(pool).flatten() {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

/// One for each process, since a child that Python forks has its parent's pool but none of the threads.
fn pool() -> Option<&'static ThreadPool> {
    static POOL: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let (mut pool, process) = (POOL.lock().ok()?, std::process::id());
    if pool.is_none_or(|(owner, _)| owner != process) {
        *pool = Some((process, Box::leak(Box::new(ThreadPoolBuilder::new().num_threads(THREADS).build().ok()?))));
    }
    pool.map(|(_, pool)| pool)
}
