//! The lazy tensors behind the operations of a term.

use std::sync::OnceLock;

use itertools::Itertools;
use samemodel_base::fault::Result;
use samemodel_tensor::model::{Compute, Dtype, Region, Tensor};

/// How many elements are read at a time for a norm.
const RUN: u64 = 1 << 18;

/// `function` of the operands' elements at each position, as f64. The operands have one shape.
pub fn pointwise(operands: Vec<Tensor>, function: impl Fn(&[f64]) -> f64 + Send + Sync + 'static) -> Tensor {
    Tensor::computed(Dtype::F64, operands[0].shape().into(), Pointwise { operands, function })
}

struct Pointwise<F> {
    operands: Vec<Tensor>,
    function: F,
}

impl<F: Fn(&[f64]) -> f64 + Send + Sync> Compute for Pointwise<F> {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let columns: Vec<_> = self.operands.iter().map(|it| it.read_f64(region)).try_collect()?;
        let mut row = vec![0.0; columns.len()];
        for (at, element) in out.as_chunks_mut().0.iter_mut().enumerate() {
            row.iter_mut().zip(&columns).for_each(|(value, column)| *value = column[at]);
            *element = (self.function)(&row).to_le_bytes();
        }
        Ok(())
    }
}

pub struct Broadcast(Tensor);

impl Broadcast {
    pub fn of(tensor: &Tensor, shape: &[u64]) -> Tensor {
        Tensor::computed(tensor.dtype, shape.into(), Self(tensor.clone()))
    }
}

impl Compute for Broadcast {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let mut inner = region.clone();
        for axis in self.0.shape().iter().positions(|&length| length == 1) {
            (inner.start[axis], inner.extent[axis]) = (0, 1);
        }
        let (mut bytes, mut run) = (self.0.read_buffer(&inner)?.to_vec(), self.0.dtype.width());
        for (&held, &wanted) in inner.extent.iter().zip(&region.extent).rev() {
            if held != wanted {
                bytes = bytes.chunks(run).flat_map(|run| run.repeat(wanted as usize)).collect();
            }
            run *= wanted as usize;
        }
        out.copy_from_slice(&bytes);
        Ok(())
    }
}

pub struct Rows(Tensor, Vec<u64>);

impl Rows {
    /// `None` unless `table` is a matrix that has these rows.
    pub fn of(table: &Tensor, rows: &[u64]) -> Option<Tensor> {
        let &[count, width] = table.shape() else { return None };
        let shape = [rows.len() as u64, width][..].into();
        rows.iter()
            .all(|&row| row < count)
            .then(|| Tensor::computed(table.dtype, shape, Self(table.clone(), rows.into())))
    }
}

impl Compute for Rows {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let mut columns = region.clone();
        (columns.start[0], columns.extent[0]) = (0, self.0.shape()[0]);
        let (table, width) = (self.0.read_buffer(&columns)?, region.extent[1] as usize * self.0.dtype.width());
        for (out, &row) in out.chunks_exact_mut(width).zip(&self.1[region.start[0] as usize..]) {
            out.copy_from_slice(&table[row as usize * width..][..width]);
        }
        Ok(())
    }
}

/// The Euclidean norms over all axes but one, which take a pass over the whole tensor and so are kept.
pub struct Norms {
    tensor: Tensor,
    axis: Option<usize>,
    norms: OnceLock<Result<Vec<f64>>>,
}

impl Norms {
    /// `shape` has the tensor's rank, and keeps at most one of its axes.
    pub fn of(tensor: &Tensor, shape: &[u64]) -> Option<Tensor> {
        let axis = shape.iter().positions(|&length| length != 1).at_most_one().ok()?;
        let norms = Self { tensor: tensor.clone(), axis, norms: OnceLock::new() };
        (tensor.elements() > 0).then(|| Tensor::computed(Dtype::F64, shape.into(), norms))
    }

    fn measure(&self) -> Result<Vec<f64>> {
        let (shape, total) = (self.tensor.shape(), self.tensor.elements());
        let (count, stride) = self.axis.map_or((1, 1), |axis| (shape[axis], shape[axis + 1..].iter().product()));
        let (mut squares, mut position) = (vec![0.0; count as usize], 0);
        while position < total {
            for value in self.tensor.read_f64(&Region::run_at(shape, position, RUN.min(total - position)))? {
                squares[(position / stride % count) as usize] += value * value;
                position += 1;
            }
        }
        Ok(squares.into_iter().map(f64::sqrt).collect())
    }
}

impl Compute for Norms {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let norms = self.norms.get_or_init(|| self.measure()).as_ref().map_err(Clone::clone)?;
        let start = self.axis.map_or(0, |axis| region.start[axis] as usize);
        out.as_chunks_mut().0.iter_mut().zip(&norms[start..]).for_each(|(out, norm)| *out = norm.to_le_bytes());
        Ok(())
    }
}
