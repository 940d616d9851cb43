//! Random access to zstd streams, whose decoder cannot be copied, by unpacking them into temporary files.
//!
//! Streams that are read together form a group and share a file. Only the latest groups are kept.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use foldhash::HashMap;
use ruzstd::decoding::StreamingDecoder;

use super::{Blob, Bytes, Prefetch};
use crate::fault::{Code, Fault, Result};

const STEP_BYTES: usize = 128 << 10;
/// PyTorch's streams need 2 MiB.
const MOST_WINDOW_BYTES: u64 = 32 << 20;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub struct Spools {
    groups: AtomicU64,
    /// By group, the least recently used first.
    kept: Mutex<VecDeque<(u64, Arc<Spool>)>>,
}

struct Spool {
    file: Mutex<File>,
    /// The length of each stream that is here, by its start.
    lengths: Mutex<HashMap<u64, Arc<OnceLock<Result<u64>>>>>,
}

/// Hands out the parts of one group's file.
pub struct Group(Room);

/// Where one stream goes.
#[derive(Clone)]
pub struct Room {
    spools: Arc<Spools>,
    group: u64,
    start: u64,
    len: u64,
}

impl Spools {
    pub fn group(self: &Arc<Self>) -> Group {
        Group(Room { spools: self.clone(), group: self.groups.fetch_add(1, Relaxed), start: 0, len: 0 })
    }

    fn of_group(&self, group: u64) -> io::Result<Arc<Spool>> {
        let mut kept = lock(&self.kept);
        let spool = match kept.iter().position(|(known, _)| *known == group).and_then(|at| kept.remove(at)) {
            Some((_, spool)) => spool,
            None => Arc::new(Spool { file: Mutex::new(tempfile::tempfile()?), lengths: Mutex::default() }),
        };
        kept.push_back((group, spool.clone()));
        // A thread may be reading two tensors of one checkpoint.
        if kept.len() > 2 * rayon::current_num_threads() {
            kept.pop_front();
        }
        Ok(spool)
    }
}

impl Group {
    /// A stream that unpacks to more than `len` bytes is damaged.
    pub fn reserve(&mut self, len: u64) -> Room {
        (self.0.start, self.0.len) = (self.0.start.saturating_add(self.0.len), len);
        self.0.clone()
    }
}

impl Room {
    pub fn unpack(&self, packed: Bytes) -> Result<Bytes> {
        let (_, len) = self.fill(&packed)?;
        Ok(Arc::new(Unpacked { room: self.clone(), packed, len }))
    }

    fn fill(&self, packed: &Bytes) -> Result<(Arc<Spool>, u64)> {
        let spool = self.spools.of_group(self.group).map_err(|error| no_room(packed, &error))?;
        let length = lock(&spool.lengths).entry(self.start).or_default().clone();
        let len = length.get_or_init(|| self.decode(packed, &spool)).clone()?;
        Ok((spool, len))
    }

    fn decode(&self, packed: &Bytes, spool: &Spool) -> Result<u64> {
        let _held = Prefetch::fetch(|prefetch| packed.announce(0..packed.len(), prefetch))?;
        let fault = OnceLock::new();
        let damaged = || {
            let damage = || Fault::damaged(packed.name(), "a zstd stream does not unpack to what it should hold");
            fault.get().cloned().unwrap_or_else(damage)
        };
        let (mut input, mut written) = (Reader { blob: packed, position: 0, fault: &fault }, 0);
        let mut buffer = vec![0; STEP_BYTES];
        while input.position < packed.len() {
            let frame = StreamingDecoder::new_with_max_window_size(&mut input, MOST_WINDOW_BYTES);
            let mut frame = frame.map_err(|_| damaged())?;
            while let count @ 1.. = frame.read(&mut buffer).map_err(|_| damaged())? {
                if written + count as u64 > self.len {
                    return Err(damaged());
                }
                spool.at(self.start + written, packed, |file| file.write_all(&buffer[..count]))?;
                written += count as u64;
            }
        }
        Ok(written)
    }
}

impl Spool {
    fn at(&self, offset: u64, packed: &Bytes, work: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(offset)).and_then(|_| work(&mut file)).map_err(|error| no_room(packed, &error))
    }
}

fn no_room(packed: &Bytes, error: &io::Error) -> Fault {
    let name = packed.name();
    Fault::error(Code::Io, format!("{name} could not be unpacked: {error}. Set TMPDIR to a folder with more room."))
}

/// Keeps a failed read from being taken for damage.
struct Reader<'a> {
    blob: &'a Bytes,
    position: u64,
    fault: &'a OnceLock<Fault>,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.blob.len() - self.position).min(buffer.len() as u64) as usize;
        if let Err(fault) = self.blob.read_at(self.position, &mut buffer[..count]) {
            return Err(io::Error::other(self.fault.get_or_init(|| fault).code.as_str()));
        }
        self.position += count as u64;
        Ok(count)
    }
}

struct Unpacked {
    room: Room,
    packed: Bytes,
    len: u64,
}

impl Blob for Unpacked {
    fn name(&self) -> &str {
        self.packed.name()
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (self as &dyn Blob).check_range(offset, buffer.len() as u64)?;
        let (spool, _) = self.room.fill(&self.packed)?;
        spool.at(self.room.start + offset, &self.packed, |file| file.read_exact(buffer))
    }
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;
    use crate::bytes::Memory;

    #[test]
    fn streams_outlive_their_files_and_stay_in_their_room() {
        let data = |seed: u64| (0..3000).map(|at| (at * at / 7 + seed) as u8).collect::<Vec<_>>();
        let packed = |seed| Memory::blob("x", compress_to_vec(&data(seed)[..], CompressionLevel::Fastest));
        let (spools, mut blobs) = (Arc::<Spools>::default(), Vec::new());
        for first in (0..8 * rayon::current_num_threads() as u64).step_by(2) {
            let mut group = spools.group();
            blobs.extend([first, first + 1].map(|seed| group.reserve(3000).unpack(packed(seed)).unwrap()));
        }
        assert_eq!(lock(&spools.kept).len(), blobs.len() / 4);
        for (blob, seed) in blobs.iter().zip(0..) {
            assert_eq!(blob.read_array::<100>(2900).unwrap(), data(seed)[2900..]);
        }
        assert_eq!(spools.group().reserve(2999).unpack(packed(0)).err().unwrap().code, Code::Damaged);
    }
}
