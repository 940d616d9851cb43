//! Whole reports, as a user reads them. `UPDATE=1 cargo test snapshots` writes them again, for review in the diff.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// The name of a snapshot, the folder in which its call runs, and the call.
const CALLS: [(&str, &str, &str); 7] = [
    ("pass", "examples/quickstart", "compare checkpoint.pt model.safetensors --atol 0.001"),
    ("faults", "examples/quickstart", "compare checkpoint.pt faulty.safetensors"),
    ("faults-markdown", "examples/quickstart", "compare checkpoint.pt faulty.safetensors --markdown"),
    ("inspect", "examples/quickstart", "inspect checkpoint.pt"),
    ("no-verdict", "examples/quickstart", "compare model.safetensors model.safetensors --json"),
    ("stale-copy", "tests/cases/loader-files/stale-single-file-beside-shards", "check stale"),
    ("proposal", "tests/cases/rules/rules-are-discovered", "compare a.pt b.safetensors"),
];

#[test]
fn reports_match_their_snapshots() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    for (name, folder, call) in CALLS {
        let mut command = Command::new(env!("CARGO_BIN_EXE_samemodel"));
        command.args(call.split(' ')).current_dir(package.join("../..").join(folder)).env_remove("CLICOLOR_FORCE");
        let output = command.output().unwrap();
        let report = format!(
            "$ samemodel {call}\n{}exit {}\n",
            String::from_utf8_lossy(&output.stdout),
            output.status.code().unwrap()
        );
        let snapshot = package.join(format!("tests/snapshots/{name}.txt"));
        if env::var_os("UPDATE").is_some() {
            fs::write(&snapshot, &report).unwrap();
        }
        assert_eq!(report, fs::read_to_string(snapshot).unwrap(), "{name}");
    }
}
