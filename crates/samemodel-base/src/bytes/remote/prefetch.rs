//! The ranges that one task is about to read, and the few requests that cover them.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;
use rayon::prelude::*;

use super::Source;
use super::downloaded::Downloaded;
use super::window::{self, Held, Request};
use crate::fault::Result;

/// Passing over a gap this small is quicker than another request.
const REQUEST_GAP: u64 = 256 << 10;
/// Wrappers that do not yet know exactly where their bytes lie overstate by less than this.
const OVERLAP: u64 = 4 << 10;
/// Below this, a range is a record's header, which is read once however often it is announced.
const HEADER_BYTES: u64 = 64;
/// Smaller requests are kept in memory, which frees their connection.
const LEAST_STREAMED: u64 = 1 << 20;
/// A little more than a task of the reading loop.
const MOST_KEPT: u64 = 17 << 20;

/// A range, with its place in the order of reading.
type Wanted = (Range<u64>, usize);

#[derive(Default)]
pub struct Prefetch {
    files: Vec<(Arc<dyn Source>, Vec<Wanted>)>,
    headers: HashSet<(usize, u64, u64)>,
    /// Something that was announced can only be read from its start on, so threads cannot share it.
    pub is_sequential: bool,
}

impl Prefetch {
    pub(super) fn add(&mut self, source: &Arc<dyn Source>, range: Range<u64>) {
        let file = self.files.iter().position(|(known, _)| Arc::ptr_eq(known, source)).unwrap_or_else(|| {
            self.files.push((source.clone(), Vec::new()));
            self.files.len() - 1
        });
        let length = range.end.saturating_sub(range.start);
        if length >= HEADER_BYTES || length > 0 && self.headers.insert((file, range.start, length)) {
            let ranges = &mut self.files[file].1;
            ranges.push((range, ranges.len()));
        }
    }

    /// Whether anything that was announced lies behind a network.
    pub fn is_remote(&self) -> bool {
        !self.files.is_empty()
    }

    /// Requests what is announced, in parallel. The answers serve this thread's reads until the result is dropped.
    pub fn fetch(announce: impl FnOnce(&mut Self)) -> Result<Held> {
        let mut prefetch = Self::default();
        announce(&mut prefetch);
        let (mut requests, mut room) = (Vec::new(), MOST_KEPT);
        for (source, mut ranges) in prefetch.files {
            ranges.sort_by_key(|(range, turn)| (range.start, *turn));
            for group in neighbours(&ranges) {
                let pieces = joined(group);
                let bytes = pieces.iter().map(|piece| piece.end - piece.start).sum();
                let is_kept = bytes <= room && (bytes < LEAST_STREAMED || !is_read_in_order(group));
                room -= if is_kept { bytes } else { 0 };
                requests.push(Request { source: source.clone(), pieces, is_kept });
            }
        }
        window::hold(requests)
    }

    /// Copies what is announced to temporary files, which serve every thread's reads until the result is dropped.
    pub fn download(announce: impl FnOnce(&mut Self)) -> Result<Vec<Downloaded>> {
        let mut prefetch = Self::default();
        announce(&mut prefetch);
        let download = |(source, mut ranges): (_, Vec<Wanted>)| {
            ranges.sort_by_key(|(range, _)| range.start);
            let span = |group: &[Wanted]| group[0].0.start..group.iter().map(|it| it.0.end).max().unwrap_or(0);
            Downloaded::new(source, neighbours(&ranges).map(span).collect())
        };
        prefetch.files.into_par_iter().map(download).collect()
    }
}

/// Splits sorted ranges at the gaps that are worth another request.
fn neighbours(mut ranges: &[Wanted]) -> impl Iterator<Item = &[Wanted]> {
    std::iter::from_fn(move || {
        let mut end = ranges.first()?.0.end;
        let is_near = |(range, _): &&Wanted| {
            let is_near = range.start <= end.saturating_add(REQUEST_GAP);
            end = end.max(range.end);
            is_near
        };
        ranges.split_off(..ranges.iter().take_while(is_near).count())
    })
}

fn joined(sorted: &[Wanted]) -> Vec<Range<u64>> {
    let mut pieces: Vec<Range<u64>> = Vec::new();
    for (range, _) in sorted {
        match pieces.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => pieces.push(range.clone()),
        }
    }
    pieces
}

fn is_read_in_order(sorted: &[Wanted]) -> bool {
    sorted.array_windows().all(|[(earlier, turn), (later, next_turn)]| {
        turn < next_turn && earlier.start < later.start && earlier.end <= later.start.saturating_add(OVERLAP)
    })
}
