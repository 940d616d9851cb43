//! Computes relative paths that stay valid when a model moves together with its receipt.

use std::path::{Component, Path, PathBuf};

use itertools::Itertools;
use samemodel_base::bytes::folder_of;
use samemodel_base::fault::{Code, Fault, Result};

/// Whether `location` is a remote address, and so independent of the working directory.
pub fn is_address(location: &str) -> bool {
    location.contains("://")
}

/// Whether `path` starts at a root or a drive, on any system.
pub fn is_absolute(path: &str) -> bool {
    path.starts_with(['/', '\\']) || path.as_bytes().get(1) == Some(&b':')
}

/// `path` as `D:/folder`, if it starts at a drive. No relative path leads from one drive of Windows to another. A
/// network path is none, since opening one that a stranger's receipt names would sign in there.
pub fn on_a_drive(path: &str) -> Option<String> {
    let path = path.strip_prefix(r"\\?\").unwrap_or(path).replace('\\', "/");
    matches!(path.as_bytes(), [letter, b':', b'/', ..] if letter.is_ascii_alphabetic()).then_some(path)
}

pub fn join(folder: &str, path: &str) -> String {
    if folder == "." { path.to_owned() } else { format!("{}/{path}", folder.trim_end_matches('/')) }
}

/// The path of a file below its folder, from the names that the two have in their store.
pub fn within(folder: &str, file: &str) -> String {
    with_slashes(Path::new(file).strip_prefix(folder).unwrap_or(Path::new(file)).components())
}

/// The path of `folder` relative to the folder of `receipt`. It keeps the user's symlinks, unless `..` would then
/// resolve wrongly.
pub fn from_receipt(receipt: &Path, folder: &str) -> Result<String> {
    if is_address(folder) {
        return Ok(folder.trim_end_matches('/').to_owned());
    }
    let (start, goal) = (folder_of(receipt), Path::new(folder));
    let real_goal = goal.canonicalize().map_err(|error| Fault::io(folder, &error))?;
    let resolvers: [fn(&Path) -> std::io::Result<PathBuf>; 2] = [|it| std::path::absolute(it), Path::canonicalize];
    let mut ways = resolvers.iter().filter_map(|resolve| Some(way(&resolve(start).ok()?, &resolve(goal).ok()?)));
    let arrives = |way: &String| !is_absolute(way) && start.join(way).canonicalize().is_ok_and(|it| it == real_goal);
    ways.find(arrives).or_else(|| on_a_drive(real_goal.to_str()?)).ok_or_else(|| {
        let message = format!("No relative path leads from {} to {folder}. Save it nearer.", receipt.display());
        Fault::error(Code::Output, message)
    })
}

fn way(start: &Path, goal: &Path) -> String {
    let (start, goal) = (steps(start), steps(goal));
    let shared = start.iter().zip(&goal).take_while(|(ours, theirs)| ours == theirs).count();
    let up = std::iter::repeat_n(Component::ParentDir, start.len() - shared);
    Some(with_slashes(up.chain(goal[shared..].iter().copied()))).filter(|way| !way.is_empty()).unwrap_or(".".into())
}

/// Removes `..`, so that a path never depends on a folder that it only passes through.
fn steps(absolute: &Path) -> Vec<Component<'_>> {
    let mut steps = Vec::new();
    for step in absolute.components() {
        match step {
            Component::ParentDir => steps.truncate(steps.len().saturating_sub(1)),
            step => steps.push(step),
        }
    }
    steps
}

fn with_slashes<'a>(steps: impl Iterator<Item = Component<'a>>) -> String {
    steps.filter(|step| *step != Component::CurDir).map(|step| step.as_os_str().to_string_lossy()).join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_from_a_drive_is_stored_whole() {
        assert_eq!(on_a_drive(r"\\?\D:\models\net").as_deref(), Some("D:/models/net"));
        for path in [r"\\?\UNC\host\share", r"\\host\share", "/models/net", "D:net"] {
            assert_eq!(on_a_drive(path), None, "{path}");
        }
    }
}
