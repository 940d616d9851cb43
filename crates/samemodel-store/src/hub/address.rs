//! The ways to write a place on the Hub.

use std::fmt;

use percent_encoding::percent_decode_str;
use url::Url;

use crate::http::Settings;

/// The kind of repository that has no revisions.
pub const BUCKETS: &str = "buckets";

/// A repository's kind and name, both safe to put into an address or a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepositoryId {
    /// `models`, `datasets`, `spaces` or `buckets`.
    pub kind: &'static str,
    /// `owner/name`.
    pub name: String,
}

impl RepositoryId {
    /// Reads `[kind/]owner/name`, and returns what follows it.
    pub fn split_off(text: &str) -> Option<(Self, &str)> {
        let with_kind = |kind: &'static str| Some((kind, text.strip_prefix(kind)?.strip_prefix('/')?));
        let (kind, text) =
            ["models", "datasets", "spaces", BUCKETS].into_iter().find_map(with_kind).unwrap_or(("models", text));
        let (owner, rest) = text.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['/', '@']).unwrap_or(rest.len()));
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        let is_name = |part: &str| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed);
        (is_name(owner) && is_name(name)).then(|| (Self { kind, name: format!("{owner}/{name}") }, rest))
    }

    /// As `split_off`, for the address of a page on huggingface.co or on the endpoint.
    pub fn split_off_url<'a>(url: &'a Url, settings: &Settings) -> Option<(Self, &'a str)> {
        let path = match url.host_str()? {
            _ if settings.is_hub(url) => url.path().strip_prefix(settings.endpoint.path().trim_end_matches('/'))?,
            "huggingface.co" | "www.huggingface.co" | "hf.co" => url.path(),
            _ => return None,
        };
        Self::split_off(path.strip_prefix('/')?)
    }
}

impl fmt::Display for RepositoryId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            "models" => formatter.write_str(&self.name),
            kind => write!(formatter, "{kind}/{}", self.name),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Address {
    pub repository: RepositoryId,
    pub revision: String,
    pub path: String,
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// A revision ends at the next slash, except that `refs/pr/N` and its kin may be written out.
fn split_revision(text: &str) -> (&str, &str) {
    let prefix = ["refs/pr/", "refs/convert/"].into_iter().find(|prefix| text.starts_with(prefix)).map_or(0, str::len);
    text.split_at(text[prefix..].find('/').map_or(text.len(), |slash| prefix + slash))
}

impl Address {
    fn new(repository: RepositoryId, revision: &str, path: &str) -> Option<Self> {
        let revision = decoded(revision);
        let is_revision = revision.split(['/', '\\']).all(|part| !matches!(part, "" | "." | ".."));
        is_revision.then(|| Self { repository, revision, path: path.trim_matches('/').to_owned() })
    }

    /// Reads what follows `hf://`.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, rest) = RepositoryId::split_off(text)?;
        if repository.kind == BUCKETS && rest.starts_with('@') {
            return None;
        }
        let (revision, path) = rest.strip_prefix('@').map_or(("main", rest), split_revision);
        Self::new(repository, revision, path)
    }

    /// Reads the address of a repository, folder or file as a browser shows it.
    pub fn of_url(url: &Url, settings: &Settings) -> Option<Self> {
        let (repository, rest) = RepositoryId::split_off_url(url, settings)?;
        let (revision, path) = match rest.trim_matches('/').split_once('/').filter(|_| !rest.starts_with('@')) {
            Some(("resolve" | "blob" | "tree", path)) if repository.kind == BUCKETS => ("main", path),
            Some(("resolve" | "blob" | "tree" | "commit", rest)) => split_revision(rest),
            Some(("discussions", rest)) => {
                let number = rest.split('/').next()?.parse::<u64>().ok()?;
                return Self::new(repository, &format!("refs/pr/{number}"), "");
            }
            None if rest.starts_with('@') => split_revision(&rest[1..]),
            None if rest.len() <= 1 => ("main", ""),
            _ => return None,
        };
        Self::new(repository, revision, &decoded(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_the_official_client_reads_them() {
        let parts = |text| Address::parse(text).map(|it| format!("{} {} {}", it.repository, it.revision, it.path));
        for (text, expected) in [
            ("a/b", "a/b main "),
            ("models/a/b.c/", "a/b.c main "),
            ("datasets/a/b@v1/x/y.pt", "datasets/a/b v1 x/y.pt"),
            ("a/b@refs/pr/12/unet", "a/b refs/pr/12 unet"),
            ("a/b@refs%2Fpr%2F12", "a/b refs/pr/12 "),
            ("a/b@my%2Fbranch/x", "a/b my/branch x"),
            ("a/b/x@1.pt", "a/b main x@1.pt"),
            ("buckets/a/b/run/x.pt", "buckets/a/b main run/x.pt"),
        ] {
            assert_eq!(parts(text).as_deref(), Some(expected));
        }
        for text in
            ["", "gpt2", "a/", "../b", "a/..", "a/b?x", "a/b@", "a/b@..%2F..%2Fx", "a/b@%2Fetc", "buckets/a/b@v1"]
        {
            assert_eq!(parts(text), None, "{text}");
        }
    }
}
