//! Where the user's tools may be. Only folders are listed: nothing is run, and the model has no say.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static OWN_PYTHON: OnceLock<PathBuf> = OnceLock::new();

/// Names the interpreter of the Python in this process.
pub fn prefer_python(interpreter: PathBuf) {
    OWN_PYTHON.get_or_init(|| interpreter);
}

pub fn python() -> Option<PathBuf> {
    OWN_PYTHON.get().cloned().or_else(|| program(&["python3", "python"]))
}

/// The first program with one of these names in `VIRTUAL_ENV`, on `PATH` or in `CONDA_PREFIX`.
pub fn program(names: &[&str]) -> Option<PathBuf> {
    let inside =
        |variable| path_in(variable).into_iter().flat_map(|prefix| ["bin", "Scripts"].map(|it| prefix.join(it)));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = inside("VIRTUAL_ENV").chain(env::split_paths(&path)).chain(inside("CONDA_PREFIX"));
    // A relative folder would be the current one, which is often the model's.
    folders.filter(|folder| folder.is_absolute()).find_map(|folder| {
        names.iter().map(|name| folder.join(format!("{name}{}", env::consts::EXE_SUFFIX))).find(|it| it.is_file())
    })
}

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
