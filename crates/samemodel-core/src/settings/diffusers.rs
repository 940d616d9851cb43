//! Compares the settings of a diffusers pipeline: its manifest and its scheduler.

use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_tensor::model::Model;
use serde_json::{Value, json};

use super::comparison::Comparison;
use super::config;
use super::document::{Document, Unset};
use super::package::{Package, both};
use super::tables::DIFFUSERS;
use super::value::Fields;
use crate::report::Finding;

const MANIFEST: &str = "model_index.json";
const SCHEDULER: &str = "scheduler_config.json";

pub fn compare(comparison: &mut Comparison, packages: [&Package; 2]) -> Result<()> {
    for file in [MANIFEST, SCHEDULER] {
        let read = |package: &Package| Ok(package.object(file)?.map(|fields| document(file, fields)));
        comparison.decisive(file, &both(packages, read)?);
    }
    Ok(())
}

fn document(file: &'static str, mut fields: Fields) -> Document {
    config::drop_defaulted(&mut fields);
    if file == MANIFEST {
        // An absent pipeline component is written as two nulls, or omitted.
        fields.retain(|_, class| class.as_array().is_none_or(|names| !names.iter().all(Value::is_null)));
        for class in fields.values_mut().filter_map(|class| class.get_mut(1)) {
            if let Some(name) = class.as_str() {
                *class = name.trim_end_matches("Fast").replace("FeatureExtractor", "ImageProcessor").into();
            }
        }
    }
    Document::new(file, fields, move |fields, path| {
        let row = class_of(fields).and_then(|class| DIFFUSERS.row(class));
        match (file, path) {
            (SCHEDULER, _) => Unset::from_closed_row(row, path),
            (_, ["requires_safety_checker"]) => Unset::Harmless,
            _ => Unset::from_row(row, path),
        }
    })
}

fn class_of(config: &Fields) -> Option<&str> {
    config.get("_class_name")?.as_str()
}

pub fn pipeline_class(package: &Package) -> Result<Option<String>> {
    Ok(package.object(MANIFEST)?.and_then(|manifest| class_of(&manifest).map(str::to_owned)))
}

/// The subfolders that a pipeline's manifest names.
pub fn components(package: &Package) -> Result<Option<Vec<String>>> {
    let is_named = |(name, class): &(String, Value)| class[0].is_string() && !name.starts_with('_');
    Ok(package.object(MANIFEST)?.map(|manifest| manifest.into_iter().filter(is_named).map(|(name, _)| name).collect()))
}

/// Stable Diffusion's pipelines raise the `sample_size` of a UNet that was saved before diffusers 0.9.
pub fn as_read_by(pipeline: &str, config: &mut Fields) {
    const KINDS: [&str; 8] =
        ["", "Img2Img", "Inpaint", "Depth2Img", "ImageVariation", "PAG", "PAGImg2Img", "PAGInpaint"];
    let kind = pipeline.strip_prefix("StableDiffusion").and_then(|rest| rest.strip_suffix("Pipeline"));
    let minor = config
        .get("_diffusers_version")
        .and_then(|it| it.as_str()?.strip_prefix("0.")?.split('.').next()?.parse::<u32>().ok());
    if (kind.is_some_and(|kind| KINDS.contains(&kind)) || pipeline == "LEditsPPPipelineStableDiffusion")
        && class_of(config).is_some_and(|class| class.starts_with("UNet"))
        && minor.is_some_and(|minor| minor < 9)
        && let Some(size) = config.get_mut("sample_size").filter(|size| size.as_u64().is_some_and(|size| size < 64))
    {
        *size = 64.into();
    }
}

/// A single file states how it must be sampled by empty marker tensors. Removes those from `model`, and checks them
/// against the scheduler of `pipeline`, if it has one.
pub fn compare_markers(model: &mut Model, pipeline: &Folder) -> Result<Vec<Finding>> {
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

/// The betas of a pipeline's scheduler, if it has one of the two schedules of latent diffusion and `steps` of them.
pub fn noise_schedule(pipeline: &Folder, steps: u64) -> Result<Option<Vec<f64>>> {
    let Some(fields) = Package::open(pipeline)?.component("scheduler")?.object(SCHEDULER)? else { return Ok(None) };
    let scheduler = document(SCHEDULER, fields);
    let number = |key| scheduler.effective(&[key])?.as_f64();
    let power = match scheduler.effective(&["beta_schedule"]).as_ref().and_then(Value::as_str) {
        Some("linear") => 1.0,
        Some("scaled_linear") => 2.0,
        _ => return Ok(None),
    };
    let ends =
        number("beta_start").zip(number("beta_end")).filter(|_| number("num_train_timesteps") == Some(steps as f64));
    Ok(ends.map(|(start, end)| {
        let [start, end] = [start, end].map(|beta| beta.powf(1.0 / power));
        (0..steps).map(|step| (start + (end - start) * step as f64 / (steps - 1) as f64).powf(power)).collect()
    }))
}
