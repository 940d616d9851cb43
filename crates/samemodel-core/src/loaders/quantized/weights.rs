//! Finds and decodes all the weights of one scheme in a model.

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use rayon::prelude::*;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Item, Model, Tensor, Value};

use super::coverage::{self, Coverage};
use super::parts::{self, Parts};
use super::{QuantScheme, contradiction, scale_tensors};
use crate::loaders::class::{Class, Place};
use crate::report::Finding;

/// The quantised weights of a model.
#[derive(Default)]
pub struct Weights {
    /// Each weight's name and values, under the name of its codes.
    decoded: HashMap<String, (String, Tensor)>,
    /// The names of their other parts.
    companions: HashSet<String>,
    pub activation_scales: Vec<Item>,
}

impl Weights {
    /// The FP8 and int8 weights of a model without a config that says how they are stored.
    pub fn by_scale_tensors(model: &Model) -> Option<Self> {
        Some(Self::find(&scale_tensors::ScaleTensors, model, &|_| None, false).0).filter(|it| !it.decoded.is_empty())
    }

    /// Also returns each weight that cannot be decoded. `in_memory` gives a module's other name, if it has one.
    pub(super) fn find(
        scheme: &dyn QuantScheme,
        model: &Model,
        in_memory: &(dyn Fn(&str) -> Option<String> + Sync),
        is_transposed: bool,
    ) -> (Self, Vec<(String, Fault)>) {
        let coded = model.tensors().filter_map(|(name, codes)| Some((name, scheme.weight_of(name, codes)?, codes)));
        let (coded, mut weights, mut faults) = (coded.collect_vec(), Self::default(), Vec::new());
        let stored =
            model.items.iter().filter(|item| !coded.is_empty() && item.tensor().is_some_and(Tensor::is_readable));
        let stored: HashMap<&str, &Item> = stored.map(|item| (&*item.name, item)).collect();
        let decode = |(name, weight, codes): &(&str, String, &Tensor)| {
            let own = coverage::module_of(weight);
            let spellings = in_memory(own).into_iter().chain([own.to_owned()]);
            let Some(module) = spellings.into_iter().find(|it| scheme.coverage(it) != Coverage::LeftOut) else {
                return Err(contradiction("stored as codes, but the config leaves the module unquantised"));
            };
            if name != weight && stored.contains_key(&**weight) {
                return Err(contradiction("stored both as codes and as floats"));
            }
            let mut parts = Parts::new(weight, &module, codes, &stored);
            let tensor = scheme.decode(&mut parts)?;
            let tensor =
                if is_transposed && names::is_in_a_layer(own) { tensor.transposed_with_scales() } else { tensor };
            Ok((tensor, parts.companions(), parts.activation_scales.into_iter().cloned().collect_vec()))
        };
        let results: Vec<Result<_>> = coded.par_iter().map(decode).collect();
        for ((name, weight, _), result) in coded.into_iter().zip(results) {
            match result {
                Ok((tensor, companions, activation_scales)) => {
                    weights.decoded.insert(name.to_owned(), (weight, tensor));
                    weights.companions.extend(companions);
                    weights.activation_scales.extend(activation_scales);
                }
                Err(fault) => faults.push((weight, fault)),
            }
        }
        (weights, faults)
    }

    /// Puts these weights in place of their parts, whose names in `model` start with `scope`.
    pub fn put_in(&self, model: &mut Model, scope: &str) {
        model.items.retain_mut(|item| {
            let Some(name) = item.name.strip_prefix(scope) else { return true };
            let is_kept = !self.companions.contains(name);
            if let Some((name, tensor)) = self.decoded.get(name) {
                (item.name, item.value) = (format!("{scope}{name}"), Value::Tensor(tensor.clone()));
            }
            is_kept
        });
    }

    fn names(&self) -> Vec<&str> {
        self.decoded.values().map(|(name, _)| name.as_str()).sorted().collect()
    }

    /// AutoGPTQ gave every layer a bias, which loaders skip where the class has none.
    pub(super) fn drop_spare_biases(&mut self, model: &Model, class: &Class) -> Result<()> {
        let modules: HashSet<_> = self.decoded.values().map(|(name, _)| coverage::module_of(name)).collect();
        for (name, bias) in
            model.tensors().filter(|(name, _)| name.strip_suffix(".bias").is_some_and(|it| modules.contains(it)))
        {
            if matches!(class.place(name), Place::NoRoom(_)) && parts::values(bias)?.iter().all(|&value| value == 0.0) {
                self.companions.insert(name.to_owned());
            }
        }
        Ok(())
    }

    /// Such as `i4 and i8`.
    pub(super) fn types(&self) -> String {
        let tensors = self.decoded.values().filter_map(|(_, tensor)| tensor.quantization.as_ref());
        tensors.map(|it| it.name()).unique().sorted().join(" and ")
    }
}

/// Without a `quantization_config`, a loader takes codes for weights and drops their scales.
pub fn undeclared(model: &Model, folder: &Folder) -> Option<Finding> {
    let message = format!(
        "{} in {}: stored as codes with scales, which the loader ignores without a quantization_config. Restore that.",
        names::summary(&Weights::by_scale_tensors(model)?.names()),
        folder.name()
    );
    Some(Finding::broken(Code::Quantization, message))
}
