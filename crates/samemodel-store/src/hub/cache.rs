//! The cache that the `huggingface_hub` client keeps. It is only ever read.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use itertools::Itertools;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use samemodel_base::bytes::{Blob, Folder, Place, local};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_base::progress::Progress;
use serde::Deserialize;

use super::{HubFile, Repository, Snapshot, is_hash};

const STEP: u64 = 1 << 20;

fn folder(Repository { client, id }: &Repository) -> Option<PathBuf> {
    let name = format!("{}--{}", id.kind, id.name.replace('/', "--"));
    client.settings.may_sign_in.then(|| client.settings.cache.join(name))
}

pub fn absent(name: &str) -> Fault {
    let advice = "Unset it, or fetch the model with `hf download` first.";
    Fault::error(Code::Offline, format!("{name} is not in the local cache, and HF_HUB_OFFLINE is set. {advice}"))
}

pub fn damaged(name: &str) -> Fault {
    let advice = "Unset HF_HUB_OFFLINE, or fetch it again with `hf download --force-download`.";
    Fault::error(Code::Cache, format!("The cached copy of {name} does not have the Hub's hash. {advice}"))
}

/// Whether a copy holds what the Hub's listing says. Without a listing, the copy itself is all that is spoken of.
pub fn is_true(copy: &dyn Blob, file: &HubFile, progress: &Progress) -> Result<bool> {
    let (mut context, stated) = match &file.sha256 {
        Some(sha256) => (Context::new(&SHA256), sha256),
        None if file.oid.is_empty() => return Ok(true),
        None => (Context::new(&SHA1_FOR_LEGACY_USE_ONLY), &file.oid),
    };
    if file.sha256.is_none() {
        context.update(format!("blob {}\0", copy.len()).as_bytes());
    }
    let mut buffer = vec![0; STEP.min(copy.len()) as usize];
    for offset in (0..copy.len()).step_by(STEP as usize) {
        progress.check_not_cancelled()?;
        let piece = &mut buffer[..STEP.min(copy.len() - offset) as usize];
        copy.read_at(offset, piece)?;
        context.update(piece);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).join("").eq_ignore_ascii_case(stated))
}

/// A copy of the right size. A blob is named after its content, so one that another commit brought will do.
pub fn find(repository: &Repository, path: &str, file: &HubFile) -> Option<PathBuf> {
    let (folder, etag) = (folder(repository)?, file.sha256.as_ref().unwrap_or(&file.oid));
    let stays_inside = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    let blob = is_hash(etag).then(|| folder.join("blobs").join(etag));
    let copy = stays_inside.then(|| folder.join("snapshots").join(&*file.commit).join(path));
    blob.into_iter().chain(copy).find(|path| fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() == file.size))
}

#[derive(Deserialize)]
struct Tree {
    files: BTreeMap<String, TreeEntry>,
}

#[derive(Deserialize)]
struct TreeEntry {
    size: u64,
    blob_id: String,
    lfs_sha256: Option<String>,
}

/// What the cache knows of a revision: the Hub's own listing if that was saved, or else the files that are here.
pub fn snapshot(repository: &Repository, revision: &str) -> Result<Snapshot> {
    let absent = || absent(&repository.describe(revision));
    let Ok(Place::Folder(cache)) = local::locate(&folder(repository).ok_or_else(absent)?) else { return Err(absent()) };
    let text = |path: String| cache.open(&path).and_then(|file| file.read_text()).ok();
    let commit = text(format!("refs/{revision}")).map_or(revision.to_owned(), |commit| commit.trim().to_owned());
    if !is_hash(&commit) {
        return Err(absent());
    }
    let mut snapshot = Snapshot::empty(repository, revision, commit.clone());
    match text(format!("trees/{commit}.json")).and_then(|text| serde_json::from_str::<Tree>(&text).ok()) {
        Some(tree) => {
            tree.files.into_iter().for_each(|(path, it)| snapshot.add(path, it.size, it.blob_id, it.lfs_sha256));
        }
        None => {
            snapshot.may_be_partial = true;
            add_files(&mut snapshot, &cache.subfolder(&format!("snapshots/{commit}"))?, "").map_err(|_| absent())?
        }
    }
    Ok(snapshot)
}

fn add_files(snapshot: &mut Snapshot, folder: &Folder, prefix: &str) -> Result<()> {
    limits::NESTING.check(&snapshot.name, prefix.matches('/').count() as u64)?;
    for listed in folder.list()? {
        let path = format!("{prefix}{}", listed.name);
        if listed.is_folder {
            add_files(snapshot, &folder.subfolder(&listed.name)?, &format!("{path}/"))?;
        } else {
            snapshot.add(path, folder.open(&listed.name)?.len(), String::new(), None);
        }
    }
    Ok(())
}
