//! Holds every call of `compare` to this: its parts, merged, give the report of the single run.

use std::fs;
use std::path::Path;

use libtest_mimic::Failed;
use serde_json::{Value, json};

use super::{Call, Faults, items};

/// Most cases have fewer tensors than the second.
const COUNTS: [u32; 2] = [2, 5];
/// Each names a file to write, which a part cannot.
const OUTPUTS: [&str; 3] = ["--write-rules", "--html", "--receipt"];

fn report(args: Vec<String>, folder: &Path) -> Result<Value, Failed> {
    let output = Call { args, ..Call::default() }.run(folder, &["--json"])?;
    Ok(serde_json::from_str(&output.stdout)?)
}

pub fn check(call: &Call, folder: &Path) -> Result<(), Failed> {
    let is_quick = std::env::var_os("SAMEMODEL_QUICK").is_some();
    if is_quick || call.args[0] != "compare" || call.args.iter().any(|word| word == "--part") {
        return Ok(());
    }
    let is_output = |at: usize| call.args[at - 1..=at].iter().any(|word| OUTPUTS.contains(&word.as_str()));
    let rest: Vec<_> = (1..call.args.len()).filter(|&at| !is_output(at)).map(|at| call.args[at].clone()).collect();
    let compare = |flags: &[String]| report([&["compare".to_owned()], flags, &rest].concat(), folder);
    let single = compare(&[])?;
    let mut faults = Faults::default();
    // Without entries there was nothing to share, and a file that passes a limit is slow to refuse.
    for count in if items(&single["entries"]).is_empty() { &[1][..] } else { &COUNTS }.iter().copied() {
        let stored = tempfile::tempdir()?;
        let (mut merge, mut all_ran) = (vec!["merge".to_owned()], true);
        for number in (1..=count).rev() {
            let part = compare(&[format!("--part={number}/{count}")])?;
            all_ran &= part["verdict"] == "sound";
            let path = stored.path().join(number.to_string());
            fs::write(&path, part.to_string())?;
            merge.push(path.display().to_string());
        }
        let mut merged = report(merge, folder)?;
        merged["command"] = json!("compare");
        if all_ran {
            faults.equal(&format!("the merge of {count} parts"), &merged, &single);
            continue;
        }
        // A part may fail only where the single run meets the same fault.
        let said = |report: &Value| {
            items(&report["findings"])
                .iter()
                .filter_map(|it| Some(it["message"].as_str()?.lines().next()?.to_owned()))
                .collect::<Vec<_>>()
        };
        let (relayed, met) = (said(&merged).concat(), said(&single));
        let is_relayed = met.iter().any(|message| relayed.contains(message.as_str()));
        faults.require(is_relayed, format!("{count} parts failed with {relayed}, and the single run with {met:?}"));
        faults.equal(&format!("the verdict of {count} failed parts"), &merged["verdict"], &single["verdict"]);
    }
    if faults.0.is_empty() { Ok(()) } else { Err(faults.0.join("\n").into()) }
}
