//! A file on any web server. Its neighbours can be opened by name, but not listed.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use samemodel_base::bytes::remote::RemoteFile;
use samemodel_base::bytes::{Bytes, Folder, Listed, Place, Store};
use samemodel_base::fault::Result;
use url::{Position, Url};

use super::{Client, HttpFile};

pub fn locate(client: &Arc<Client>, url: Url) -> Result<Place> {
    let site = Site { client: client.clone(), first: url.clone() };
    Ok(Place::File(site.open_url(url)?, Folder::root(Arc::new(site))))
}

/// Without the password and the query, either of which may be a secret.
pub fn name_of(url: &Url) -> String {
    let path = percent_decode_str(&url[Position::BeforePath..Position::AfterPath]).decode_utf8_lossy();
    url.origin().ascii_serialization() + &path
}

struct Site {
    client: Arc<Client>,
    /// The file that the user named.
    first: Url,
}

impl Site {
    fn url_of(&self, path: &str) -> Url {
        let mut url = self.first.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop().extend(path.split('/'));
        }
        url
    }

    fn open_url(&self, url: Url) -> Result<Bytes> {
        let name = name_of(&url);
        let file = HttpFile::probe(self.client.clone(), name.clone(), url)?;
        let blocks = self.client.blocks.clone();
        Ok(Arc::new(RemoteFile { name, len: file.len(), provenance: None, source: Arc::new(file), blocks }))
    }
}

impl Store for Site {
    fn list(&self, _: &str) -> Result<Vec<Listed>> {
        Ok(Vec::new())
    }

    fn open(&self, path: &str) -> Result<Bytes> {
        self.open_url(self.url_of(path))
    }

    fn describe(&self, path: &str) -> String {
        name_of(&self.url_of(path))
    }

    fn is_remote(&self) -> bool {
        true
    }
}
