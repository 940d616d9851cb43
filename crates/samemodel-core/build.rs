//! Lists the GGUF architectures, so that adding one takes only its file.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folder = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join("data/gguf/architectures");
    println!("cargo::rerun-if-changed={}", folder.display());
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    paths.sort();
    let entries =
        paths.iter().map(|path| format!("({:?}, include_str!({path:?})),", path.file_stem().unwrap_or_default()));
    let list = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("architectures.rs");
    fs::write(list, format!("[{}]", entries.collect::<String>()))
}
