//! Checks that two parts read the same file, without hashing all of it.

use samemodel_base::bytes::{Blob, Bytes, Version};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use serde::{Deserialize, Serialize};

use super::digest;
use crate::package::Package;
use crate::settings;

/// Files up to this size are identified by content. So are all files of a model no larger than the next constant.
const SMALL_FILE_BYTES: u64 = 64 << 10;
const SMALL_MODEL_BYTES: u64 = 4 << 20;
/// The largest file without a version that is hashed. It covers those that the Hub keeps in Git, which have no SHA-256.
const MOST_HASHED_BYTES: u64 = 16 << 20;
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// For messages only: the file may be mounted elsewhere.
    pub(super) name: String,
    /// The same for a file and its true copies.
    pub(super) content: String,
    /// For a large local file: identifies the machine and path, and the file that was at that path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) seat: Option<(String, String)>,
    /// For a large local file: see [`Version::Dated`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    aliases: Vec<String>,
}

impl Identity {
    /// Identifies the weight files and, if `with_settings`, the settings files beside them.
    pub fn of_package(package: &Package, with_settings: bool) -> Result<Vec<Self>> {
        let mut files: Vec<Bytes> = package.files.clone();
        for component in package.layout.iter().filter(|_| with_settings).flat_map(|layout| &layout.components) {
            for listed in component.folder.list()? {
                if !listed.is_folder && settings::is_settings_file(&listed.name) {
                    files.push(component.folder.open(&listed.name)?);
                }
            }
        }
        let is_small = files.iter().map(|file| file.len()).sum::<u64>() <= SMALL_MODEL_BYTES;
        files.iter().map(|file| Self::of_file(&**file, is_small || file.len() <= SMALL_FILE_BYTES)).collect()
    }

    /// Equal dates and samples are not enough: an archive or `touch` gives many files one date, and samples miss small
    /// changes.
    pub(super) fn is(&self, other: &Self) -> bool {
        let shares_an_alias = self.aliases.iter().any(|alias| other.aliases.contains(alias));
        self.content == other.content && (self.aliases.is_empty() || shares_an_alias)
    }

    fn of_file(file: &dyn Blob, is_small: bool) -> Result<Self> {
        let mut aliases = Vec::new();
        let (content, seat) = match file.version()? {
            Some(Version::Named(name)) => (digest(&(file.len(), name)), None),
            // Some stores give all their files one date, so the samples must agree too.
            Some(Version::Dated { modified, path, inode, aliases: known }) if !is_small => {
                aliases.extend(known.iter().map(digest));
                (digest(&(file.len(), modified, samples(file)?)), Some((digest(&path), digest(&inode))))
            }
            _ if file.len() <= MOST_HASHED_BYTES => {
                (digest(blake3::hash(&file.read_vec(0, file.len(), limits::DOCUMENT_BYTES)?).as_bytes()), None)
            }
            _ => {
                let message = format!(
                    "{} has no ETag or date, so nothing could show that all parts read the same file. Download it, or \
                     compare without --part.",
                    file.name()
                );
                return Err(Fault::error(Code::Unsupported, message));
            }
        };
        Ok(Self { name: file.name().to_owned(), content, seat, aliases })
    }
}

/// Samples the start, the end, and evenly spaced ranges between.
fn samples(file: &dyn Blob) -> Result<Vec<u8>> {
    let step = (file.len() - SAMPLE_BYTES as u64) / (SAMPLES - 1);
    let samples = (0..SAMPLES).map(|at| file.read_array::<SAMPLE_BYTES>(at * step));
    Ok(samples.collect::<Result<Vec<_>>>()?.concat())
}
