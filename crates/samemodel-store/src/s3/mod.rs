//! `s3://bucket/key`: a bucket as a store.

mod client;
mod download;
mod profile;
mod refusal;
mod settings;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use client::Client;
use download::Object;
use foldhash::HashSet;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;

use crate::bucket::{is_bucket, s3_name};
use samemodel_base::bytes::remote::{Blocks, RemoteFile};
use samemodel_base::bytes::{Bytes, Folder, Listed, Place, Store};

/// `address` is what follows `s3://`.
pub fn locate(address: &str, progress: &Progress) -> Result<Place> {
    let (name, path) = address.split_once('/').unwrap_or((address, ""));
    if !is_bucket(name) {
        let message = "An S3 address has the form s3://bucket/key. Credentials go in the environment or a profile.";
        return Err(Fault::error(Code::Usage, message));
    }
    let client = Arc::new(Client::connect(name, progress)?);
    let bucket = Bucket { name: name.to_owned(), client, blocks: Arc::default(), seen: Mutex::default() };
    let root = Folder::root(Arc::new(bucket));
    // The user wrote this name, so a wrong one says nothing of the model.
    let folder = root.subfolder(path.trim_end_matches('/')).map_err(|_| odd_key(&s3_name(address)))?;
    // Keys have no folders, so a name without a final slash may be either, or an empty object that marks the folder.
    let object = (!path.is_empty() && !path.ends_with('/')).then(|| root.open(path));
    let as_file = |object: Result<Bytes>| Ok(Place::File(object?, root.subfolder(parent(path))?));
    let may_be_folder = |object: &Result<Bytes>| match object {
        Ok(file) => file.is_empty(),
        Err(fault) => [Code::NotFound, Code::Denied].contains(&fault.code),
    };
    match object {
        Some(object) if !may_be_folder(&object) => as_file(object),
        _ if !folder.list()?.is_empty() => Ok(Place::Folder(folder)),
        object => as_file(object.unwrap_or_else(|| Err(absent(&folder.name())))),
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn absent(name: &str) -> Fault {
    Fault::error(Code::NotFound, format!("{name} does not exist. Check the bucket and the key."))
}

fn odd_key(name: &str) -> Fault {
    let why = "a key in or below it has an empty part (`//`), a part that is only dots, or a control character.";
    Fault::unsupported(name, why)
}

struct Bucket {
    name: String,
    client: Arc<Client>,
    blocks: Arc<Blocks>,
    seen: Mutex<Seen>,
}

/// The first answer about each key stands, so that a command sees one state of it.
#[derive(Default)]
struct Seen {
    listings: BTreeMap<String, Vec<Listed>>,
    objects: BTreeMap<String, Arc<Object>>,
}

impl Bucket {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(&self, path: &str) -> Result<Key> {
        Key::parse(path).map_err(|_| odd_key(&self.describe(path)))
    }

    fn pin(&self, seen: &mut Seen, found: ObjectMeta) -> Arc<Object> {
        let path = found.location.to_string();
        let object = || Arc::new(Object { client: self.client.clone(), name: self.describe(&path), pinned: found });
        seen.objects.entry(path.clone()).or_insert_with(object).clone()
    }

    /// A listing tells the size and ETag of each key, which saves a request for each rank's file.
    fn find(&self, path: &str) -> Result<Arc<Object>> {
        let seen = self.seen();
        match seen.objects.get(path) {
            Some(object) => return Ok(object.clone()),
            None if seen.listings.contains_key(parent(path)) => return Err(absent(&self.describe(path))),
            None => drop(seen),
        }
        let found = self.client.ask(&self.describe(path), self.client.store.head(&self.key(path)?))?;
        Ok(self.pin(&mut self.seen(), found))
    }
}

impl Store for Bucket {
    fn list(&self, path: &str) -> Result<Vec<Listed>> {
        if let Some(listing) = self.seen().listings.get(path) {
            return Ok(listing.clone());
        }
        let prefix = self.key(path)?;
        let found = self.client.ask(&self.describe(path), self.client.store.list_with_delimiter(Some(&prefix)))?;
        let listed = |key: &Key, is_folder| Listed { name: key.filename().unwrap_or_default().to_owned(), is_folder };
        let mut listing: Vec<_> = found.common_prefixes.iter().map(|key| listed(key, true)).collect();
        let mut seen = self.seen();
        // Consoles and file gateways mark a folder with an empty object of its name, with or without the slash.
        let folders: HashSet<_> = found.common_prefixes.iter().collect();
        let is_marker = |it: &ObjectMeta| it.location == prefix || it.size == 0 && folders.contains(&it.location);
        for object in found.objects.into_iter().filter(|object| !is_marker(object)) {
            listing.push(listed(&object.location, false));
            self.pin(&mut seen, object);
        }
        Ok(seen.listings.entry(path.to_owned()).or_insert(listing).clone())
    }

    fn open(&self, path: &str) -> Result<Bytes> {
        let object = self.find(path)?;
        let (name, len) = (object.name.clone(), object.pinned.size);
        Ok(Arc::new(RemoteFile { name, len, provenance: None, source: object, blocks: self.blocks.clone() }))
    }

    fn describe(&self, path: &str) -> String {
        if path.is_empty() { format!("s3://{}", self.name) } else { format!("s3://{}/{path}", self.name) }
    }

    fn is_remote(&self) -> bool {
        true
    }
}
