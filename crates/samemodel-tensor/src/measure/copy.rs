//! Hands the row-major bytes of tensors to a writer.

use std::sync::OnceLock;

use samemodel_base::fault::{Fault, Result};
use samemodel_base::progress::Progress;
use smallvec::smallvec;

use super::sweep::{self, Job, Operands};
use super::tiling::Tiling;
use crate::model::{Region, Tensor};

/// Takes bytes and their offset, in any order and from any thread.
pub type Sink<'a> = &'a (dyn Fn(u64, &[u8]) -> Result<()> + Sync);

pub fn run(tensors: &[&Tensor], sink: Sink, progress: &Progress) -> Result<()> {
    let (fault, mut end) = (OnceLock::new(), 0);
    let job = |&tensor: &&'_ Tensor| {
        end += tensor.byte_len();
        Copying {
            tensor: tensor.clone(),
            flat: tensor.flattened(),
            start: end - tensor.byte_len(),
            sink,
            fault: &fault,
        }
    };
    sweep::run(&tensors.iter().map(job).collect::<Vec<_>>(), progress)?;
    fault.into_inner().map_or(Ok(()), Err)
}

struct Copying<'a> {
    tensor: Tensor,
    flat: Tensor,
    start: u64,
    sink: Sink<'a>,
    fault: &'a OnceLock<Fault>,
}

impl Job for Copying<'_> {
    type Total = ();

    fn operands(&self) -> Operands<'_> {
        smallvec![&self.flat]
    }

    fn tiling(&self, _: &[&Tensor]) -> Tiling {
        Tiling::flat(&self.tensor)
    }

    fn visit(&self, tile: &Region, data: &[&[u8]], (): &mut ()) {
        if let Err(fault) = (self.sink)(self.start + tile.start[0] * self.flat.dtype.width() as u64, data[0]) {
            self.fault.get_or_init(|| fault);
        }
    }

    fn merge((): &mut (), (): ()) {}

    fn is_settled(&self) -> bool {
        self.fault.get().is_some()
    }
}
