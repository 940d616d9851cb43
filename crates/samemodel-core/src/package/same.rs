//! Detects when both sides of a comparison are the same file.

use std::path::{Path, PathBuf};

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_formats::{FolderFormat, Role};

use super::Package;

impl Package {
    /// Two folders may link to one file, as in the Hub's cache, and still differ in their settings.
    fn places(&self, follows_links: bool) -> Vec<PathBuf> {
        let place = |name: &str| {
            let path = Path::new(name);
            let in_real_folder =
                || Some(samemodel_base::bytes::folder_of(path).canonicalize().ok()?.join(path.file_name()?));
            if follows_links { path.canonicalize().ok() } else { in_real_folder() }.unwrap_or_else(|| path.to_owned())
        };
        self.files.iter().map(|file| place(file.name())).collect()
    }

    pub fn refuse_if_same_as(&self, other: &Self) -> Result<()> {
        let follows_links = self.layout.is_none() || other.layout.is_none();
        let places = self.places(follows_links);
        if places.is_empty() || places != other.places(follows_links) {
            return Ok(());
        }
        // An export that is saved into its checkpoint's folder is read in place of the ranks' files.
        let layouts = [self, other].into_iter().filter_map(|package| package.layout.as_ref());
        let advice = match layouts.flat_map(|layout| layout.unread(false)).find(|file| FolderFormat::of(file).is_some())
        {
            Some(file) if matches!(FolderFormat::of(&file), Some((_, Role::Entry))) => {
                format!("To compare the ranks' files, give the path of {file}")
            }
            Some(_) => "To compare the ranks' files, give a folder that holds only them".to_owned(),
            None => "Check the paths, and that the export was written".to_owned(),
        };
        let message = format!(
            "Both sides are {}, and a model compared with itself proves nothing. {advice}.",
            self.files[0].name()
        );
        Err(Fault::error(Code::ComparedWithItself, message))
    }
}
