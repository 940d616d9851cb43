//! From a location to the runner of the model that is there.

use std::path::Path;

use itertools::Itertools;
use samemodel_base::bytes::{self, Folder};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_store::{Endpoint, Locator};
use samemodel_tensor::measure::Meter;
use samemodel_tensor::model::Dtype;

use crate::package::{Package, Selection};
use crate::runners::language::{
    LlamaCpp, LocalCopy, ModelRunner, Onnx, Patience, Precision, Python, Server, settings_in,
};
use crate::runners::{Program, Runner};

/// In the order of how well each can imitate another's rounding.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Transformers,
    LlamaCpp,
    Onnx,
    Server,
}

impl Kind {
    fn of(package: &Package) -> Option<Self> {
        let configs = ["config.json", "adapter_config.json", "modules.json"];
        match package {
            _ if package.model.graph.is_some() => Some(Self::Onnx),
            _ if package.model.metadata.is_some() => Some(Self::LlamaCpp),
            _ => package.folder().is_some_and(|folder| holds_any(folder, &configs)).then_some(Self::Transformers),
        }
    }

    /// Whether it applies defaults and repairs of its own to a chat.
    pub fn serves(self) -> bool {
        matches!(self, Self::LlamaCpp | Self::Server)
    }
}

fn holds_any(folder: &Folder, names: &[&str]) -> bool {
    folder.list().is_ok_and(|listing| listing.iter().any(|it| names.contains(&&*it.name)))
}

/// What a location names.
pub enum Subject {
    Stored(Box<Package>),
    Served(Endpoint),
}

/// A subject whose files are on this machine.
pub enum Local {
    Folder(Package, LocalCopy),
    Gguf(Package, #[expect(dead_code, reason = "a download is deleted when it is dropped")] LocalCopy),
    /// With the folder of its tokenizer, if it has one.
    Onnx(Package, Program, Option<LocalCopy>),
    Served(Endpoint),
}

impl Subject {
    /// The package, unless it is one that takes more than an ONNX engine to run.
    pub fn as_graph_or_recording(&self) -> Option<&Package> {
        self.package().filter(|package| Kind::of(package).is_none_or(|kind| kind == Kind::Onnx))
    }

    pub fn package(&self) -> Option<&Package> {
        if let Self::Stored(package) = self { Some(package) } else { None }
    }

    pub(super) fn fetch(&self, locator: &Locator, meter: &Meter) -> Result<Local> {
        let package = match self {
            Self::Served(endpoint) => return Ok(Local::Served(endpoint.clone())),
            Self::Stored(package) => &**package,
        };
        let Some((kind, (home, first))) = Kind::of(package).zip(package.home.as_ref().zip(package.files.first()))
        else {
            let name = package.files.first().map_or("A model in memory", |file| file.name());
            let message = format!("{name} holds only tensors, so it cannot be run. Give its folder, with config.json.");
            return Err(Fault::error(Code::Usage, message));
        };
        // A copy is opened again, so that nothing is downloaded twice.
        let opened = |copy: &LocalCopy, path: &Path| match copy.is_copy() {
            true => Package::open(bytes::locate_local(path)?, &Selection::default(), meter),
            false => Ok(package.clone()),
        };
        let with_settings = |folder: &Folder, weights: &[_]| {
            LocalCopy::of(folder, || Ok([weights, &settings_in(folder)?].concat()), meter.progress())
        };
        Ok(match kind {
            Kind::Onnx => {
                let text = tokenizer_folder(home, locator).map(|folder| with_settings(&folder, &[])).transpose()?;
                Local::Onnx(package.clone(), super::super::program(package)?, text)
            }
            Kind::LlamaCpp => {
                let copy = LocalCopy::of(home, || Ok(package.files.clone()), meter.progress())?;
                Local::Gguf(opened(&copy, &copy.path_of(first))?, copy)
            }
            _ => {
                let copy = with_settings(home, &package.files)?;
                Local::Folder(opened(&copy, &copy.root)?, copy)
            }
        })
    }
}

/// The graph's own folder, or the one above a folder called `onnx`.
fn tokenizer_folder(home: &Folder, locator: &Locator) -> Option<Folder> {
    let name = home.name();
    let above = name.trim_end_matches(['/', '\\']).strip_suffix("onnx");
    let above = above.filter(|it| it.is_empty() || it.ends_with(['/', '\\']));
    let above = above.and_then(|it| locator.locate(Path::new(if it.is_empty() { "." } else { it })).ok());
    let mut folders = [home].into_iter().chain(above.as_ref().map(|place| place.folder()));
    folders.find(|folder| holds_any(folder, &["tokenizer.json", "tokenizer_config.json"])).cloned()
}

impl Local {
    pub fn package(&self) -> Option<&Package> {
        match self {
            Self::Folder(package, _) | Self::Gguf(package, _) | Self::Onnx(package, ..) => Some(package),
            Self::Served(_) => None,
        }
    }

    /// The dtype in which transformers loads it.
    fn dtype(&self) -> Option<Dtype> {
        let Self::Folder(package, _) = self else { return None };
        package.config()?.dtype().or(package.loaded.first()?.first_float)
    }
}

pub struct Side<'a> {
    pub role: &'static str,
    pub kind: Kind,
    pub runner: Box<dyn ModelRunner + 'a>,
    pub precision: Precision,
}

impl<'a> Side<'a> {
    /// `source` is given if this is the export.
    pub fn open(
        own: &'a Local,
        source: Option<&Local>,
        engine: Result<&'a dyn Runner>,
        python: &mut Python,
        patience: &Patience,
    ) -> Result<Self> {
        let role = if source.is_some() { "export" } else { "source" };
        let name = &format!("the {role}");
        let (kind, runner, precision): (_, Box<dyn ModelRunner>, _) = match own {
            Local::Folder(package, copy) => {
                // f32 shows the smallest faults, but a cast must run as it is stored, since that may overflow.
                let cast = own.dtype().filter(|own| source.and_then(Local::dtype).is_some_and(|it| it != *own));
                let precision = match package.config().is_some_and(|it| it.is_quantized()) {
                    true => Precision::of_quantized_folder(),
                    false => Precision::of(cast.unwrap_or(Dtype::F32)),
                };
                (Kind::Transformers, Box::new(python.open(name, &copy.root, cast.is_some())?), precision)
            }
            Local::Gguf(Package { model, files, .. }, _) => {
                let metadata = model.metadata.clone().unwrap_or_default();
                let runner = LlamaCpp::open(name, files[0].name().as_ref(), metadata, patience)?;
                (Kind::LlamaCpp, Box::new(runner), Precision::of_gguf(model))
            }
            Local::Onnx(package, program, text) => {
                let (engine, text) = (engine?, text.as_ref().map(|it| python.open_text(name, &it.root)).transpose()?);
                (Kind::Onnx, Box::new(Onnx::new(engine, program, text)), Precision::of_onnx(&package.model))
            }
            Local::Served(endpoint) => {
                (Kind::Server, Box::new(Server::open(endpoint.clone(), patience)?), Precision::OF_A_SERVER)
            }
        };
        Ok(Self { role, kind, runner, precision })
    }
}

pub fn label(sides: &[Side; 2]) -> String {
    sides.iter().map(|side| &side.runner.facts().label).dedup().join(" and ")
}

/// Tokens as a reader would know them, in the spelling of the first side that has one.
pub fn spelled(sides: &mut [Side; 2], ids: &[u32]) -> Result<Vec<String>> {
    let mut spell = |id| {
        let spelling = sides.iter_mut().find_map(|side| side.runner.spell(id).transpose()).transpose()?;
        Ok(spelling.unwrap_or_else(|| format!("<{id}>")))
    };
    ids.iter().map(|&id| spell(id)).collect()
}

/// Such as `"<s>" (1), "Hi" (54)`.
pub fn listed(sides: &mut [Side; 2], ids: &[u32]) -> Result<String> {
    Ok(spelled(sides, ids)?.iter().zip(ids).map(|(text, id)| format!("{text:?} ({id})")).join(", "))
}
