//! Compares the settings that Keras, NeMo, Megatron and Meta's code keep with their weights.

use itertools::Itertools;
use samemodel_base::fault::Code;
use samemodel_base::names;
use samemodel_tensor::model::{Model, Settings};

use crate::report::Finding;

/// `None` if neither model has any.
pub fn compare(models: [&Model; 2], ignored: &[String]) -> Option<Vec<Finding>> {
    let labels = models.iter().flat_map(|model| model.framework_settings.keys()).unique().collect_vec();
    let findings = labels.iter().map(|&label| match models.map(|model| model.framework_settings.get(label)) {
        [Some(source), Some(export)] => match &differences([source, export], ignored)[..] {
            [] => Finding::note(Code::SettingsCompared, format!("Compared: the {label}.")),
            differing => Finding::different(Code::Setting, format!("In the {label}, {}.", names::first_few(differing))),
        },
        _ => Finding::note(Code::SettingsSkipped, format!("Only one side has the {label}.")),
    });
    (!labels.is_empty()).then(|| findings.collect())
}

fn differences(sides: [&Settings; 2], ignored: &[String]) -> Vec<String> {
    let keys = sides[0].keys().merge(sides[1].keys()).dedup();
    let describe = |key: &String| {
        let [source, export] = sides.map(|side| side.get(key).map_or("not set", String::as_str));
        let numbers = source.parse::<f64>().ok().zip(export.parse::<f64>().ok());
        let is_same = source == export || numbers.is_some_and(|(source, export)| source == export);
        (!is_same).then(|| format!("{key:.120} is {source:.60} in the source and {export:.60} in the export"))
    };
    keys.filter(|key| !ignored.iter().any(|it| names::ends_with(key, it))).filter_map(describe).collect()
}
