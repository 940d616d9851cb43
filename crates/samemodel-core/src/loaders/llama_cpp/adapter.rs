//! LoRA adapters, which llama.cpp scales by `adapter.lora.alpha` over each tensor's rank.

use foldhash::HashSet;
use samemodel_base::fault::Result;
use samemodel_base::names;
use samemodel_tensor::model::{Datum, Metadata, Model};
use serde_json::Value;

use super::facts::{self, Fact, Facts};
use crate::report::Severity;
use crate::settings::comparison::Comparison;
use crate::settings::package::Package;
use crate::settings::value;

const CONFIG: &str = "adapter_config.json";
pub const ALPHA: &str = "adapter.lora.alpha";
pub const INVOCATION: &str = "adapter.alora.invocation_tokens";
/// Options that change what PEFT computes, and leave no tensor to show for it.
const UNSUPPORTED: [&str; 6] =
    ["use_qalora", "use_bdlora", "arrow_config", "layer_replication", "use_dora", "target_parameters"];

/// Compares the adapter in `package` with the GGUF file's facts, which are the export's unless `is_source`.
pub fn compare(comparison: &mut Comparison, package: &Package, gguf: &Facts, is_source: bool) -> Result<()> {
    let Some(config) = package.object(CONFIG)?.map(Value::Object) else {
        comparison.unproved([CONFIG; 2], &[CONFIG], "the file is absent, so the adapter's scale is not known");
        return Ok(());
    };
    comparison.read(CONFIG);
    for key in UNSUPPORTED.into_iter().filter(|key| config[key] != false && !value::is_blank(&config[key])) {
        comparison.unproved([CONFIG; 2], &[key], &format!("{key} is set, and llama.cpp has no such option"));
    }
    // PEFT's defaults.
    let [alpha, rank] = ["lora_alpha", "r"].map(|key| config[key].as_f64().unwrap_or(8.0));
    let (is_rooted, has_no_alpha) = (config["use_rslora"] == true, gguf.get(ALPHA).is_none_or(|it| *it.value() == 0.0));
    let varies = |key: &str, usual| config[key].as_object().is_some_and(|all| all.values().any(|it| *it != usual));
    for (key, usual, matters) in [("alpha_pattern", alpha, true), ("rank_pattern", rank, is_rooted || has_no_alpha)] {
        if matters && varies(key, usual) {
            let problem = format!("{key} gives some modules a scale of their own, and GGUF has one {ALPHA} for all");
            comparison.report(Severity::Error, [CONFIG; 2], &[key], &problem);
        }
    }
    let (name, alpha) = if is_rooted { ("use_rslora", alpha * rank.sqrt()) } else { ("lora_alpha", alpha) };
    // Without an alpha, llama.cpp does not scale.
    let scale = Fact::new(CONFIG, name, alpha, true).or((alpha == rank).then_some(0.0));
    let tokens = Some(&config["alora_invocation_tokens"]).filter(|it| !value::is_blank(it));
    let tokens = Fact::new(CONFIG, "alora_invocation_tokens", tokens.cloned(), tokens.is_some());
    let own =
        Facts::from([(ALPHA.to_owned(), Fact { is_derived: is_rooted, ..scale }), (INVOCATION.to_owned(), tokens)]);
    facts::compare(comparison, if is_source { [gguf, &own] } else { [&own, gguf] });
    Ok(())
}

/// Why llama.cpp refuses the adapter, whatever its base.
pub fn faults(model: &Model, metadata: &Metadata) -> Vec<String> {
    let held: HashSet<_> = model.tensors().map(|(name, _)| name).collect();
    let has_partner = |name: &str| match name.rsplit_once('.') {
        Some((weight, "lora_a")) => held.contains(&*format!("{weight}.lora_b")),
        Some((weight, "lora_b")) => held.contains(&*format!("{weight}.lora_a")),
        _ => name.ends_with("_norm.weight"),
    };
    let alone: Vec<_> = model.tensors().map(|(name, _)| name).filter(|name| !has_partner(name)).collect();
    let is_lora = metadata.get("adapter.type").and_then(Datum::text) == Some("lora");
    let problems = [
        (!is_lora).then(|| "its adapter.type is not \"lora\"".to_owned()),
        (!alone.is_empty()).then(|| format!("{} is in no pair of lora_a and lora_b", names::summary(&alone))),
    ];
    problems.into_iter().flatten().collect()
}
