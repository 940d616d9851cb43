//! Keeps docs/codes.md equal to the list in the code. `UPDATE=1 cargo test codes` writes it.

use std::fmt::Write;
use std::{env, fs};

use samemodel_core::Code;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/codes.md");

#[test]
fn the_manual_lists_all_codes() {
    let mut page =
        "# Finding codes\n\nThe `code` of a finding in `--json`. This page is generated from `enum Code`.\n".to_owned();
    for (topic, codes) in Code::BY_TOPIC {
        write!(page, "\n## {topic}\n\n| Code | Meaning |\n|---|---|\n").unwrap();
        codes.iter().for_each(|(code, meaning)| writeln!(page, "| `{code}` | {meaning} |").unwrap());
    }
    if env::var_os("UPDATE").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert_eq!(fs::read_to_string(PAGE).unwrap(), page);
}
