//! Finds problems other than names and shapes that would stop a loader or make it change the weights.

use itertools::{Either, Itertools};
use samemodel_base::fault::{Code, Result};
use samemodel_base::{glob, names};
use samemodel_tensor::measure::{Claim, Meter, Tolerance};
use samemodel_tensor::model::{Dtype, Model};

use super::{soundness, tie_flags};
use crate::loaders::Loaded;
use crate::package::Package;
use crate::report::Finding;
use crate::settings::{self, Config};

/// Checks a package that will be loaded: an export, or the model of `check`.
pub fn examine(package: &Package, with_settings: bool, meter: &Meter) -> Result<Vec<Finding>> {
    let mut findings = package.unloadable.clone();
    if !package.loaded.is_empty() {
        findings.extend(soundness::placeholders(&package.model));
    }
    if !with_settings {
        return Ok(findings);
    }
    findings.extend(tie_flags::contradictions(&package.model, &package.loaded, meter)?);
    for (folder, is_known) in package.folders() {
        let settings::Checked { faults, largest_token_id } = settings::check(folder, is_known)?;
        findings.extend(faults);
        if let Some(loaded) = package.loaded.iter().find(|loaded| loaded.folder.name() == folder.name()) {
            findings.extend(loaded.loader.setting_faults(loaded, largest_token_id)?);
        }
    }
    Ok(findings.into_iter().unique_by(|finding| finding.message.clone()).collect())
}

/// Reports when the export loads in another dtype than the source, or loading rounds weights that the source preserves.
pub fn casts(source: &Package, export: &Package, is_allowed: bool, meter: &Meter) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for loaded in &export.loaded {
        let original = source.loaded.iter().find(|it| it.scope == loaded.scope).and_then(|it| it.config.as_ref());
        let odd = loaded.config.as_ref().and_then(|config| loaded.loader.refused_dtype(config));
        findings.extend(odd.filter(|_| odd != original.and_then(Config::dtype_name)).map(|name| {
            let (folder, library) = (loaded.folder.name(), loaded.loader.name());
            Finding::broken(
                Code::Setting,
                format!("{library} builds no model in the dtype {name:.40} of {folder}. Correct config.json."),
            )
        }));
    }
    let loaded_dtype = |loaded: &Loaded| loaded.loader.dtype(loaded);
    for (loaded, to) in export.loaded.iter().filter_map(|loaded| Some((loaded, loaded_dtype(loaded)?))) {
        let original = source.loaded.iter().find(|original| original.scope == loaded.scope).and_then(loaded_dtype);
        let problem = match original {
            Some(from) if from != to => format!("as {to}, and the source as {from}"),
            Some(_) => continue,
            None => match &rounded(loaded, &export.model, to, meter)?[..] {
                [] => continue,
                rounded => format!("as {to}, which rounds {}", names::summary(rounded)),
            },
        };
        let message = format!("By its dtype, {} loads {} {problem}.", loaded.loader.name(), loaded.folder.name());
        findings.push(match is_allowed {
            true => Finding::close(Code::Setting, message),
            false => Finding::different(
                Code::Setting,
                message + " Correct config.json, or pass --allow-cast if that is meant.",
            ),
        });
    }
    Ok(findings)
}

fn rounded<'m>(loaded: &Loaded, model: &'m Model, to: Dtype, meter: &Meter) -> Result<Vec<&'m str>> {
    let kept = loaded.loading.iter().flat_map(|it| &it.class.parts).flat_map(|part| &part.row.own_dtype).collect_vec();
    let cast = model.tensors().filter(|(name, tensor)| {
        let is_stored = loaded.stored.contains(name.strip_prefix(&loaded.scope).unwrap_or_default());
        is_stored
            && tensor.dtype != to
            && tensor.dtype.width() >= to.width()
            && !kept.iter().any(|it| name.contains(*it))
    });
    let claims = cast.filter(|(_, tensor)| tensor.dtype.float().is_some() && tensor.quantization.is_none()).filter_map(
        |(name, tensor)| Some((name, Claim::agrees(tensor.clone(), tensor.cast(to)?, Tolerance::default()))),
    );
    let (names, claims): (Vec<_>, Vec<_>) = claims.unzip();
    // Without a known class, a few tensors in another dtype may be ones that the loader does not cast.
    let is_telling = loaded.loading.is_some() || 2 * names.len() > loaded.stored.len();
    let holds = meter.prove(if is_telling { &claims } else { &[] })?;
    Ok(names.into_iter().zip(holds).filter(|(_, holds)| !holds).map(|(name, _)| name).collect())
}

/// The buffers of a live model that are not what a loader would build from its config.
pub fn rebuilt(model: &Model, ignore: &[String], meter: &Meter) -> Result<Vec<Finding>> {
    let buffers = model.rebuilt.iter().filter(|it| !ignore.iter().any(|pattern| glob::matches(pattern, &it.name)));
    let (built, unbuilt): (Vec<_>, Vec<_>) = buffers.partition_map(|it| match &it.built {
        Some(built) => Either::Left((&*it.name, Claim::agrees(built.clone(), it.held.clone(), Tolerance::default()))),
        None => Either::Right(&*it.name),
    });
    let (names, claims): (Vec<_>, Vec<_>) = built.into_iter().unzip();
    let wrong =
        names.into_iter().zip(meter.prove(&claims)?).filter(|(_, holds)| !holds).map(|(name, _)| name).collect_vec();
    let mut findings = Vec::new();
    if !wrong.is_empty() {
        let wrong = names::summary(&wrong);
        let message = format!("The live model's {wrong} is not what its config builds, and no file holds that buffer.");
        findings.push(Finding::different(Code::Buffer, message));
    }
    if !unbuilt.is_empty() {
        let message = format!(
            "No file holds the live model's {}, and its class could not be built from its config to check that. Pass \
             --ignore with the name to go without.",
            names::summary(&unbuilt)
        );
        findings.push(Finding::error(Code::Buffer, message));
    }
    Ok(findings)
}
