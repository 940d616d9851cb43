//! The BLAKE3 hash of a tensor's row-major bytes.
//!
//! BLAKE3 is a binary tree, so each band is hashed by itself on any thread, and the result is still the plain hash.

use blake3::hazmat::{ChainingValue, HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root};
use blake3::{Hash, Hasher};
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use smallvec::{SmallVec, smallvec};

use super::sweep::{self, Job, Operands};
use super::tiling::Tiling;
use crate::model::{Region, Tensor};

pub fn measure(tensors: &[&Tensor], progress: &Progress) -> Result<Vec<Hash>> {
    let jobs: Vec<_> = tensors.iter().map(|&tensor| Hashing { tensor, flat: tensor.flattened() }).collect();
    Ok(sweep::run(&jobs, progress)?.iter().map(Forest::root).collect())
}

struct Hashing<'a> {
    tensor: &'a Tensor,
    flat: Tensor,
}

#[derive(Clone, Copy)]
struct Subtree {
    start: u64,
    len: u64,
    /// For a band that is the whole tensor, this is the finished hash.
    value: ChainingValue,
}

/// The subtrees of one contiguous range of bytes, in order.
#[derive(Default)]
struct Forest(SmallVec<[Subtree; 1]>);

impl Forest {
    /// Siblings are joined only once something follows them, since the root is joined in another way.
    fn push(&mut self, next: Subtree) {
        while let [.., left, right] = &mut self.0[..]
            && left.len == right.len
            && left.start.is_multiple_of(2 * left.len)
        {
            left.value = merge_subtrees_non_root(&left.value, &right.value, Mode::Hash);
            left.len *= 2;
            self.0.pop();
        }
        self.0.push(next);
    }

    fn root(&self) -> Hash {
        match &self.0[..] {
            [] => blake3::hash(&[]),
            [whole] => whole.value.into(),
            [first, middle @ .., last] => {
                let join = |right, left: &Subtree| merge_subtrees_non_root(&left.value, &right, Mode::Hash);
                merge_subtrees_root(&first.value, &middle.iter().rfold(last.value, join), Mode::Hash)
            }
        }
    }
}

impl Job for Hashing<'_> {
    type Total = Forest;

    fn operands(&self) -> Operands<'_> {
        smallvec![&self.flat]
    }

    fn tiling(&self, _: &[&Tensor]) -> Tiling {
        Tiling::flat(self.tensor)
    }

    fn visit(&self, band: &Region, data: &[&[u8]], total: &mut Forest) {
        let (start, len) = (band.start[0] * self.flat.dtype.width() as u64, data[0].len() as u64);
        let value = if len == self.flat.byte_len() {
            blake3::hash(data[0]).into()
        } else {
            Hasher::new().set_input_offset(start).update(data[0]).finalize_non_root()
        };
        total.push(Subtree { start, len, value });
    }

    fn merge(total: &mut Forest, later: Forest) {
        later.0.into_iter().for_each(|subtree| total.push(subtree));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Dtype;
    use samemodel_base::bytes::Memory;

    const BAND: u64 = 128 << 10;

    fn noise(len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        Hasher::new().finalize_xof().fill(&mut bytes);
        bytes
    }

    fn hash_of(tensor: &Tensor) -> Hash {
        measure(&[tensor], &Progress::default()).unwrap()[0]
    }

    #[test]
    fn any_length_gives_the_plain_hash() {
        let bytes = noise(301 * BAND);
        let blob = Memory::blob("noise", bytes.clone());
        let bands = (1..10).chain([128, 129, 256, 300]);
        for len in bands.flat_map(|bands| [bands * BAND - 1, bands * BAND, bands * BAND + 1]).chain([0, 1, 1025]) {
            let tensor = Tensor::contiguous("t", Dtype::U8, smallvec![len], blob.clone(), 0).unwrap();
            assert_eq!(hash_of(&tensor), blake3::hash(&bytes[..len as usize]), "{len} bytes");
        }
    }

    #[test]
    fn a_transposed_tensor_is_hashed_in_row_major_order() {
        let (rows, columns) = (1031, 2053);
        let bytes = noise(rows * columns * 8);
        let blob = Memory::blob("noise", bytes.clone());
        let stored = Tensor::contiguous("t", Dtype::F64, smallvec![rows, columns], blob, 0).unwrap();
        let places = (0..columns).flat_map(|column| (0..rows).map(move |row| (row * columns + column) as usize));
        let turned: Vec<_> = places.map(|place| bytes.as_chunks::<8>().0[place]).collect();
        assert_eq!(hash_of(&stored.transposed()), blake3::hash(turned.as_flattened()));
    }
}
