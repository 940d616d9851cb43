//! Reads `torch.distributed.checkpoint` folders, and rejects DeepSpeed ZeRO checkpoints.

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::{Bytes, Folder, Listed};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_formats::Parsed;
use samemodel_formats::distributed::{self, Table};
use samemodel_tensor::model::Item;

use super::files::without_shard_number;
use super::{Package, in_order};
use crate::pairing;
use crate::report::Finding;

/// A file's role in a `torch.distributed.checkpoint` folder. The loader relies on these names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Metadata,
    /// Written when ranks save without talking to each other.
    MetadataOfRank(usize),
    Chunks,
    /// `shard-00001-model-00001-of-00002.safetensors` and similar, which need no metadata. Ranks count from 1.
    SelfDescribed(u32),
}

impl Role {
    pub fn of(path: &str) -> Option<Self> {
        let name = path.rsplit(['/', '\\']).next()?;
        let of_rank = || name.strip_prefix("__")?.strip_suffix(".metadata")?.parse().ok();
        let shard = || name.strip_prefix("shard-")?.strip_suffix(".safetensors")?.split_once("-model-")?.0.parse().ok();
        match name {
            ".metadata" => Some(Self::Metadata),
            _ if name.ends_with(".distcp") && !name.starts_with('.') => Some(Self::Chunks),
            _ => shard().map(Self::SelfDescribed).or_else(|| of_rank().map(Self::MetadataOfRank)),
        }
    }
}

impl Package {
    /// Opens the checkpoint that a user-named file belongs to. `None` if the file is a model by itself.
    pub(super) fn of_checkpoint_file(file: &Bytes, folder: &Folder) -> Result<Option<Self>> {
        match Role::of(file.name()) {
            Some(Role::Metadata) => Self::of_metadata(vec![file.clone()], folder).map(Some),
            // A zip reader would see only the last chunk of a rank's file.
            Some(Role::Chunks | Role::MetadataOfRank(_)) => Err(Fault::unsupported(
                file.name(),
                format_args!(
                    "this is one rank's part of a distributed checkpoint. Give its folder, {}.",
                    folder.name()
                ),
            )),
            Some(Role::SelfDescribed(_)) | None => Ok(None),
        }
    }

    /// `names` are those of the folder's files that have a role, in the order of their roles.
    pub(super) fn of_ranks(folder: &Folder, names: &[String]) -> Result<Self> {
        let roles = || names.iter().filter_map(|name| Role::of(name));
        let open = |count: usize| in_order(&names[..count], |name| folder.open(name));
        match roles().next() {
            Some(Role::Metadata) => Self::of_metadata(open(1)?, folder),
            Some(Role::MetadataOfRank(_)) => {
                let count = roles().zip(0..).take_while(|&(role, rank)| role == Role::MetadataOfRank(rank)).count();
                let rank_of = |name: &String| name.strip_prefix("__")?.split(['_', '.']).next()?.parse().ok();
                if names.iter().filter_map(rank_of).any(|rank: usize| rank >= count) {
                    return Err(lost_rank(folder, &[format!("__{count}.metadata")]));
                }
                Ok(Self::of_metadata(open(count)?, folder)?.with_uncounted_ranks(folder, count))
            }
            Some(Role::SelfDescribed(_)) => {
                check_numbering(folder, names)?;
                let parsed = distributed::read_self_described(&folder.name(), open(names.len())?)?;
                Ok(Self::of_parsed(Vec::new(), parsed).with_uncounted_ranks(folder, roles().dedup().count()))
            }
            _ => Err(Fault::broken(
                Code::LostShard,
                format!(
                    "{} has the files of ranks but no .metadata, which is written last. The save did not finish, or \
                     a copy left out hidden files.",
                    folder.name()
                ),
            )),
        }
    }

    fn of_metadata(metadata: Vec<Bytes>, folder: &Folder) -> Result<Self> {
        let tables = in_order(&metadata, distributed::read_metadata)?;
        let names = tables.iter().flat_map(Table::files).unique().collect_vec();
        let opened = in_order(&names, |name| folder.open_if_present(name))?;
        let (files, lost): (Vec<_>, Vec<_>) =
            names.into_iter().zip(opened).map(|(name, file)| file.map(|it| (name, it)).ok_or(name)).partition_result();
        if !lost.is_empty() {
            return Err(lost_rank(folder, &lost));
        }
        Ok(Self::of_parsed(metadata, distributed::join(&folder.name(), &tables, files, is_bookkeeping)?))
    }

    fn of_parsed(metadata: Vec<Bytes>, Parsed { format, model, records, side_files }: Parsed) -> Self {
        Self { model, files: [metadata, side_files].concat(), records, formats: vec![format], ..Self::default() }
    }

    fn with_uncounted_ranks(mut self, folder: &Folder, count: usize) -> Self {
        let message = format!(
            "{} holds the files of {}. They do not record how many ranks saved, so a later one may be lost.",
            folder.name(),
            names::counted(count, "rank")
        );
        self.findings.push(Finding::note(Code::UncountedRanks, message));
        self
    }
}

/// Losing whole tensors, such as a pipeline stage, leaves no gap in the data, so only the file numbering shows it.
fn check_numbering(folder: &Folder, names: &[String]) -> Result<()> {
    let ranks: HashSet<_> = names.iter().filter_map(|name| Role::of(name)).collect();
    let has_rank = |rank: &u32| ranks.contains(&Role::SelfDescribed(*rank));
    if let Some(rank) = (1..).find(|rank| !has_rank(rank))
        && ranks.iter().any(|&other| other > Role::SelfDescribed(rank))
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

/// Per-rank state, such as that of a random generator, which differs between ranks by design.
fn is_bookkeeping(item: &Item) -> bool {
    pairing::is_training_state(item) && !pairing::is_optimizer_state(item)
}

fn lost_rank(folder: &Folder, files: &[impl AsRef<str>]) -> Fault {
    let (folder, files) = (folder.name(), names::first_few(files));
    let advice = "Copy the files of every rank into it; each node may have saved to its own disk";
    Fault::broken(Code::LostShard, format!("{folder} has lost a rank: it lacks {files}. {advice}."))
}

/// Whether ranks wrote to `folder`, or to one up to `depth` levels below it.
pub fn holds_ranks(folder: &Folder, depth: u32) -> Result<bool> {
    // An unlistable local folder cannot be part of the model, but a network error proves nothing.
    let listing = folder.list().or_else(|fault| if folder.is_remote() { Err(fault) } else { Ok(Vec::new()) })?;
    for Listed { name, is_folder } in listing.iter().filter(|it| !it.name.starts_with('.')) {
        let is_of_ranks = match is_folder {
            true => depth > 0 && holds_ranks(&folder.subfolder(name)?, depth - 1)?,
            false => Role::of(name).is_some(),
        };
        if is_of_ranks {
            return Ok(true);
        }
    }
    Ok(false)
}

/// ZeRO's true weights are flat slices inside each rank's optimizer state. Its model files hold a rounded copy at
/// best, and placeholders at worst.
pub fn refuse_zero<'a>(folder: &Folder, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
    if !names.any(|name| name.contains("zero_pp_rank_") && name.ends_with("_states.pt")) {
        return Ok(());
    }
    Err(Fault::unsupported(
        &folder.name(),
        "this is a DeepSpeed ZeRO checkpoint, which is not read. Consolidate it with the script that DeepSpeed saved \
         in the folder above: there, run `python zero_to_fp32.py . OUTPUT_FOLDER` (add `--tag STEP_FOLDER` for \
         another step than the latest), and give the output.",
    ))
}
