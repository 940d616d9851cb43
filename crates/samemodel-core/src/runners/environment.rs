//! Where the user's tools may be. Only folders are listed: nothing is run, and the model has no say.

use std::env;
use std::path::{Path, PathBuf};

pub fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The prefixes of the Python environments in use, best first.
pub fn prefixes() -> impl Iterator<Item = PathBuf> {
    let user_site = env::home_dir().map(|home| home.join(".local"));
    let prefixes = [path_in("VIRTUAL_ENV"), prefix_of_python(), path_in("CONDA_PREFIX"), user_site];
    prefixes.into_iter().flatten().filter(|prefix| prefix.is_absolute())
}

/// The environment of the first Python on `PATH`. Links are not followed, since they lead out of a venv.
fn prefix_of_python() -> Option<PathBuf> {
    let has_python = |folder: &PathBuf| ["python3", "python", "python.exe"].iter().any(|it| folder.join(it).is_file());
    let folder = env::split_paths(&env::var_os("PATH")?).find(has_python)?;
    if folder.ends_with("bin") || folder.ends_with("Scripts") { folder.parent().map(Into::into) } else { Some(folder) }
}

/// The entries of `folder` with a wanted name, sorted.
pub fn entries(folder: &Path, is_wanted: fn(&str) -> bool) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        all.filter(|it| it.file_name().to_str().is_some_and(is_wanted)).map(|it| it.path()).collect();
    paths.sort();
    paths
}
