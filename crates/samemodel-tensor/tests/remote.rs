//! Tensors that are read from a remote file.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use samemodel_base::bytes::remote::*;
use samemodel_base::bytes::{Bytes, Provenance, Slice};
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{Dtype, Region, Tensor};
use smallvec::smallvec;

fn byte_at(offset: u64) -> u8 {
    (offset % 251) as u8
}

/// Logs its requests, and holds its readers to the rules of a stream.
#[derive(Default)]
struct Logged(Mutex<Vec<Range<u64>>>);

impl Source for Logged {
    fn open(self: Arc<Self>, range: Range<u64>) -> Result<Box<dyn Stream>> {
        self.0.lock().unwrap().push(range.clone());
        Ok(Box::new(Unread(range)))
    }
}

struct Unread(Range<u64>);

impl Stream for Unread {
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        assert!(self.0.start <= offset && offset + buffer.len() as u64 <= self.0.end);
        self.0.start = offset + buffer.len() as u64;
        buffer.iter_mut().zip(offset..).for_each(|(byte, offset)| *byte = byte_at(offset));
        Ok(())
    }
}

fn remote(len: u64, sha256: &str) -> (Bytes, Arc<Logged>) {
    let (log, provenance) = (Arc::new(Logged::default()), Provenance::of_file(sha256));
    (Arc::new(RemoteFile { name: "x".into(), len, provenance, source: log.clone(), blocks: Arc::default() }), log)
}

fn matrix(file: &Bytes, side: u64, offset: u64) -> Tensor {
    Tensor::contiguous("x", Dtype::U8, smallvec![side, side], file.clone(), offset).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]
    #[test]
    fn reads_are_right_whatever_was_announced(
        ranges in prop::collection::vec((0..3u64 << 20, prop_oneof![0..100u64, 0..1u64 << 20], any::<bool>()), 1..10),
        is_sorted: bool,
    ) {
        let (file, _) = remote(4 << 20, "");
        let mut announced: Vec<_> = ranges.iter().filter(|(.., is_announced)| *is_announced).collect();
        if is_sorted {
            announced.sort();
        }
        let announce = |prefetch: &mut Prefetch| announced.iter().for_each(|(at, len, _)| file.announce(*at..at + len, prefetch));
        let _held = Prefetch::fetch(announce).unwrap();
        for &(offset, len, _) in &ranges {
            let mut buffer = vec![0; len as usize];
            file.read_at(offset, &mut buffer).unwrap();
            prop_assert!(buffer.into_iter().eq((offset..offset + len).map(byte_at)));
        }
    }
}

#[test]
fn a_corner_of_a_huge_matrix_takes_one_small_request() {
    let (file, log) = remote(1 << 32, "");
    let corner = matrix(&file, 1 << 16, 0).window(&Region::whole(&[8, 8]));
    let claim = Claim::agrees(corner.transposed(), corner, Tolerance::default());
    assert_eq!(Meter::new(Progress::default()).prove(&[claim]).unwrap(), [false]);
    assert_eq!(*log.0.lock().unwrap(), [Range { start: 0, end: (7 << 16) + 8 }]);
}

#[test]
fn only_the_same_view_of_the_same_content_is_a_copy() {
    let file = |sha256: &str| remote(1000, sha256).0;
    let (one, twin) = (file(&"a".repeat(64)), file(&"a".repeat(64)));
    let original = matrix(&one, 4, 0);
    assert!(original.is_copy_of(&matrix(&twin, 4, 0)));
    let mut other_dtype = matrix(&twin, 4, 0);
    other_dtype.dtype = Dtype::I8;
    for other in [
        matrix(&file(&"b".repeat(64)), 4, 0),
        matrix(&twin, 4, 1),
        matrix(&twin, 4, 0).transposed(),
        matrix(&twin, 4, 0).slice(0, 0, 2),
        matrix(&Slice::of(&twin, 1, 16).unwrap(), 4, 0),
        other_dtype,
    ] {
        assert!(!original.is_copy_of(&other));
    }
    assert!(!matrix(&file("no digest"), 4, 0).is_copy_of(&matrix(&file("no digest"), 4, 0)));
}

#[test]
fn reads_that_overlap_a_little_share_one_stream() {
    let (file, log) = remote(4 << 20, "");
    let _held = Prefetch::fetch(|prefetch| file.announce(0..4 << 20, prefetch)).unwrap();
    for (offset, len) in [(0, 600), (100, 30), (550, 100_000), (100_000, 700), (200_000, 10), (200_005, 10)] {
        let mut buffer = vec![0; len];
        file.read_at(offset, &mut buffer).unwrap();
        assert!(buffer.into_iter().eq((offset..).take(len).map(byte_at)));
    }
    assert_eq!(log.0.lock().unwrap().len(), 1);
}
