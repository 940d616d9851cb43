//! Runs whole models, from text to logits or vectors, each in the program that its users run it in.

mod files;
mod llama_cpp;
mod onnx;
mod precision;
mod server;
mod transformers;
mod worker;

use std::collections::BTreeSet;
use std::time::Duration;

use samemodel_base::fault::Result;
use samemodel_base::progress::Progress;
use samemodel_tensor::model::Tensor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use files::{LocalCopy, settings_in};
pub use llama_cpp::LlamaCpp;
pub use onnx::Onnx;
pub use precision::Precision;
pub use server::Server;
pub use transformers::{Python, Transformers};

use super::Feed;

/// A hidden state is named this, and then the number of its layer.
pub const LAYER: &str = "layer.";
pub const POOLED: &str = "sentence_embedding";
pub const TOKEN_STATES: &str = "last_hidden_state";

/// How long a runner may take over one answer, and the job that may be cancelled meanwhile.
#[derive(Clone)]
pub struct Patience {
    pub timeout: Duration,
    pub progress: Progress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Gives the logits of the next token.
    Predict,
    /// Gives vectors, or any other tensors.
    Encode,
}

/// What is known of a model before its weights are loaded.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// The program's name and version.
    pub label: String,
    pub task: Option<Task>,
    pub vocabulary: Option<u32>,
    /// Under the names that transformers gives them.
    pub settings: Value,
}

/// What a model makes of text. A part that its runner cannot show is `None`.
#[derive(Default, Deserialize)]
pub struct Reading {
    pub prompts: Option<Vec<Prompt>>,
    pub ids: Option<Vec<Vec<u32>>>,
    /// Those of transformers, which can depart from tokenizer.json.
    pub loaded_ids: Option<Vec<Vec<u32>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    /// `ids` are those that reach the model.
    Rendered {
        text: Option<String>,
        ids: Vec<u32>,
    },
    Refused(String),
}

/// The tokens at which generation stops.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Stops {
    /// Those that the model's settings name.
    pub stated: BTreeSet<u32>,
    /// Those that its program adds, going by their spelling.
    pub implied: BTreeSet<u32>,
    /// The tokenizer's end token, where that alone stops nothing.
    pub end_of_text: Option<u32>,
}

/// Token ids to be fed whatever the model predicts.
#[derive(Serialize)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// Predictions are wanted from this position on.
    pub start: usize,
    /// Hidden states are wanted for this many positions at the end.
    pub watched: usize,
}

pub enum Prediction {
    /// The next few positions' logits, a row for each.
    Logits(Tensor),
    /// The next position's likeliest tokens, with their log-probabilities. Empty if they were withheld.
    Likeliest(Vec<(u32, f32)>),
    Layer(String, Tensor),
}

/// The same inputs in each form that a runner may need.
pub struct Batch {
    pub inputs: Feed,
    /// The token ids without their padding.
    pub rows: Vec<Vec<u32>>,
    pub texts: Vec<String>,
    pub watched: usize,
}

/// Weights are loaded by the first call that needs them.
pub trait ModelRunner {
    fn facts(&self) -> &Facts;

    /// Each chat is the body of an OpenAI request.
    fn read(&mut self, chats: &[Value], texts: &[String]) -> Result<Reading>;

    /// A runner that can only try tokens out tries `candidates`.
    fn stops(&mut self, candidates: &BTreeSet<u32>) -> Result<Option<Stops>>;

    /// How a token is written.
    fn spell(&mut self, _id: u32) -> Result<Option<String>> {
        Ok(None)
    }

    fn predict(&mut self, sequence: &Sequence, each: &mut dyn FnMut(Prediction) -> Result<()>) -> Result<()>;

    /// The model's outputs, its main one first, and any hidden states.
    fn encode(&mut self, batch: &Batch) -> Result<Feed>;

    /// From now on, rounds as a program of this precision would, or as nearly as it can. False if it cannot.
    fn add_noise(&mut self, _precision: Precision) -> Result<bool> {
        Ok(false)
    }

    fn unload(&mut self) -> Result<()>;

    fn as_transformers(&mut self) -> Option<&mut Transformers> {
        None
    }
}
