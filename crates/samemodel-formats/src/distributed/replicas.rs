//! Ranks that save without talking to each other each write their own copy of what they share.

use samemodel_base::bytes::Prefetch;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Compute, Region, Tensor, unravel};

const SMALL_BYTES: u64 = 1 << 20;

/// The chunks of all ranks, with those that several hold as one.
pub fn merge(folder: &str, name: &str, by_rank: &[Vec<(Region, Tensor)>]) -> Vec<(Region, Tensor)> {
    if let [only] = by_rank {
        return only.clone();
    }
    let merged = |copies: Vec<&(Region, Tensor)>| {
        let (place, first) = copies[0].clone();
        if copies.len() == 1 {
            return (place, first);
        }
        let copies = copies.into_iter().map(|(_, copy)| copy.clone()).collect();
        let replicas = Replicas { subject: format!("{name} in {folder}"), place: place.clone(), copies };
        (place, Tensor::computed(first.dtype, first.shape().into(), replicas))
    };
    let copies = names::group_by(by_rank.iter().flatten(), |&(place, _)| (&place.start, &place.extent));
    copies.into_iter().map(merged).collect()
}

pub fn are_small_and_equal(one: &Tensor, other: &Tensor) -> Result<bool> {
    let whole = Region::whole(one.shape());
    Ok(one.byte_len() <= SMALL_BYTES && *one.read_buffer(&whole)? == *other.read_buffer(&whole)?)
}

/// Each read takes every copy, so that no verdict rests on one rank's word.
struct Replicas {
    subject: String,
    place: Region,
    copies: Vec<Tensor>,
}

impl Compute for Replicas {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.copies[0].read(region, out)?;
        for copy in &self.copies[1..] {
            let again = copy.read_buffer(region)?;
            if *again != *out {
                let agreeing = again.iter().zip(&*out).take_while(|(one, other)| one == other).count();
                let start = unravel((agreeing / copy.dtype.width()) as u64, &region.extent);
                let index = region.moved_by(&start).moved_by(&self.place.start).start;
                let message = format!(
                    "The ranks' copies of {} differ at {index:?}. The ranks drifted apart, or the files come from \
                     different saves.",
                    self.subject
                );
                return Err(Fault::broken(Code::Replicas, message));
            }
        }
        Ok(())
    }

    fn announce(&self, region: &Region, prefetch: &mut Prefetch) {
        self.copies.iter().for_each(|copy| copy.announce(region, prefetch));
    }
}
