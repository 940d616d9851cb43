//! The files of one commit, as a store.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use samemodel_base::bytes::remote::RemoteFile;
use samemodel_base::bytes::{Bytes, Folder, Listed, Place, Provenance, Store, local};
use samemodel_base::fault::{Code, Fault, Result};

use super::{BUCKETS, Repository, cache};
use crate::http::{HttpFile, Resolved};

#[derive(Clone)]
pub struct HubFile {
    /// A commit that holds the file. A bucket has none, and this is empty.
    pub(super) commit: Arc<str>,
    pub(super) size: u64,
    /// Git's id of the content or, for a large file, of its pointer. In a bucket, its Xet hash.
    pub(super) oid: String,
    pub(super) sha256: Option<String>,
    /// The cached copy, or why there is none to use. It is hashed once, and stays open.
    copy: Arc<OnceLock<Result<Result<Bytes>>>>,
    resolved: Resolved,
}

impl HubFile {
    pub fn has_content_of(&self, other: &Self) -> bool {
        (self.size, &self.oid, &self.sha256) == (other.size, &other.oid, &other.sha256)
    }
}

#[derive(Clone)]
pub struct Snapshot {
    repository: Repository,
    /// As the user would write it.
    pub name: String,
    pub commit: Arc<str>,
    /// By path.
    pub files: BTreeMap<String, HubFile>,
    /// `files` are those that happen to be cached, not the Hub's listing.
    pub(super) may_be_partial: bool,
}

impl Snapshot {
    pub(super) fn empty(repository: &Repository, revision: &str, commit: String) -> Self {
        let name = repository.describe(revision);
        Self {
            repository: repository.clone(),
            name,
            commit: commit.into(),
            files: BTreeMap::new(),
            may_be_partial: false,
        }
    }

    pub(super) fn add(&mut self, path: String, size: u64, oid: String, sha256: Option<String>) {
        let (commit, copy, resolved) = (self.commit.clone(), Arc::default(), Resolved::default());
        self.files.insert(path, HubFile { commit, size, oid, sha256, copy, resolved });
    }

    pub fn into_folder(self) -> Folder {
        Folder::root(Arc::new(self))
    }

    pub(super) fn locate(self, path: &str) -> Result<Place> {
        let is_folder = path.is_empty() || self.below(path).next().is_some();
        let root = self.into_folder();
        if is_folder {
            return Ok(Place::Folder(root.subfolder(path)?));
        }
        let parent = path.rsplit_once('/').map_or("", |(parent, _)| parent);
        Ok(Place::File(root.open(path)?, root.subfolder(parent)?))
    }

    /// The paths inside `folder`, relative to it.
    fn below(&self, folder: &str) -> impl Iterator<Item = &str> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        self.files.range(prefix.clone()..).map_while(move |(path, _)| path.strip_prefix(&prefix))
    }
}

impl Store for Snapshot {
    fn list(&self, path: &str) -> Result<Vec<Listed>> {
        let listed = |path: &str| match path.split_once('/') {
            Some((folder, _)) => Listed { name: folder.to_owned(), is_folder: true },
            None => Listed { name: path.to_owned(), is_folder: false },
        };
        Ok(self.below(path).map(listed).dedup().collect())
    }

    fn open(&self, path: &str) -> Result<Bytes> {
        let (name, Repository { client, id }) = (self.describe(path), &self.repository);
        let Some(file) = self.files.get(path) else {
            let place = if client.settings.is_offline { "is not in the local cache" } else { "does not exist" };
            return Err(Fault::error(Code::NotFound, format!("{name} {place}. Check the path.")));
        };
        let provenance = file.sha256.as_deref().and_then(Provenance::of_file);
        let open_copy = || {
            let Some(cached) = cache::find(&self.repository, path, file) else { return Ok(Err(cache::absent(&name))) };
            let copy = local::open_as(&cached, name.clone(), provenance.clone())?;
            let is_usable = !client.settings.hashes_cache || cache::is_true(&*copy, file, &client.progress)?;
            Ok(if is_usable { Ok(copy) } else { Err(cache::damaged(&name)) })
        };
        match file.copy.get_or_init(open_copy).clone()? {
            Err(_) if !client.settings.is_offline => {}
            copy => return copy,
        }
        let repository = id.to_string();
        let commit = Some(&*file.commit).filter(|_| id.kind != BUCKETS);
        let url = self.repository.url(repository.split('/').chain(["resolve"]).chain(commit).chain(path.split('/')));
        let source = HttpFile::pinned(client.clone(), name.clone(), url, file.size, file.resolved.clone());
        let source = Arc::new(if commit.is_some() { source } else { source.replaceable(file.oid.clone()) });
        Ok(Arc::new(RemoteFile { name, len: file.size, provenance, source, blocks: client.blocks.clone() }))
    }

    fn describe(&self, path: &str) -> String {
        if path.is_empty() { self.name.clone() } else { format!("{}/{path}", self.name) }
    }

    fn is_remote(&self) -> bool {
        !self.repository.client.settings.is_offline
    }

    fn may_be_partial(&self) -> bool {
        self.may_be_partial
    }

    fn commit(&self) -> Option<&str> {
        Some(&*self.commit).filter(|commit| !commit.is_empty())
    }
}
