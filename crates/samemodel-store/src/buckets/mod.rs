//! `s3://`, `gs://` and `az://`: a bucket as a store.

mod amazon;
mod azure;
mod client;
mod download;
mod google;
mod refusal;
mod transport;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use client::{Access, Client, Waiter};
use download::Object;
use foldhash::HashSet;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStoreExt};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::progress::Progress;

use crate::bucket_address::{BucketAddress, Provider};
use samemodel_base::bytes::remote::{Blocks, RemoteFile};
use samemodel_base::bytes::{Bytes, Folder, Listed, Place, Store};

pub fn locate(address: &BucketAddress, progress: &Progress) -> Result<Place> {
    let (bucket, waiter) = (&address.bucket, Waiter::new(progress)?);
    match address.provider {
        Provider::Google => open(address, google::connect(bucket, &waiter)?, waiter),
        Provider::Azure => open(address, azure::connect(bucket, &waiter)?, waiter),
        Provider::Amazon => {
            let mut account = amazon::Account::from_environment(&waiter)?;
            match open(address, account.connect(bucket)?, waiter) {
                Err(_) if account.moves_to_stated_region() => {
                    open(address, account.connect(bucket)?, Waiter::new(progress)?)
                }
                outcome => outcome,
            }
        }
    }
}

fn open(BucketAddress { provider, bucket, path }: &BucketAddress, access: Access, waiter: Waiter) -> Result<Place> {
    let (name, client) = (provider.name_of(bucket), Arc::new(Client::new(access, waiter)));
    let root = Folder::root(Arc::new(Bucket { name, client, blocks: Arc::default(), seen: Mutex::default() }));
    // The user wrote this name, so a wrong one says nothing of the model.
    let folder = root.subfolder(path.trim_end_matches('/')).map_err(|_| odd_key(&format!("{}/{path}", root.name())))?;
    // Keys have no folders, so a name without a final slash may be either, or an empty object that marks the folder.
    let object = (!path.is_empty() && !path.ends_with('/')).then(|| root.open(path));
    let as_file = |object: Result<Bytes>| Ok(Place::File(object?, root.subfolder(parent(path))?));
    let may_be_folder = |object: &Result<Bytes>| match object {
        Ok(file) => file.is_empty(),
        Err(fault) => [Code::NotFound, Code::Denied, Code::NoCredentials].contains(&fault.code),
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
    /// With its scheme.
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
        let found = self.client.ask(&self.describe(path), self.client.access.store.head(&self.key(path)?))?;
        Ok(self.pin(&mut self.seen(), found))
    }
}

impl Store for Bucket {
    fn list(&self, path: &str) -> Result<Vec<Listed>> {
        if let Some(listing) = self.seen().listings.get(path) {
            return Ok(listing.clone());
        }
        let prefix = self.key(path)?;
        let found =
            self.client.ask(&self.describe(path), self.client.access.store.list_with_delimiter(Some(&prefix)))?;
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
        if path.is_empty() { self.name.clone() } else { format!("{}/{path}", self.name) }
    }

    fn is_remote(&self) -> bool {
        true
    }
}
