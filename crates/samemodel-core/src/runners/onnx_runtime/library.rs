//! Where ONNX Runtime's library may be. Only folders are listed: no Python is run, and the model has no say.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::runners::environment::{self, entries, path_in};

/// On Linux the dynamic loader searches for a bare name. Elsewhere it would try the current folder, often the model's.
const SYSTEM: &[&str] = if cfg!(target_os = "macos") {
    &["/opt/homebrew/lib/libonnxruntime.dylib", "/usr/local/lib/libonnxruntime.dylib"]
} else if cfg!(windows) {
    &[]
} else {
    &["libonnxruntime.so.1", "libonnxruntime.so"]
};

static OWN_PACKAGE: OnceLock<PathBuf> = OnceLock::new();

/// Names the folder of the `onnxruntime` package that the Python in this process would import.
pub fn prefer_onnx_runtime(package: PathBuf) {
    OWN_PACKAGE.get_or_init(|| package);
}

/// The library that the user named, which must then load.
pub fn named() -> Option<PathBuf> {
    path_in("ORT_DYLIB_PATH").and_then(|path| std::path::absolute(path).ok())
}

/// The places to try, best first.
pub fn candidates() -> impl Iterator<Item = PathBuf> {
    let own = OWN_PACKAGE.get().into_iter().flat_map(|package| in_package(package));
    own.chain(environment::prefixes().flat_map(|prefix| below(&prefix))).chain(SYSTEM.iter().map(PathBuf::from))
}

/// The libraries of the onnxruntime packages in one Python environment.
fn below(prefix: &Path) -> Vec<PathBuf> {
    let roots = ["lib", "local/lib"].iter().flat_map(|lib| entries(&prefix.join(lib), |it| it.starts_with("python3")));
    let sites = roots.chain([prefix.join("Lib")]).flat_map(|root| entries(&root, |it| it.ends_with("-packages")));
    sites.flat_map(|site| in_package(&site.join("onnxruntime"))).collect()
}

fn in_package(package: &Path) -> Vec<PathBuf> {
    entries(&package.join("capi"), |name| name.starts_with("libonnxruntime.") || name == "onnxruntime.dll")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_found_in_each_layout_of_an_environment() {
        for (site, library) in [
            ("lib/python3.11/site-packages", "libonnxruntime.so.1.32.0"),
            ("local/lib/python3.13/dist-packages", "libonnxruntime.1.32.0.dylib"),
            ("Lib/site-packages", "onnxruntime.dll"),
        ] {
            let prefix = tempfile::tempdir().unwrap();
            let folder = prefix.path().join(site).join("onnxruntime/capi");
            std::fs::create_dir_all(&folder).unwrap();
            for name in [library, "libonnxruntime_providers_shared.so"] {
                std::fs::write(folder.join(name), "").unwrap();
            }
            assert_eq!(below(prefix.path()), [folder.join(library)]);
        }
    }
}
