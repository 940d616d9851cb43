//! Computes the SHA-256 of whole files. A file cannot be split among threads, so each thread takes the largest one
//! left.

use std::cmp::Reverse;

use itertools::Itertools;
use rayon::prelude::*;
use ring::digest::{Context, SHA256};
use samemodel_base::bytes::{Bytes, Prefetch, with_threads_for};
use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;

use super::sweep::TASK_BYTES;
use super::tiling::STREAMING_BYTES;
use crate::model::scratch;

pub fn measure(files: &[Bytes], progress: &Progress) -> Result<Vec<String>> {
    let published = |file: &Bytes| file.provenance().and_then(|it| it.published_sha256());
    let unknown = || files.iter().filter(|file| published(file).is_none());
    progress.add_work(unknown().map(|file| file.len()).fold(0, u64::saturating_add));
    let mut prefetch = Prefetch::default();
    unknown().for_each(|file| file.announce(0..0, &mut prefetch));

    let queue = files.iter().enumerate().sorted_by_key(|(_, file)| Reverse(file.len()));
    let digest = |(at, file)| (at, published(file).map_or_else(|| read(file, progress), Ok));
    let digests: Vec<_> = with_threads_for(prefetch.is_remote(), || queue.par_bridge().map(digest).collect());
    digests.into_iter().sorted_by_key(|(at, _)| *at).map(|(_, digest)| digest).collect()
}

fn read(file: &Bytes, progress: &Progress) -> Result<String> {
    let (mut context, mut buffer) = (Context::new(&SHA256), scratch::buffer(STREAMING_BYTES as usize));
    for start in (0..file.len()).step_by(TASK_BYTES as usize) {
        progress.check_not_cancelled()?;
        let end = file.len().min(start.saturating_add(TASK_BYTES));
        let _held = Prefetch::fetch(|prefetch| file.announce(start..end, prefetch))?;
        for offset in (start..end).step_by(buffer.len()) {
            let piece = &mut buffer[..STREAMING_BYTES.min(end - offset) as usize];
            file.read_at(offset, piece)?;
            context.update(piece);
        }
        progress.advance(end - start);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
