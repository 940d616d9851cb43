//! Sparse tensors, read as the dense tensors that they stand for.

use std::sync::OnceLock;

use samemodel_base::fault::{Fault, Result};

use super::{Class, Compute, Dims, Dtype, Region, Tensor, row_major_strides};

/// The stored values are held in memory, sorted by position, so their number is bounded.
const MOST_VALUES: u64 = 1 << 24;
const MOST_DENSE_ELEMENTS: u64 = 1 << 30;

pub enum SparseLayout {
    /// One row of indices for each sparse axis.
    Coordinates(Tensor),
    /// Each value's position in row-major order.
    Positions(Tensor),
    Compressed {
        starts: Tensor,
        others: Tensor,
        by_column: bool,
        blocked: bool,
    },
}

struct Sparse {
    description: String,
    layout: SparseLayout,
    values: Tensor,
    shape: Dims,
    loaded: OnceLock<Result<Loaded>>,
}

struct Loaded {
    /// Each value's position in the dense tensor, then among the stored values.
    places: Vec<(u64, usize)>,
    values: Vec<u8>,
}

/// Fails with the reason why this tensor cannot be read.
pub fn densified(
    description: String,
    layout: SparseLayout,
    values: Tensor,
    shape: Dims,
) -> std::result::Result<Tensor, &'static str> {
    let count = values.shape().first().copied().unwrap_or_default();
    let (indices, sparse_axes, block_axes) = match &layout {
        SparseLayout::Coordinates(indices) => match *indices.shape() {
            [axes, columns] if columns == count => (vec![indices], axes as usize, 0),
            _ => return Err("its sparse indices do not match its values"),
        },
        SparseLayout::Positions(positions) if positions.shape() == [count] => (vec![positions], shape.len(), 0),
        SparseLayout::Positions(_) => return Err("its sparse indices do not match its values"),
        SparseLayout::Compressed { starts, others, blocked, .. }
            if starts.shape().len() == 1 && others.shape() == [count] =>
        {
            (vec![starts, others], 2, if *blocked { 2 } else { 0 })
        }
        SparseLayout::Compressed { .. } => return Err("batches of compressed sparse matrices are not supported"),
    };
    if shape.get(sparse_axes..).is_none_or(|dense| Some(dense) != values.shape().get(1 + block_axes..)) {
        return Err("its sparse values do not match its shape");
    }
    let is_too_large = |part: &&Tensor| part.elements() > 4 * MOST_VALUES || !part.is_readable();
    if count.max(values.elements()) > MOST_VALUES
        || indices.iter().any(is_too_large)
        || shape.iter().product::<u64>() > MOST_DENSE_ELEMENTS
    {
        return Err("it is too large a sparse tensor to expand");
    }
    let mut tensor = Tensor::computed(
        values.dtype,
        shape.clone(),
        Sparse { description, layout, values, shape, loaded: OnceLock::new() },
    );
    tensor.encoding = Some("sparse");
    Ok(tensor)
}

fn integers(tensor: &Tensor) -> Result<Vec<u64>> {
    let values = tensor.read_f64(&Region::whole(tensor.shape()))?;
    Ok(values.into_iter().map(|value| if value < 0.0 { u64::MAX } else { value as u64 }).collect())
}

impl Sparse {
    /// The position at which each run of stored values starts, and the length of a run.
    fn runs(&self) -> Result<Option<(Vec<u64>, u64)>> {
        let (strides, count) = (row_major_strides(&self.shape), self.values.shape()[0] as usize);
        let along = |axis: usize, index: u64| (index < self.shape[axis]).then(|| index * strides[axis]);
        Ok(match &self.layout {
            SparseLayout::Coordinates(indices) => {
                let (axes, indices) = (indices.shape()[0] as usize, integers(indices)?);
                let position =
                    |at: usize| (0..axes).map(|axis| along(axis, indices[axis * count + at])).sum::<Option<u64>>();
                (0..count).map(position).collect::<Option<_>>().map(|runs| (runs, self.shape[axes..].iter().product()))
            }
            SparseLayout::Positions(positions) => {
                let (positions, elements) = (integers(positions)?, self.shape.iter().product::<u64>());
                positions.iter().all(|&position| position < elements).then_some((positions, 1))
            }
            SparseLayout::Compressed { starts, others, by_column, blocked } => {
                let (starts, others) = (integers(starts)?, integers(others)?);
                let (height, width) = if *blocked { (self.values.shape()[1], self.values.shape()[2]) } else { (1, 1) };
                let block = |at: usize| {
                    let major = starts.partition_point(|&start| start <= at as u64).wrapping_sub(1) as u64;
                    let (row, column) = if *by_column { (others[at], major) } else { (major, others[at]) };
                    (0..height * width).map(move |cell| {
                        let (row, column) = (
                            row.checked_mul(height)?.checked_add(cell / width)?,
                            column.checked_mul(width)?.checked_add(cell % width)?,
                        );
                        Some(along(0, row)? + along(1, column)?)
                    })
                };
                (0..count).flat_map(block).collect::<Option<_>>().map(|runs| (runs, strides[1]))
            }
        })
    }

    fn load(&self) -> Result<Loaded> {
        let (runs, length) =
            self.runs()?.ok_or_else(|| Fault::damaged(&self.description, "a sparse index is out of range"))?;
        let mut places: Vec<_> = runs.into_iter().flat_map(|start| start..start + length).zip(0..).collect();
        places.sort_unstable();
        let mut values = vec![0; self.values.byte_len() as usize];
        self.values.read(&Region::whole(self.values.shape()), &mut values)?;
        Ok(Loaded { places, values })
    }

    /// Repeated coordinates add up.
    fn add(&self, total: &mut [u8], value: &[u8]) -> Result<()> {
        let dtype = self.values.dtype;
        let sum = dtype.number(total).parts().0 + dtype.number(value).parts().0;
        match (dtype, dtype.class()) {
            (Dtype::F64, _) => total.copy_from_slice(&sum.to_le_bytes()),
            (Dtype::F32, _) => total.copy_from_slice(&(sum as f32).to_le_bytes()),
            (_, Class::Signed | Class::Unsigned) if sum.abs() < 1e15 => {
                total.copy_from_slice(&(sum as i64).to_le_bytes()[..value.len()])
            }
            _ => {
                return Err(Fault::unsupported(
                    &self.description,
                    "it repeats a sparse index. Call coalesce() before saving.",
                ));
            }
        }
        Ok(())
    }
}

impl Compute for Sparse {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let Loaded { places, values } = self.loaded.get_or_init(|| self.load()).as_ref().map_err(Fault::clone)?;
        let (width, row_length) = (self.values.dtype.width(), region.extent.last().copied().unwrap_or(1));
        out.fill(0);
        for (row, index) in out.chunks_exact_mut(row_length as usize * width).zip(0..) {
            let start = region.position_in(&self.shape, index * row_length);
            let from_start = &places[places.partition_point(|&(position, _)| position < start)..];
            let mut previous = None;
            for &(position, stored) in from_start.iter().take_while(|(position, _)| *position < start + row_length) {
                let (element, value) =
                    (&mut row[(position - start) as usize * width..][..width], &values[stored * width..][..width]);
                if previous.replace(position) == Some(position) {
                    self.add(element, value)?;
                } else {
                    element.copy_from_slice(value);
                }
            }
        }
        Ok(())
    }
}
