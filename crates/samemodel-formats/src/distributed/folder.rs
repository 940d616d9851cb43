//! The files of a checkpoint's folder, and whether any rank's are lost.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Folder};
use samemodel_base::fault::{Code, Fault, Result};

use super::{Table, join, metadata, self_described};
use crate::{FolderFormat, MayVary, Parsed, Role, Signature, in_order, lost_rank, sniff, without_shard_number};

pub(crate) const FORMAT: FolderFormat = FolderFormat {
    name: "torch-distributed",
    role: |name| {
        Some(match Kind::of(name)? {
            Kind::Metadata => Role::Entry,
            // A zip reader would see only the last chunk of a rank's file.
            Kind::MetadataOfRank(_) | Kind::Chunks => Role::Part,
            Kind::SelfDescribed(_) => Role::Share,
        })
    },
    // A failed download still counts, so that it is reported.
    is_entry: |file, _| Ok(!matches!(sniff(file)?, Signature::Unknown | Signature::Foreign(_) | Signature::Json)),
    read,
    owns_subfolders: false,
    holds_all_state: true,
};

/// The loader relies on these names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Metadata,
    /// Written when ranks save without talking to each other.
    MetadataOfRank(usize),
    Chunks,
    /// `shard-00001-model-00001-of-00002.safetensors` and similar, which need no metadata. Ranks count from 1.
    SelfDescribed(u32),
}

impl Kind {
    fn of(name: &str) -> Option<Self> {
        let of_rank = || name.strip_prefix("__")?.strip_suffix(".metadata")?.parse().ok();
        let shard = || name.strip_prefix("shard-")?.strip_suffix(".safetensors")?.split_once("-model-")?.0.parse().ok();
        match name {
            ".metadata" => Some(Self::Metadata),
            _ if name.ends_with(".distcp") && !name.starts_with('.') => Some(Self::Chunks),
            _ => shard().map(Self::SelfDescribed).or_else(|| of_rank().map(Self::MetadataOfRank)),
        }
    }
}

fn read(folder: &Folder, names: &[String], may_vary: MayVary) -> Result<Parsed> {
    let names = names.iter().map(String::as_str).sorted_by_cached_key(|name| Kind::of(name)).collect_vec();
    let kinds = || names.iter().filter_map(|name| Kind::of(name));
    let open = |count: usize| in_order(&names[..count], |name| folder.open(name));
    let (mut parsed, count) = match kinds().next() {
        Some(Kind::Metadata) => return of_metadata(open(1)?, folder, may_vary),
        Some(Kind::MetadataOfRank(_)) => {
            let count = kinds().zip(0..).take_while(|&(kind, rank)| kind == Kind::MetadataOfRank(rank)).count();
            let rank_of = |name: &&str| name.strip_prefix("__")?.split(['_', '.']).next()?.parse().ok();
            if names.iter().filter_map(rank_of).any(|rank: usize| rank >= count) {
                return Err(lost_rank(folder, &[format!("__{count}.metadata")]));
            }
            (of_metadata(open(count)?, folder, may_vary)?, count)
        }
        Some(Kind::SelfDescribed(_)) => {
            check_numbering(folder, &names)?;
            (self_described::read(&folder.name(), open(names.len())?)?, kinds().dedup().count())
        }
        _ => {
            let message = format!(
                "{} has the files of ranks but no .metadata, which is written last. The save did not finish, or a copy \
                 left out hidden files.",
                folder.name()
            );
            return Err(Fault::broken(Code::LostShard, message));
        }
    };
    parsed.note_uncounted_ranks(folder, count);
    Ok(parsed)
}

fn of_metadata(metadata: Vec<Bytes>, folder: &Folder, may_vary: MayVary) -> Result<Parsed> {
    let tables = in_order(&metadata, metadata::read)?;
    let names = tables.iter().flat_map(Table::files).unique().collect_vec();
    let files = crate::open_ranks(folder, &names)?;
    let mut parsed = join(&folder.name(), tables, names.into_iter().zip(files).collect(), may_vary)?;
    parsed.side_files.splice(..0, metadata);
    Ok(parsed)
}

/// Losing whole tensors, such as a pipeline stage, leaves no gap in the data, so only the file numbering shows it.
fn check_numbering(folder: &Folder, names: &[&str]) -> Result<()> {
    let ranks: HashSet<_> = names.iter().filter_map(|name| Kind::of(name)).collect();
    let has_rank = |rank: &u32| ranks.contains(&Kind::SelfDescribed(*rank));
    if let Some(rank) = (1..).find(|rank| !has_rank(rank))
        && ranks.iter().any(|&other| other > Kind::SelfDescribed(rank))
    {
        return Err(lost_rank(folder, &[format!("shard-{rank:05}-*")]));
    }
    // A rank writes only those of the numbered files that it has tensors for.
    let files =
        names.iter().filter_map(|name| name.split_once("-model-")).map(|(_, file)| file).collect::<HashSet<_>>();
    let count = names.iter().filter_map(|name| without_shard_number(name.strip_suffix(".safetensors")?)).map(|it| it.1);
    let count = count.max().unwrap_or(0);
    match (1..=count).map(|at| format!("{at:05}-of-{count:05}.safetensors")).find(|file| !files.contains(&**file)) {
        Some(file) => Err(lost_rank(folder, &[format!("shard-*-model-{file}")])),
        None => Ok(()),
    }
}
