//! One folder's weights, as their loader sees them.

use std::sync::Arc;

use foldhash::HashSet;
use itertools::Itertools;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Dtype, Model};

use super::quantized::{self, Release};
use super::{Loader, Loading};
use crate::report::Finding;
use crate::settings::Config;

#[derive(Clone)]
pub struct Loaded {
    /// The prefix of their names in the whole model.
    pub scope: String,
    pub folder: Folder,
    pub loader: &'static dyn Loader,
    pub config: Option<Config>,
    /// `None` where the tables do not say what the class needs.
    pub loading: Option<Loading>,
    /// Set if the config says that the weights are quantised. `loading` is then of the decoded ones.
    pub release: Option<Arc<Release>>,
    /// The dtype that transformers casts to when the config names none: the index's, or that of the first float.
    pub first_float: Option<Dtype>,
    /// The names in the files that the loader reads.
    pub stored: Arc<HashSet<String>>,
    /// Problems with the names that do not depend on the class.
    faults: Vec<Finding>,
}

impl Loaded {
    pub fn new(loader: &'static dyn Loader, folder: &Folder, config: Option<Config>, model: &Model) -> Result<Self> {
        // Custom code may build any layer.
        let of_a_class = config.as_ref().filter(|config| !config.has_own_code());
        let load = |model: &Model| of_a_class.map_or(Ok(None), |config| loader.loading(config, model, folder));
        let mut loading = load(model)?;
        let class = loading.as_ref().map(|it| &it.class);
        let mut release = config.as_ref().and_then(|config| Release::read(folder, config, class, model));
        if let Some(release) = &mut release {
            loading = if release.faults.is_empty() { load(&release.decoded(model))? } else { None };
            loading.iter().for_each(|loading| release.require_known_names(folder, loading));
            loading = loading.filter(|_| release.faults.is_empty());
        }
        let mut faults = Vec::from_iter(kept_wrapper(model, loader, folder).filter(|_| loading.is_none()));
        faults.extend(match &release {
            Some(release) => release.contradictions(),
            None => Vec::from_iter(loading.as_ref().and_then(|_| quantized::undeclared(model, folder))),
        });
        faults.extend(odd_pickle(model, loader, folder));
        faults.extend(loader.faults(model, folder)?);
        let is_wide_float = |dtype: &Dtype| dtype.float().is_some() && dtype.width() > 1;
        let floats = model.tensors().filter(|(_, tensor)| is_wide_float(&tensor.dtype));
        let first_float = floats.min_by_key(|(name, _)| *name).map(|(_, tensor)| tensor.dtype);
        let stored = Arc::new(model.tensors().map(|(name, _)| name.to_owned()).collect());
        Ok(Self {
            scope: String::new(),
            folder: folder.clone(),
            loader,
            config,
            loading,
            release: release.map(Arc::new),
            first_float,
            stored,
            faults,
        })
    }

    /// Why the weights do not load completely, except for the names that `is_excused`.
    pub fn faults(&self, is_excused: impl Fn(&str) -> bool) -> Vec<Finding> {
        let of_class = self.loading.iter().flat_map(|loading| loading.faults(&self.folder.name(), &is_excused));
        self.faults.iter().cloned().chain(of_class).collect()
    }

    /// Reports what `faults` could not check, and the tensors that the loader skips.
    pub fn caveats(&self) -> Vec<Finding> {
        let (folder, library) = (self.folder.name(), self.loader.name());
        let unchecked =
            |what: String| Finding::note(Code::NotChecked, format!("Not checked: whether {library} {what}."));
        let Some(loading) = &self.loading else {
            let why = match &self.config {
                Some(config) if config.has_own_code() => Some("its own code builds the model"),
                _ if self.release.as_ref().is_some_and(|it| !it.faults.is_empty()) => {
                    Some("its weights are not decoded")
                }
                _ => self.loader.why_unchecked(),
            };
            return Vec::from_iter(
                why.map(|why| unchecked(format!("finds every tensor that it needs in {folder}, since {why}"))),
            );
        };
        let (class, unknown) = (&loading.class.name, loading.unknown().collect_vec());
        let undescribed = loading.undescribed.iter().map(String::as_str).collect_vec();
        let unread = || format!("{folder} holds {}, which {class} does not read.", names::summary(&unknown));
        let caveats = [
            (!unknown.is_empty()).then(|| Finding::warning(Code::NotRead, unread())),
            loading.class.unknown_choice().map(|(key, word)| unchecked(format!("needs more when {key} is {word:.40}"))),
            (!undescribed.is_empty()).then(|| {
                unchecked(format!("needs more than {} in that part of {class}", names::summary(&undescribed)))
            }),
        ];
        caveats.into_iter().flatten().collect()
    }
}

fn kept_wrapper(model: &Model, loader: &dyn Loader, folder: &Folder) -> Option<Finding> {
    let (name, wrapper) = model.tensors().find_map(|(name, _)| Some((name, names::sure_wrapper(name)?)))?;
    let message = format!(
        "The names in {} keep the wrapper `{wrapper}`, as in {name}, so {} will not find them. Unwrap the model before \
         saving.",
        folder.name(),
        loader.name()
    );
    Some(Finding::broken(Code::Wrapper, message))
}

fn odd_pickle(model: &Model, loader: &dyn Loader, folder: &Folder) -> Option<Finding> {
    let why = match model.items.iter().find(|item| item.tensor().is_some() && !item.container().is_empty()) {
        _ if model.fails_weights_only => "torch.load refuses it with weights_only".to_owned(),
        Some(item) if !item.name.contains("_extra_state") => format!("it is nested, as under `{}`", item.container()),
        _ => return None,
    };
    let advice = "Save a flat state dict, or use save_pretrained";
    let message = format!("{} cannot load the pickle in {}: {why}. {advice}.", loader.name(), folder.name());
    Some(Finding::broken(Code::NotLoaded, message))
}
