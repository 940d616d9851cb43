//! The `inspect` command: lists the contents of a model.

use std::path::Path;

use foldhash::HashMap;
use samemodel_store::Locator;
use samemodel_tensor::measure::{Meter, Profile, Survey};
use samemodel_tensor::model::{Item, Model, Value};

use crate::options::InspectOptions;
use crate::report::{Content, Gate, Report, ValueStats, Verdict};

/// Lists the tensors and plain values of a model in [`Report::contents`].
pub fn inspect(model: impl AsRef<Path>, options: &InspectOptions) -> Report {
    super::run("inspect", Verdict::Sound, Gate::default(), |report| {
        let meter = Meter::new(options.progress.clone());
        let locator = Locator::new(true, meter.progress()).for_listing();
        let package =
            super::open_alone(&locator, &options.live, model.as_ref(), options.variant.as_deref(), &meter, report)?;
        report.contents = contents(&package.model);
        report.findings.extend(package.model.graph.as_deref().map(crate::judge::graph::describe));
        if options.stats {
            let readable = listed(&package.model).zip(&mut report.contents).filter_map(|(item, content)| {
                let tensor = item.tensor().filter(|tensor| tensor.is_readable())?;
                Some((Survey { tensor, moments: true, checksum: false }, content))
            });
            let (surveys, contents): (Vec<_>, Vec<_>) = readable.unzip();
            contents
                .into_iter()
                .zip(meter.profiles(&surveys)?)
                .for_each(|(content, profile)| content.stats = Some(value_stats(&profile)));
        }
        package.confirm_unchanged()
    })
}

/// Omits the plain attributes of a pickled module, which would outnumber its weights.
fn listed(model: &Model) -> impl Iterator<Item = &Item> {
    model.items.iter().filter(|item| !item.incidental || item.tensor().is_some())
}

fn contents(model: &Model) -> Vec<Content> {
    let mut first_names = HashMap::default();
    let stored = listed(model).map(|item| {
        let mut content = Content { name: item.name.clone(), ..Content::default() };
        match &item.value {
            Value::Plain(plain) => content.value = Some(plain.to_string()),
            Value::Tensor(tensor) => {
                content.unread = tensor.why_unread().map(str::to_owned);
                if tensor.is_readable() || tensor.is_absent() {
                    (content.dtype, content.shape, content.bytes) =
                        (Some(tensor.dtype.to_string()), Some(tensor.shape().to_vec()), Some(tensor.byte_len()));
                }
                let first = tensor.identity().map(|identity| *first_names.entry(identity).or_insert(&item.name));
                content.tied_to = first.filter(|first| **first != item.name).cloned();
            }
        }
        content
    });
    let dropped = model.declared_ties.iter().map(|tie| Content {
        name: tie.dropped.clone(),
        tied_to: Some(tie.kept.clone()),
        ..Content::default()
    });
    let metadata = model.metadata.iter().flat_map(|metadata| &metadata.values).map(|(key, value)| Content {
        name: key.clone(),
        value: Some(value.to_string()),
        ..Content::default()
    });
    stored.chain(dropped).chain(metadata).collect()
}

fn value_stats(profile: &Profile) -> ValueStats {
    let Profile { zeros, nans, infinities, moments, .. } = *profile;
    let [min, max, mean, std] = match moments {
        Some(it) => {
            [it.min, it.max, it.mean, it.standard_deviation()].map(|figure| figure.is_finite().then_some(figure))
        }
        None => [None; 4],
    };
    ValueStats { min, max, mean, std, zeros, nans, infinities }
}
