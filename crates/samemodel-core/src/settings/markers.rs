//! Checks the empty marker tensors by which a single-file diffusion model states how it must be sampled.

use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_tensor::model::Model;
use serde_json::json;

use super::package::Package;
use crate::report::Finding;

const SCHEDULER: &str = "scheduler_config.json";

/// Removes the markers from `model`, and checks them against the scheduler of `pipeline`, if it has one.
pub fn compare(model: &mut Model, pipeline: &Folder) -> Result<Vec<Finding>> {
    let markers =
        [("v_pred", "prediction_type", json!("v_prediction")), ("ztsnr", "rescale_betas_zero_snr", json!(true))];
    let mut findings = Vec::new();
    for (marker, key, due) in markers {
        let is_marker = |item: &samemodel_tensor::model::Item| {
            item.name == marker && item.tensor().is_some_and(|it| it.elements() <= 1)
        };
        let Some(at) = model.items.iter().position(is_marker) else { continue };
        let Some(scheduler) = Package::open(pipeline)?.component("scheduler")?.object(SCHEDULER)? else { continue };
        model.items.remove(at);
        let found = scheduler.get(key).map_or("not set".to_owned(), super::value::show);
        findings.push(match scheduler.get(key) == Some(&due) {
            true => Finding::note(Code::Setting, format!("The scheduler's {key} agrees with the marker `{marker}`.")),
            false => Finding::different(
                Code::Setting,
                format!(
                    "The single file has the marker `{marker}`, but {key} in {SCHEDULER} is {found}. Set it to {due}."
                ),
            ),
        });
    }
    Ok(findings)
}
