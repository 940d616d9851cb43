//! Ranges of a remote file that are kept on disk while they are read in another order than they are stored.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rawzip::{FileReader, ReaderAt};
use rayon::prelude::*;

use super::Source;
use crate::fault::{Fault, Result};

const REQUEST_BYTES: u64 = 16 << 20;
const STEP_BYTES: u64 = 256 << 10;

static ON_DISK: RwLock<Vec<Arc<OnDisk>>> = RwLock::new(Vec::new());

struct OnDisk {
    source: Arc<dyn Source>,
    /// Sorted, each with its offset in `file`.
    ranges: Vec<(Range<u64>, u64)>,
    file: FileReader,
}

/// The file is deleted when this is dropped.
pub struct Downloaded(Arc<OnDisk>);

fn failed(error: io::Error) -> Fault {
    Fault::io("The temporary copy of a transposed remote tensor (set TMPDIR to move it)", &error)
}

impl Downloaded {
    pub(super) fn new(source: Arc<dyn Source>, sorted: Vec<Range<u64>>) -> Result<Self> {
        let place = |end: &mut u64, range: Range<u64>| {
            let offset = std::mem::replace(end, *end + (range.end - range.start));
            Some((range, offset))
        };
        let ranges: Vec<_> = sorted.into_iter().scan(0, place).collect();
        let file = Mutex::new(tempfile::tempfile().map_err(failed)?);
        let requests = ranges.iter().flat_map(|(range, offset)| {
            let starts = range.clone().step_by(REQUEST_BYTES as usize);
            starts.map(move |start| (start..range.end.min(start + REQUEST_BYTES), offset + (start - range.start)))
        });
        let copy = |(range, offset)| copy(&source, range, &file, offset);
        requests.collect::<Vec<_>>().into_par_iter().with_max_len(1).try_for_each(copy)?;
        let file = file.into_inner().unwrap_or_else(PoisonError::into_inner).into();
        let on_disk = Arc::new(OnDisk { source, ranges, file });
        ON_DISK.write().unwrap_or_else(PoisonError::into_inner).push(on_disk.clone());
        Ok(Self(on_disk))
    }
}

impl Drop for Downloaded {
    fn drop(&mut self) {
        ON_DISK.write().unwrap_or_else(PoisonError::into_inner).retain(|it| !Arc::ptr_eq(it, &self.0));
    }
}

fn copy(source: &Arc<dyn Source>, range: Range<u64>, file: &Mutex<File>, offset: u64) -> Result<()> {
    let (mut stream, mut buffer) = (source.clone().open(range.clone())?, Vec::new());
    for start in range.clone().step_by(STEP_BYTES as usize) {
        buffer.resize(STEP_BYTES.min(range.end - start) as usize, 0);
        stream.read_at(start, &mut buffer)?;
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset + (start - range.start)))
            .and_then(|_| file.write_all(&buffer))
            .map_err(failed)?;
    }
    Ok(())
}

/// False if the range is not on disk.
pub(super) fn read(source: &Arc<dyn Source>, offset: u64, buffer: &mut [u8]) -> Result<bool> {
    let all = ON_DISK.read().unwrap_or_else(PoisonError::into_inner);
    let found = all.iter().filter(|it| Arc::ptr_eq(&it.source, source)).find_map(|it| {
        let (range, start) = it.ranges[..it.ranges.partition_point(|(range, _)| range.start <= offset)].last()?;
        (offset + buffer.len() as u64 <= range.end).then(|| (&it.file, start + (offset - range.start)))
    });
    found.map_or(Ok(false), |(file, offset)| file.read_exact_at(buffer, offset).map(|()| true).map_err(failed))
}
