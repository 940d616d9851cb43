//! A pull request as three commits: its head, its base branch, and where the two parted.

use std::sync::Arc;

use foldhash::HashSet;
use samemodel_base::bytes::with_threads_for;
use samemodel_base::fault::{Code, Fault, Result};
use serde::Deserialize;
use url::Url;

use super::{Repository, RepositoryId, Snapshot, is_hash, strange_answer};
use crate::http::{Client, Settings};

pub struct PullRequest {
    /// `open`, `draft`, `closed` or `merged`.
    pub status: String,
    /// The base branch as it is now or, once the pull request is merged, as it was at the fork.
    pub base: Snapshot,
    pub fork: Snapshot,
    pub head: Snapshot,
}

#[derive(Deserialize)]
struct Discussion {
    #[serde(default)]
    status: String,
    changes: Option<Changes>,
    #[serde(default)]
    events: Vec<serde_json::Value>,
}

#[derive(Deserialize)]
struct Changes {
    base: String,
    #[serde(rename = "mergeCommitId")]
    merge_commit: Option<String>,
}

#[derive(Deserialize)]
struct Commit {
    id: String,
}

/// `owner/name` or the address of a repository, with a number; or the address of the pull request.
fn identify(text: &str, number: Option<u64>, settings: &Settings) -> Option<(RepositoryId, u64)> {
    let url = Url::parse(text).or_else(|_| Url::parse(&format!("https://{text}"))).ok();
    let of_url = url.as_ref().and_then(|url| RepositoryId::split_off_url(url, settings));
    let (id, rest) = of_url.or_else(|| RepositoryId::split_off(text.trim_start_matches("hf://")))?;
    let rest = rest.replace("%2F", "/");
    let numbered = ["/discussions/", "@refs/pr/", "/tree/refs/pr/", "/blob/refs/pr/"];
    let written = match numbered.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        Some(rest) => Some(rest.split('/').next()?.parse().ok()?),
        None if matches!(rest.trim_end_matches('/'), "" | "/discussions") || rest.starts_with("/tree/") => None,
        None => return None,
    };
    let found = written.or(number)?;
    number.is_none_or(|number| number == found).then_some((id, found))
}

impl PullRequest {
    pub(crate) fn fetch(client: &Arc<Client>, text: &str, number: Option<u64>) -> Result<Self> {
        let (id, number) = identify(text.trim(), number, &client.settings).ok_or_else(|| {
            let example = "https://huggingface.co/owner/name/discussions/1";
            Fault::error(
                Code::Usage,
                format!("Give a repository as owner/name and one number, or an address like {example}."),
            )
        })?;
        if client.settings.is_offline {
            return Err(Fault::error(
                Code::Offline,
                "A pull request cannot be checked while HF_HUB_OFFLINE is set. Unset it.",
            ));
        }
        let repository = Repository { client: client.clone(), id };
        let (discussion, Changes { base: branch, merge_commit }) = repository.discussion(number)?;
        let (branch, is_merged) = (branch.trim_start_matches("refs/heads/"), discussion.status == "merged");
        let (reference, merge_commit) = (format!("refs/pr/{number}"), merge_commit.filter(|it| is_hash(it)));
        let pin_head = || match (repository.pin(&reference), &merge_commit) {
            // The reference of a merged pull request may be deleted, and its commits with it.
            (Err(fault), Some(commit)) if fault.code == Code::NoRevision => Ok((commit.clone(), commit.clone())),
            (head, _) => Ok((head?, reference.clone())),
        };
        let (base, (head, reference)) = both(|| repository.pin(branch), pin_head)?;

        // The base branch of a merged pull request holds that request's own commits too.
        let own = discussion.events.iter().filter(|event| is_merged && event["type"] == "commit");
        let own = own.filter_map(|event| event["data"]["oid"].as_str()).chain(merge_commit.as_deref()).collect();
        let fork = match repository.fork(&base, &head, &own) {
            // Some mirrors list commits only by the name of a reference.
            Err(fault) if [Code::NotFound, Code::NoRevision].contains(&fault.code) => {
                repository.fork(branch, &reference, &own)
            }
            found => found,
        }?;

        let at = |revision: &str, commit: &str| repository.snapshot(revision, commit.to_owned());
        let (fork, head) = both(|| at(branch, &fork), || at(&reference, &head))?;
        let base = if is_merged || *fork.commit == base { fork.clone() } else { at(branch, &base)? };
        Ok(Self { status: discussion.status, base, fork, head })
    }
}

fn both<A: Send, B: Send>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    let (first, second) = with_threads_for(true, || rayon::join(first, second));
    Ok((first?, second?))
}

impl Repository {
    fn discussion(&self, number: u64) -> Result<(Discussion, Changes)> {
        let absent = |what| Fault::error(Code::NoPullRequest, format!("{} {what}. Check the number.", self.id));
        let answer = self.ask::<Discussion>(&self.api_url("discussions", &number.to_string()), &self.id.to_string());
        let (mut discussion, _) = answer.map_err(|fault| match fault.code {
            Code::NotFound => absent(format!("has no pull request {number}")),
            _ => fault,
        })?;
        let changes = discussion.changes.take();
        let changes = changes.ok_or_else(|| absent(format!("#{number} is a discussion, not a pull request")))?;
        Ok((discussion, changes))
    }

    /// The newest commit that both histories hold. They are read page by page, only as far as needed.
    fn fork(&self, base: &str, head: &str, excluded: &HashSet<&str>) -> Result<String> {
        let history = |commit| self.pages::<Commit>(self.api_url("commits", commit), self.id.to_string());
        let (mut base_pages, mut head_pages) = (history(base), history(head));
        let (mut in_base, mut in_head): (HashSet<String>, Vec<String>) = Default::default();
        loop {
            let (of_base, of_head) = both(|| base_pages.next().transpose(), || head_pages.next().transpose())?;
            if of_base.is_none() && of_head.is_none() {
                let message = format!("This pull request shares no commit with its base in {}. Open it anew.", self.id);
                return Err(Fault::error(Code::NoCommonCommit, message));
            }
            in_base.extend(of_base.into_iter().flatten().map(|commit| commit.id));
            in_head.extend(of_head.into_iter().flatten().map(|commit| commit.id));
            if let Some(id) = in_head.iter().find(|id| in_base.contains(*id) && !excluded.contains(id.as_str())) {
                return if is_hash(id) { Ok(id.clone()) } else { Err(strange_answer(&self.id.to_string())) };
            }
        }
    }
}
