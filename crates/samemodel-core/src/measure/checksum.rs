//! CRC-32 of stored bytes, in parallel: the checksums of neighbouring tiles combine.

use crc32fast::Hasher;
use smallvec::smallvec;

use super::sweep::{self, Job, Operands};
use crate::bytes::Bytes;
use crate::fault::Result;
use crate::model::{Dtype, Region, Tensor};
use crate::progress::Progress;

struct Checksum(Tensor);

impl Job for Checksum {
    type Total = Hasher;

    fn operands(&self) -> Operands<'_> {
        smallvec![&self.0]
    }

    fn visit(&self, _: &Region, data: &[&[u8]], total: &mut Hasher) {
        total.update(data[0]);
    }

    fn merge(total: &mut Hasher, later: Hasher) {
        total.combine(&later);
    }
}

pub(super) fn measure(blobs: &[Bytes], progress: &Progress) -> Result<Vec<u32>> {
    let as_bytes = |blob: &Bytes| Tensor::contiguous("a record", Dtype::U8, smallvec![blob.len()], blob.clone(), 0);
    let jobs: Vec<_> = blobs.iter().map(|blob| as_bytes(blob).map(Checksum)).collect::<Result<_>>()?;
    Ok(sweep::run(&jobs, progress)?.into_iter().map(Hasher::finalize).collect())
}
