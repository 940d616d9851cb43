//! Decodes quantised checkpoints as their loaders do, so that later stages see float weights under their usual names.

mod bitsandbytes;
mod compressed_tensors;
mod coverage;
pub mod families;
mod fp8;
mod gptq;
mod mlx;
mod mxfp4;
mod parts;
mod scale_tensors;
mod torchao;
mod weights;

use std::fmt;

use coverage::Coverage;
use itertools::Itertools;
use parts::Parts;
use samemodel_base::bytes::Folder;
use samemodel_base::fault::{Blame, Code, Fault, Result};
use samemodel_base::names;
use samemodel_tensor::model::{Model, Tensor};
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
pub use weights::{Weights, undeclared};

use super::{Class, Loading};
use crate::report::Finding;
use crate::settings::Config;

/// One way to store quantised weights as several tensors. Its faults are phrased to follow a weight's name.
trait QuantScheme: Sync {
    /// The name of the weight whose codes are in this tensor, if it holds any.
    fn weight_of(&self, name: &str, tensor: &Tensor) -> Option<String>;

    /// A tensor that decodes each block as it is read, and whose `Quantization` says how near it can get.
    fn decode(&self, parts: &mut Parts) -> Result<Tensor>;

    /// Whether the loader expects codes for `module`.
    fn coverage(&self, _module: &str) -> Coverage {
        Coverage::AsStored
    }

    /// Whether methods that do not round to nearest, such as GPTQ and AWQ, write this scheme.
    fn may_be_calibrated(&self) -> bool {
        false
    }

    /// The type to which activations are quantised as the model runs.
    fn activations(&self) -> Option<String> {
        None
    }
}

type Reader = fn(&Json, &Folder) -> Result<Box<dyn QuantScheme>>;

/// Each `quant_method`, with the reader of its `quantization_config`.
const SCHEMES: [(&str, Reader); 11] = [
    ("auto-round", gptq::of_auto_round),
    ("awq", gptq::of_awq),
    ("bitsandbytes", bitsandbytes::read),
    ("compressed-tensors", compressed_tensors::read),
    ("fbgemm_fp8", fp8::read),
    ("fp8", fp8::read),
    ("gptq", gptq::of_gptq),
    (MLX, mlx::read),
    ("mxfp4", mxfp4::read),
    ("mxfp8", fp8::read),
    ("torchao", torchao::read),
];
pub const PARITY: &str = "Compare the outputs with `samemodel parity`";
const MLX: &str = "mlx";
/// The faults that are listed for one folder.
const MOST_FAULTS: usize = 12;

/// The loader fails or gets other weights.
fn contradiction(message: impl Into<String>) -> Fault {
    Fault::broken(Code::Quantization, message)
}

fn unsupported(what: impl fmt::Display) -> Fault {
    Fault::error(Code::Quantization, format!("{what} is not decoded here"))
}

fn settings<T: DeserializeOwned>(json: &Json) -> Result<T> {
    T::deserialize(json).map_err(|error| contradiction(format!("it cannot be read: {error}")))
}

/// A folder whose config says that it is quantised.
pub struct Release {
    method: String,
    /// Its `quantization_config`.
    pub settings: Json,
    pub weights: Weights,
    pub may_be_calibrated: bool,
    pub activations: Option<String>,
    /// Why its weights are not all decoded.
    pub faults: Vec<Fault>,
}

impl Release {
    /// `class` is the model's class, if the config names a known one.
    pub fn read(folder: &Folder, config: &Config, class: Option<&Class>, model: &Model) -> Option<Self> {
        let (key, settings) = config.quantization()?;
        let method = match settings["quant_method"].as_str() {
            _ if key == "quantization" => MLX,
            _ if settings["load_in_4bit"] == true || settings["load_in_8bit"] == true => "bitsandbytes",
            method => method.unwrap_or_default(),
        };
        let mut release = Self {
            method: format!("{method:.40}"),
            settings: settings.clone(),
            weights: Weights::default(),
            may_be_calibrated: false,
            activations: None,
            faults: Vec::new(),
        };
        let reader = SCHEMES.iter().find(|(name, _)| *name == method).map(|(_, read)| read);
        let unknown = || unsupported(format_args!("the quant_method `{method:.40}`"));
        let scheme = reader.ok_or_else(unknown).and_then(|read| read(settings, folder));
        let faults = scheme.and_then(|scheme| release.decode(&*scheme, config, class, model));
        let faults = faults.unwrap_or_else(|fault| vec![(key.to_owned(), fault)]);
        let groups = names::group_by(&faults, |(_, fault)| &fault.message);
        let describe = |group: &Vec<&(String, Fault)>| {
            let (names, fault) = (group.iter().map(|(name, _)| name.as_str()).collect_vec(), &group[0].1);
            let advice = match fault.blame {
                Blame::Model => format!("Correct {key} in config.json, or quantise again"),
                Blame::Circumstance => PARITY.to_owned(),
            };
            let message = format!("{} in {}: {}. {advice}.", names::summary(&names), folder.name(), fault.message);
            Fault { message, ..fault.clone() }
        };
        release.faults = groups.iter().take(MOST_FAULTS).map(describe).collect();
        Some(release)
    }

    fn decode(
        &mut self,
        scheme: &dyn QuantScheme,
        config: &Config,
        class: Option<&Class>,
        model: &Model,
    ) -> Result<Vec<(String, Fault)>> {
        let renamed = class.map(|class| coverage::renamed_modules(class, model)).unwrap_or_default();
        let in_memory = |module: &str| renamed.get(module).cloned();
        let (weights, faults) = Weights::find(scheme, model, &in_memory, families::is_transposed(config));
        (self.weights, self.may_be_calibrated, self.activations) =
            (weights, scheme.may_be_calibrated(), scheme.activations());
        if !faults.is_empty() {
            return Ok(faults);
        }
        class.map_or(Ok(()), |class| self.weights.drop_spare_biases(model, class))?;
        Ok(coverage::floats_for_codes(scheme, &self.decoded(model), class, &in_memory))
    }

    /// The faults that are known to harm the model.
    pub fn contradictions(&self) -> Vec<Finding> {
        self.faults.iter().filter(|fault| fault.blame == Blame::Model).cloned().map(Finding::from).collect()
    }

    /// The folder's own `model`, with float weights.
    pub fn decoded(&self, model: &Model) -> Model {
        let mut model = model.clone();
        self.weights.put_in(&mut model, "");
        model
    }

    /// Refuses a decoded MLX model that transformers' class does not describe: mlx-lm has classes of its own.
    pub fn require_known_names(&mut self, folder: &Folder, loading: &Loading) {
        let unknown = loading.unknown().collect_vec();
        if self.method == MLX && !unknown.is_empty() {
            let (names, folder) = (names::summary(&unknown), folder.name());
            let message = format!("How mlx-lm arranges {names} in {folder} is not known here. {PARITY}.");
            self.faults.push(Fault::error(Code::Quantization, message));
        }
    }
}

/// Such as `gptq, weights in i4`.
impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.method)?;
        let weights = Some(self.weights.types()).filter(|it| !it.is_empty());
        let types = [("weights", &weights), ("activations", &self.activations)];
        types.iter().try_for_each(|(what, types)| types.iter().try_for_each(|types| write!(out, ", {what} in {types}")))
    }
}
