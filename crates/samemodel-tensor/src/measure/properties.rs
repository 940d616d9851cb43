//! Seeded property tests: the kernels and the strided reads against plain scalar versions.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use samemodel_base::bytes::Memory;

use super::difference::Rounding;
use super::*;
use crate::model::{Dims, Groups, Packing, Region, Scaled, Scaling, Storage, View, decode, unravel};

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// SplitMix64, since proptest is slow to make a million values one by one.
fn noise(seed: u64) -> impl FnMut() -> u64 {
    let mut state = seed;
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
    }
}

fn tensor(dtype: Dtype, shape: &[u64], data: Vec<u8>) -> Tensor {
    Tensor::contiguous("t", dtype, shape.into(), Memory::blob("t", data), 0).unwrap()
}

fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    tensor.read_buffer(&Region::whole(tensor.shape())).unwrap().to_vec()
}

fn floats(dtype: Dtype, values: &[f64]) -> Tensor {
    let wide = tensor(Dtype::F64, &[values.len() as u64], values.iter().flat_map(|it| it.to_le_bytes()).collect());
    tensor(dtype, wide.shape(), bytes_of(&wide.cast(dtype).unwrap()))
}

fn scalar_difference(expected: &Tensor, actual: &Tensor, tolerance: Tolerance) -> Difference {
    let (ours, theirs) = (bytes_of(expected), bytes_of(actual));
    let (mut difference, rounding) = (Difference::default(), Rounding::of_cast(expected.dtype, actual.dtype));
    for ((ours, theirs), position) in expected.dtype.numbers(&ours).zip(actual.dtype.numbers(&theirs)).zip(0..) {
        difference.add(position, ours, theirs, rounding, tolerance);
    }
    difference
}

fn assert_matches_scalar(expected: &Tensor, actual: &Tensor, tolerance: Tolerance) {
    let meter = Meter::new(Progress::default());
    let found = meter.differences(&[Comparison::new(expected, actual, tolerance)]).unwrap()[0];
    let wanted = scalar_difference(expected, actual, tolerance);
    assert_eq!((found.values_differ, found.failing(tolerance)), (wanted.values_differ, wanted.failing(tolerance)));
    let agrees = meter.prove(&[Claim::agrees(expected.clone(), actual.clone(), tolerance)]).unwrap();
    assert_eq!(agrees, [wanted.failing(tolerance).count == 0]);
    if wanted.failing(tolerance).count == 0 {
        return;
    }
    let exact =
        |it: &Difference| (it.beyond, it.unexplained, it.non_finite, it.overflowed, it.max_absolute, it.max_relative);
    assert_eq!(exact(&found), exact(&wanted));
    let sums = |it: &Difference| [it.sums.absolute_error, it.sums.expected_squared, it.sums.actual_squared];
    for (found, wanted) in sums(&found).into_iter().zip(sums(&wanted)) {
        assert!(found == wanted || (found - wanted).abs() <= 1e-9 * wanted, "{found} against {wanted}");
    }
}

fn wide_float() -> impl Strategy<Value = Dtype> {
    prop::sample::select(&[Dtype::F64, Dtype::F32, Dtype::F16, Dtype::Bf16][..])
}

fn tolerance() -> impl Strategy<Value = Tolerance> {
    let bound = || prop::sample::select(&[0.0, 0.0, 1e-3, 0.0078125, 0.5][..]);
    (bound(), bound(), any::<bool>()).prop_map(|(absolute, relative, allow_rounding)| Tolerance {
        absolute,
        relative,
        allow_rounding,
        allow_quantized: false,
    })
}

/// Just around the edges of vectors, blocks and tiles.
fn length() -> impl Strategy<Value = usize> {
    (prop::sample::select(&[4usize, 8, 1024, 2048, 16_384, 32_768, 65_536][..]), 0..7usize)
        .prop_map(|(edge, by)| edge + by - 3)
}

const AWKWARD: [f64; 12] =
    [0.0, -0.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 65519.0, 65520.0, 1e30, 3.4e38, 1e-7, 1e-40, 1.00390625];

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn edited_floats_match_the_scalar_definition(
        (from, to, tolerance, length, seed) in (wide_float(), wide_float(), tolerance(), length(), any::<u64>()),
        edits in prop::collection::vec((0..3usize, -3..3i64, 0..7usize, 0..AWKWARD.len()), 0..4),
    ) {
        let mut next = noise(seed);
        let values: Vec<_> = (0..length).map(|_| (next() >> 11) as f64 / 2f64.powi(51) - 2.0).collect();
        let source = floats(from, &values).read_f64(&Region::whole(&[length as u64])).unwrap();
        let mut sides = [source.clone(), source];
        for (side, by, edge, value) in edits {
            let at = ([0, 4, 1024, 16_384, 32_768, 65_536, length][edge] as i64 + by).rem_euclid(length as i64) as usize;
            sides.iter_mut().enumerate().filter(|(it, _)| side == 2 || side == *it).for_each(|(_, values)| values[at] = AWKWARD[value]);
        }
        assert_matches_scalar(&floats(from, &sides[0]), &floats(to, &sides[1]), tolerance);
    }

    #[test]
    fn any_bits_of_any_dtype_match_the_scalar_definition(
        (from, to) in (prop::sample::select(Dtype::ALL), prop::sample::select(Dtype::ALL)),
        (tolerance, length, seed) in (tolerance(), 1..2100u64, any::<u64>()),
    ) {
        let to = if from.is_comparable_with(to) { to } else { from };
        let mut next = noise(seed);
        let [expected, actual] = [from, to].map(|dtype| tensor(dtype, &[length], (0..length * dtype.width() as u64).map(|_| (next() >> 32) as u8).collect()));
        assert_matches_scalar(&expected, &actual, tolerance);
    }

    #[test]
    fn strided_reads_match_indexing(
        dtype in prop::sample::select(&[Dtype::U8, Dtype::I16, Dtype::U32, Dtype::I64, Dtype::C128][..]),
        axes in prop::collection::vec((prop_oneof![1..5u64, 30..70u64], prop_oneof![0..4u64, 60..80u64, 300..1500u64]), 0..4),
        (offset, seed) in (0..9u64, any::<u64>()),
    ) {
        let (shape, strides): (Dims, Dims) = axes.iter().copied().unzip();
        let (width, mut next) = (dtype.width(), noise(seed));
        let span = 1 + axes.iter().map(|(length, stride)| (length - 1) * stride).sum::<u64>();
        let data: Vec<u8> = (0..(offset + span * width as u64).div_ceil(8)).flat_map(|_| next().to_le_bytes()).collect();
        let storage = Storage::little_endian(Memory::blob("t", data.clone()));
        let view = Tensor::stored("t", dtype, shape.clone(), View { storage, offset, strides: strides.clone() }).unwrap();
        let indexed: Vec<u8> = (0..view.elements()).flat_map(|position| {
            let element: u64 = unravel(position, &shape).iter().zip(&strides).map(|(at, stride)| at * stride).sum();
            &data[offset as usize + element as usize * width..][..width]
        }).copied().collect();
        prop_assert!(bytes_of(&view) == indexed);

        let start = next() % view.elements();
        prop_assert!(bytes_of(&view.flattened().slice(0, start, view.elements() - start)) == indexed[start as usize * width..]);
        if let Some(axis) = next().checked_rem(shape.len() as u64).map(|axis| axis as usize) {
            let cut = next() % shape[axis];
            let joined = Tensor::concatenated(&[view.slice(axis, 0, cut), view.slice(axis, cut, shape[axis] - cut)], axis).unwrap();
            prop_assert!(bytes_of(&joined) == indexed);
            prop_assert!(bytes_of(&joined.transposed()) == bytes_of(&tensor(dtype, &shape, indexed).transposed()));
        }
    }
}

#[test]
fn a_transposed_view_is_compared_across_tiles_and_tasks() {
    let (rows, columns, mut next) = (2100, 2500, noise(1));
    let data: Vec<u8> = (0..rows * columns / 2).flat_map(|_| (next() & 0x3fff_ffff_3fff_ffff).to_le_bytes()).collect();
    let view = tensor(Dtype::F32, &[columns, rows], data.clone()).transposed();
    let element = |position: u64| &data[(position % columns * rows + position / columns) as usize * 4..][..4];
    let mut plain: Vec<u8> = Vec::new();
    (0..rows * columns).for_each(|position| plain.extend_from_slice(element(position)));
    // The later tile holds the earlier position.
    let changed = [3 * columns + 2400, 900 * columns + 5, rows * columns - 1];
    changed.iter().for_each(|&position| plain[position as usize * 4] ^= 1);
    let plain = tensor(Dtype::F32, &[rows, columns], plain);

    let measure = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| {
            Meter::new(Progress::default())
                .differences(&[Comparison::new(&view, &plain, Tolerance::default())])
                .unwrap()[0]
        })
    };
    let found = measure(1);
    assert_eq!((found.beyond.count, found.beyond.first, found.beyond.last), (3, changed[0], changed[2]));
    assert_eq!(found, measure(5));
}

#[test]
fn fast_decoding_and_rounding_match_the_format_parameters() {
    let mut next = noise(2);
    for dtype in [Dtype::F16, Dtype::Bf16] {
        let format = dtype.float().unwrap();
        let patterns: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let mut fast = vec![0.0; 1 << 16];
        decode::to_f64(dtype, &patterns, &mut fast);
        for (bits, value) in (0..).zip(fast) {
            assert!(format.decode(bits).to_bits() == value.to_bits() || value.is_nan() && format.decode(bits).is_nan());
            // Halfway to the next value, where rounding is hardest, and anywhere.
            for input in [(value + format.spacing(value) / 2.0) as f32, f32::from_bits(next() as u32)] {
                let mut rounded = [input];
                decode::round(format, &mut rounded);
                assert!(f64::from(rounded[0]) == format.round(input.into()) || input.is_nan(), "{input:e} as {dtype}");
            }
        }
    }
}

/// 4-bit codes in groups of 32, with the words and the scales stored by rows, or transposed as GPTQ does.
fn packed(codes: &[u8], scales: &[f64], [rows, columns]: [u64; 2], is_across: bool) -> Tensor {
    let stored = |it: Tensor| match is_across {
        true => tensor(it.dtype, it.transposed().shape(), bytes_of(&it.transposed())).transposed(),
        false => it,
    };
    let words = tensor(Dtype::I32, &[rows, columns / 8], codes.chunks(2).map(|it| it[0] | it[1] << 4).collect());
    let scales = tensor(Dtype::F32, &[rows, columns / 32], bytes_of(&floats(Dtype::F32, scales)));
    let mut codes = stored(words).codes(Packing::Rows, 4, columns, Dtype::U8).unwrap();
    codes.encoding = Some("4-bit");
    let (zeros, groups) = (Some(Tensor::filled(scales.shape(), 8.0)), Groups::of_runs(codes.shape(), 32));
    Scaled { codes, scales: stored(scales), zeros, groups }.into_tensor().unwrap()
}

#[test]
fn packed_codes_are_judged_alike_in_either_order_of_storage() {
    let (mut random, shape @ [rows, columns]) = (noise(1), [70, 1056]);
    let scales: Vec<f64> = (0..rows * columns / 32).map(|_| (1 + random() % 4) as f64 / 64.0).collect();
    let codes: Vec<u8> = (0..rows * columns).map(|_| (random() % 16) as u8).collect();
    let value =
        |(at, code): (usize, &u8)| (f64::from(*code) - 8.0 + (random() % 9) as f64 / 10.0 - 0.4) * scales[at / 32];
    let values: Vec<f64> = codes.iter().enumerate().map(value).collect();
    let (meter, tolerance) = (Meter::new(Progress::default()), Tolerance::UP_TO_A_CAST);
    // A step too far for rounding, which calibration may go, and one that is too far for either.
    for (steps, is_calibrated, failing) in
        [(0.0, false, 0), (1.0, false, 1), (1.0, true, 0), (6.0, true, 0), (900.0, true, 32)]
    {
        let (mut values, at) = (values.clone(), 40_001);
        values[at] += steps * scales[at / 32];
        let source = tensor(Dtype::F32, &shape, bytes_of(&floats(Dtype::F32, &values)));
        for is_across in [false, true] {
            let export = packed(&codes, &scales, shape, is_across);
            let scaling = export.scaling().map(|it| Scaling { is_calibrated, ..it.clone() });
            let export = export.with_scaling(scaling);
            let found = meter.differences(&[Comparison::new(&source, &export, tolerance)]).unwrap()[0];
            let wanted = scalar_difference(&source, &export, tolerance);
            let marks = found.unexplained;
            assert!(
                marks.count.min(1) == failing.min(1) && marks.count <= failing,
                "{steps} steps, {is_across}: {found:?}"
            );
            assert!(failing == 0 || (marks.first..=marks.last).contains(&(at as u64)));
            assert_eq!(found.beyond, wanted.beyond);
            assert!((found.max_relative / wanted.max_relative - 1.0).abs() < 1e-6);
            assert!((found.sums.relative_error() / wanted.sums.relative_error() - 1.0).abs() < 1e-4);
        }
    }
}
