//! Copies a region of elements between two strided layouts in memory.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use smallvec::SmallVec;

/// One axis of a copy. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub extent: usize,
    pub from: usize,
    pub to: usize,
}

pub fn axes(extent: &[u64], from: &[u64], to: &[u64]) -> SmallVec<[Axis; 4]> {
    let axis =
        |index: usize| Axis { extent: extent[index] as usize, from: from[index] as usize, to: to[index] as usize };
    (0..extent.len()).map(axis).collect()
}

/// Copies elements of `width` bytes.
pub fn copy(source: &[u8], target: &mut [u8], axes: &[Axis], width: usize) {
    let mut axes: SmallVec<[Axis; 4]> = axes.iter().copied().filter(|axis| axis.extent != 1).collect();
    // The axis that is contiguous in the source goes next to the innermost, to be transposed with it.
    if let Some(contiguous) = axes.iter().rev().skip(1).position(|axis| axis.from == 1) {
        let next_to_last = axes.len() - 2;
        axes.swap(next_to_last - contiguous, next_to_last);
    }
    match width {
        1 => copy_elements::<1>(source.as_chunks().0, target.as_chunks_mut().0, &axes),
        2 => copy_elements::<2>(source.as_chunks().0, target.as_chunks_mut().0, &axes),
        4 => copy_elements::<4>(source.as_chunks().0, target.as_chunks_mut().0, &axes),
        8 => copy_elements::<8>(source.as_chunks().0, target.as_chunks_mut().0, &axes),
        _ => copy_elements::<16>(source.as_chunks().0, target.as_chunks_mut().0, &axes),
    }
}

fn copy_elements<const W: usize>(source: &[[u8; W]], target: &mut [[u8; W]], axes: &[Axis]) {
    match *axes {
        [] => target[0] = source[0],
        [Axis { extent, from: 1, to: 1 }] => target[..extent].copy_from_slice(&source[..extent]),
        [Axis { extent, from, to }] => (0..extent).for_each(|index| target[index * to] = source[index * from]),
        [rows @ Axis { from: 1, .. }, columns @ Axis { to: 1, .. }] => {
            dispatch!(Level::new(), simd => transpose(simd, source, target, rows, columns));
        }
        [outer, ref inner @ ..] => {
            for index in 0..outer.extent {
                copy_elements(&source[index * outer.from..], &mut target[index * outer.to..], inner);
            }
        }
    }
}

const LINE: usize = 64;

/// Works in squares one cache line wide, through a small staging area: with the power-of-two strides
/// of real matrices, lines that were touched twice would already have been evicted.
#[inline(always)]
fn transpose<S: Simd, const W: usize>(simd: S, source: &[[u8; W]], target: &mut [[u8; W]], rows: Axis, columns: Axis) {
    let side = LINE / W;
    let (mut staged, mut turned) = ([[0u8; LINE]; LINE], [[0u8; LINE]; LINE]);
    for band in (0..rows.extent).step_by(4 * side) {
        for column in (0..columns.extent).step_by(side) {
            for row in (band..rows.extent.min(band + 4 * side)).step_by(side) {
                let (source, target) = (&source[column * columns.from + row..], &mut target[row * rows.to + column..]);
                let (height, width) = (side.min(rows.extent - row), side.min(columns.extent - column));
                if height < side || width < side || W > 4 {
                    for row in 0..height {
                        (0..width)
                            .for_each(|column| target[row * rows.to + column] = source[column * columns.from + row]);
                    }
                    continue;
                }
                for (index, line) in staged[..side].iter_mut().enumerate() {
                    line.copy_from_slice(source[index * columns.from..][..side].as_flattened());
                }
                transpose_square::<S, W>(simd, &staged, &mut turned);
                for (index, line) in turned[..side].iter().enumerate() {
                    target[index * rows.to..][..side].as_flattened_mut().copy_from_slice(line);
                }
            }
        }
    }
}

/// Interleaving the two halves of N vectors of N lanes, log2(N) times over, transposes them.
#[inline(always)]
fn transpose_square<S: Simd, const W: usize>(simd: S, from: &[[u8; LINE]; LINE], to: &mut [[u8; LINE]; LINE]) {
    let (vector, lanes) = (S::u8s::LEN, S::u8s::LEN / W);
    for down in 0..LINE / vector {
        for across in 0..LINE / vector {
            let mut vectors = [S::u8s::splat(simd, 0); LINE];
            for lane in 0..lanes {
                vectors[lane] = S::u8s::from_slice(simd, &from[down * lanes + lane][across * vector..][..vector]);
            }
            for _ in 0..lanes.ilog2() {
                let before = vectors;
                for index in 0..lanes / 2 {
                    (vectors[2 * index], vectors[2 * index + 1]) =
                        interleave::<S, W>(before[index], before[index + lanes / 2]);
                }
            }
            for lane in 0..lanes {
                vectors[lane].store_slice(&mut to[across * lanes + lane][down * vector..][..vector]);
            }
        }
    }
}

#[inline(always)]
fn interleave<S: Simd, const W: usize>(a: S::u8s, b: S::u8s) -> (S::u8s, S::u8s) {
    match W {
        1 => a.interleave(b),
        2 => {
            let (low, high) = a.bitcast::<S::u16s>().interleave(b.bitcast::<S::u16s>());
            (low.bitcast(), high.bitcast())
        }
        _ => {
            let (low, high) = a.bitcast::<S::u32s>().interleave(b.bitcast::<S::u32s>());
            (low.bitcast(), high.bitcast())
        }
    }
}
