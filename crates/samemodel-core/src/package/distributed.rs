//! Opens checkpoints of many files, such as those of `torch.distributed.checkpoint`.

use samemodel_base::bytes::{Bytes, Folder, Listed};
use samemodel_base::fault::{Fault, Result};
use samemodel_formats::{FolderFormat, Parsed, Role};
use samemodel_tensor::model::Item;

use super::Package;
use crate::pairing;
use crate::report::Finding;

impl Package {
    /// Opens the checkpoint that a user-named file belongs to. `None` if the file is a model by itself.
    pub(super) fn of_checkpoint_file(file: &Bytes, folder: &Folder) -> Result<Option<Self>> {
        match FolderFormat::of(file.name()) {
            Some((format, Role::Entry)) if format.holds_all_state || (format.is_entry)(file, folder)? => {
                let name = file.name().rsplit(['/', '\\']).next().unwrap_or_default();
                Self::of_ranks(folder, &[name.to_owned()]).map(Some)
            }
            Some((_, Role::Part)) => Err(Fault::unsupported(
                file.name(),
                format_args!(
                    "this is one rank's part of a distributed checkpoint. Give its folder, {}.",
                    folder.name()
                ),
            )),
            _ => Ok(None),
        }
    }

    /// `names` are those of the folder's files that have a role in one format, in the order of their roles.
    pub(super) fn of_ranks(folder: &Folder, names: &[String]) -> Result<Self> {
        let (format, _) = FolderFormat::of(&names[0]).expect("the names were chosen by their role");
        let Parsed { format, model, records, side_files, notes } = (format.read)(folder, names, is_bookkeeping)?;
        let findings = notes.into_iter().map(|(code, message)| Finding::note(code, message)).collect();
        Ok(Self { model, files: side_files, records, findings, formats: vec![format], ..Self::default() })
    }
}

/// Per-rank state, such as that of a random generator, which differs between ranks by design.
fn is_bookkeeping(item: &Item) -> bool {
    pairing::is_training_state(item) && !pairing::is_optimizer_state(item)
}

/// Whether ranks wrote to `folder`, or to one up to `depth` levels below it.
pub fn holds_ranks(folder: &Folder, depth: u32) -> Result<bool> {
    // An unlistable local folder cannot be part of the model, but a network error proves nothing.
    let listing = folder.list().or_else(|fault| if folder.is_remote() { Err(fault) } else { Ok(Vec::new()) })?;
    for Listed { name, is_folder } in listing.iter().filter(|it| !it.name.starts_with('.')) {
        let is_of_ranks = match is_folder {
            true => depth > 0 && holds_ranks(&folder.subfolder(name)?, depth - 1)?,
            false => FolderFormat::of(name).is_some_and(|(format, _)| format.holds_all_state),
        };
        if is_of_ranks {
            return Ok(true);
        }
    }
    Ok(false)
}
