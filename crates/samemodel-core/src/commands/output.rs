//! Writing the files that the user asks for.

use std::io::Write;
use std::path::Path;

use crate::fault::{Fault, Result};
use crate::{bytes, formats};

/// Replaces `path` whole or not at all, and never replaces a model.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let name = path.display().to_string();
    if path.exists() && formats::sniff(&bytes::open_local(path)?)?.is_model() {
        return Err(Fault::error(
            "output",
            format!("{name} is a model file, and was not overwritten. Choose another path."),
        ));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Opened as an ordinary file, so that its permissions follow the umask.
    let staged = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path));
    let written = staged.and_then(|mut staged| {
        staged.write_all(text.as_bytes())?;
        staged.as_file().sync_all()?;
        Ok(staged.persist(path)?)
    });
    written.map(drop).map_err(|error| {
        Fault::error("output", format!("{name} cannot be written: {}. Choose another path.", error.kind()))
    })
}
