//! The Hugging Face Hub: its API, and repositories as folders.

mod address;
mod cache;
mod pull_request;
mod snapshot;

use std::sync::Arc;

use address::BUCKETS;
pub use address::{Address, RepositoryId};
pub use pull_request::PullRequest;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use serde::Deserialize;
use serde::de::DeserializeOwned;
pub use snapshot::{HubFile, Snapshot};
use url::Url;

use super::http::{Client, refusal};
use samemodel_base::bytes::Place;

pub fn locate(client: &Arc<Client>, address: Address) -> Result<Place> {
    let repository = Repository { client: client.clone(), id: address.repository };
    let snapshot = if client.settings.is_offline {
        cache::snapshot(&repository, &address.revision)?
    } else if repository.id.kind == BUCKETS {
        repository.bucket_around(&address.path)?
    } else {
        repository.snapshot(&address.revision, repository.pin(&address.revision)?)?
    };
    snapshot.locate(&address.path)
}

/// Ids from a server become parts of paths in the cache.
fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[derive(Clone)]
struct Repository {
    client: Arc<Client>,
    id: RepositoryId,
}

impl Repository {
    /// How the user would write this repository at `revision`.
    fn describe(&self, revision: &str) -> String {
        match revision {
            "main" => format!("hf://{}", self.id),
            _ if revision.starts_with("refs/pr/") => format!("hf://{}@{revision}", self.id),
            _ => format!("hf://{}@{}", self.id, revision.replace('/', "%2F")),
        }
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.client.settings.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    fn api_url(&self, topic: &str, item: &str) -> Url {
        self.url(["api", self.id.kind].into_iter().chain(self.id.name.split('/')).chain([topic, item]))
    }

    /// One answer of the API, and the address of its next page.
    fn ask<T: DeserializeOwned>(&self, url: &Url, subject: &str) -> Result<(T, Option<Url>)> {
        let (reply, body) = self.client.get_document(url, subject)?;
        if reply.status() != 200 {
            return Err(refusal(&self.client, &reply, subject));
        }
        let answer = serde_json::from_slice(&body).map_err(|_| strange_answer(subject))?;
        let is_next = |link: &&str| link.contains("rel=\"next\"") || link.contains("rel=next");
        let next = reply.header("link").and_then(|links| links.split('<').find(is_next)?.split_once('>'));
        let next = next.map(|(address, _)| reply.url.join(address).map_err(|_| strange_answer(subject)));
        Ok((answer, next.transpose()?))
    }

    /// Each page is fetched when it is reached.
    fn pages<T: DeserializeOwned>(&self, first: Url, subject: String) -> impl Iterator<Item = Result<Vec<T>>> {
        let (mut next, mut count) = (Some(first), 0);
        std::iter::from_fn(move || {
            let url = next.take()?;
            count += 1;
            let answer = limits::HUB_PAGES.check(&subject, count).and_then(|()| self.ask(&url, &subject));
            Some(answer.map(|(page, following)| {
                next = following;
                page
            }))
        })
    }

    /// The commit at which `revision` stands now.
    fn pin(&self, revision: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let subject = self.describe(revision);
        let (Info { sha }, _) = self.ask(&self.api_url("revision", revision), &subject)?;
        if is_hash(&sha) { Ok(sha) } else { Err(strange_answer(&subject)) }
    }

    fn snapshot(&self, revision: &str, commit: String) -> Result<Snapshot> {
        self.list(self.api_url("tree", &commit), revision, commit)
    }

    /// A bucket may be huge, so only the folder at `path`, or that of the file there, is listed.
    fn bucket_around(&self, path: &str) -> Result<Snapshot> {
        let below = |prefix: &str| {
            let mut url = self.api_url("tree", prefix);
            url.path_segments_mut().map(|mut segments| _ = segments.pop_if_empty()).ok();
            self.list(url, "main", String::new())
        };
        match below(path)? {
            found if found.files.contains_key(path) => below(path.rsplit_once('/').map_or("", |(folder, _)| folder)),
            found => Ok(found),
        }
    }

    fn list(&self, mut url: Url, revision: &str, commit: String) -> Result<Snapshot> {
        #[derive(Deserialize)]
        struct Node {
            r#type: String,
            path: String,
            #[serde(default)]
            oid: String,
            #[serde(default, rename = "xetHash")]
            xet_hash: String,
            #[serde(default)]
            size: u64,
            lfs: Option<Large>,
        }
        #[derive(Deserialize)]
        struct Large {
            oid: String,
        }
        url.set_query(Some("recursive=true"));
        let mut snapshot = Snapshot::empty(self, revision, commit);
        for page in self.pages::<Node>(url, self.describe(revision)) {
            for node in page?.into_iter().filter(|node| node.r#type != "directory") {
                let oid = if self.id.kind == BUCKETS { node.xet_hash } else { node.oid };
                if oid.is_empty() {
                    return Err(strange_answer(&self.describe(revision)));
                }
                snapshot.add(node.path, node.size, oid, node.lfs.map(|large| large.oid));
            }
            limits::ENTRIES.check(&self.describe(revision), snapshot.files.len() as u64)?;
        }
        Ok(snapshot)
    }
}

fn strange_answer(subject: &str) -> Fault {
    let advice = "Check HF_ENDPOINT, and whether a proxy wants you to sign in.";
    Fault::error(
        Code::Network,
        format!("{subject} could not be read: the answer is not one that the Hub gives. {advice}"),
    )
}
