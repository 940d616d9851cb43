//! Tensors whose chunks are set up when they are read, since thousands of ranks have too many to hold at once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Compute, Region, Tensor};

const MOST_KEPT: usize = 32;

type Slot = Arc<OnceLock<Result<Tensor>>>;

/// The tensors of one checkpoint that were read last, each with its number.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<(usize, Slot)>>);

pub struct Deferred<F> {
    pub recent: Arc<Recent>,
    pub number: usize,
    pub build: F,
}

impl<F: Fn() -> Result<Tensor>> Deferred<F> {
    fn tensor(&self) -> Result<Tensor> {
        let mut recent = self.recent.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = recent.iter().position(|(number, _)| *number == self.number).and_then(|at| recent.remove(at));
        let slot = known.map_or_else(Slot::default, |(_, slot)| slot);
        recent.push_front((self.number, slot.clone()));
        recent.truncate(MOST_KEPT.min(2 * rayon::current_num_threads()));
        drop(recent);
        slot.get_or_init(&self.build).clone()
    }
}

impl<F: Fn() -> Result<Tensor> + Send + Sync> Compute for Deferred<F> {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.tensor()?.read(region, out)
    }

    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.tensor().iter().for_each(|tensor| tensor.announce(region, prefetch));
    }
}
