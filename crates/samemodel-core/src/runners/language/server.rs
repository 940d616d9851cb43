//! A running server with OpenAI's API, such as llama-server or vLLM.
//!
//! That API has no call for token ids or prompts, so those of the two are used where they answer.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_store::Endpoint;
use samemodel_tensor::model::Dtype;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Batch, Facts, ModelRunner, POOLED, Patience, Prediction, Prompt, Reading, Sequence, Stops, worker};
use crate::process::wait_for;
use crate::runners::{Feed, values};

/// The most that vLLM gives by default.
const LIKELIEST: usize = 20;
const NO_SUCH_CALL: [u16; 3] = [404, 405, 501];

pub struct Server {
    endpoint: Endpoint,
    model: String,
    /// What llama-server says of itself, and null for any other.
    properties: Value,
    facts: Facts,
    patience: Patience,
}

impl Server {
    pub fn open(endpoint: Endpoint, patience: &Patience) -> Result<Self> {
        let (model, facts) = (String::new(), Facts::default());
        let server = Self { endpoint, model, properties: Value::Null, facts, patience: patience.clone() };
        let listing = server.require("v1/models", None)?;
        let models = listing["data"].as_array().ok_or_else(|| server.nonsense("v1/models", &listing))?;
        let mut chosen = models.iter().filter(|it| server.endpoint.model().is_none_or(|name| it["id"] == *name));
        let (Some(model), None) = (chosen.next(), chosen.next()) else {
            let (name, ids) = (server.endpoint.name(), models.iter().map(|it| &it["id"]).join(", "));
            return Err(Fault::error(Code::Usage, format!("{name} serves [{ids}]. Choose one, as in {name}#MODEL.")));
        };
        let (status, properties) = server.ask("props", None)?;
        let properties = if status == 200 && properties["build_info"].is_string() { properties } else { Value::Null };
        let context = [&properties["default_generation_settings"]["n_ctx"], &model["max_model_len"]];
        let facts = Facts {
            label: properties["build_info"].as_str().map_or("a server".to_owned(), |it| format!("llama-server {it}")),
            // One place is for the token that it must generate.
            settings: json!({"served_length": context.iter().find_map(|it| it.as_u64()?.checked_sub(2))}),
            ..Facts::default()
        };
        Ok(Self { model: model["id"].as_str().unwrap_or_default().to_owned(), properties, facts, ..server })
    }

    /// The status and body of the answer. A server may trickle for ever, so the request is left to a thread.
    pub(super) fn send(to: &Endpoint, path: &str, body: Option<Value>, patience: &Patience) -> Result<(u16, Value)> {
        let (sender, receiver) = mpsc::channel();
        let (endpoint, own_path, limit) = (to.clone(), path.to_owned(), patience.timeout.saturating_mul(2));
        let progress = patience.progress.clone();
        thread::spawn(move || sender.send(endpoint.send(&own_path, body.as_ref(), limit, &progress)).ok());
        let answer = || Ok(receiver.recv_timeout(Duration::from_millis(50)).ok());
        wait_for(Some(patience.timeout), &patience.progress, answer)?.unwrap_or_else(|| {
            Err(Fault::error(Code::Timeout, format!("{} {}.", to.name(), worker::timed_out(patience.timeout))))
        })
    }

    fn ask(&self, path: &str, mut body: Option<Value>) -> Result<(u16, Value)> {
        body.iter_mut().for_each(|body| body["model"] = json!(self.model));
        Self::send(&self.endpoint, path, body, &self.patience)
    }

    fn require(&self, path: &str, body: Option<Value>) -> Result<Value> {
        let (status, answer) = self.ask(path, body)?;
        if status == 200 { Ok(answer) } else { Err(self.refusal(path, status, &answer)) }
    }

    fn refusal(&self, path: &str, status: u16, answer: &Value) -> Fault {
        let advice = if matches!(status, 401 | 403) { " Set SAMEMODEL_API_KEY to its key." } else { "" };
        let message = format!("{} answers /{path} with {status}: {}.{advice}", self.endpoint.name(), reason(answer));
        Fault::error(Code::Refused, message)
    }

    fn nonsense(&self, path: &str, answer: &Value) -> Fault {
        let message = format!("{} answers /{path} with nonsense: {:.300}", self.endpoint.name(), answer.to_string());
        Fault::error(Code::Network, message)
    }

    fn field<T: DeserializeOwned>(&self, path: &str, answer: &Value, pointer: &str) -> Result<T> {
        answer.pointer(pointer).and_then(|it| T::deserialize(it).ok()).ok_or_else(|| self.nonsense(path, answer))
    }

    /// `None` if it has no such call. llama-server and vLLM each ignore the other's fields.
    fn tokenize(&self, text: &str, adds_special: bool) -> Result<Option<Vec<u32>>> {
        let body =
            json!({"content": text, "add_special": adds_special, "prompt": text, "add_special_tokens": adds_special});
        match self.ask("tokenize", Some(body))? {
            (200, answer) => self.field("tokenize", &answer, "/tokens").map(Some),
            (status, _) if NO_SUCH_CALL.contains(&status) => Ok(None),
            (status, answer) => Err(self.refusal("tokenize", status, &answer)),
        }
    }

    fn prompt(&self, chat: &Value) -> Result<Prompt> {
        let path = if self.properties.is_null() { "tokenize" } else { "apply-template" };
        Ok(match self.ask(path, Some(chat.clone()))? {
            (200, answer) if self.properties.is_null() => {
                Prompt::Rendered { text: None, ids: self.field(path, &answer, "/tokens")? }
            }
            (200, answer) => {
                let text: String = self.field(path, &answer, "/prompt")?;
                Prompt::Rendered { ids: self.tokenize(&text, true)?.unwrap_or_default(), text: Some(text) }
            }
            (400 | 500, answer) => Prompt::Refused(reason(&answer)),
            (status, answer) => return Err(self.refusal(path, status, &answer)),
        })
    }

    fn complete(&self, ids: &[u32], mut options: Value) -> Result<Value> {
        (options["prompt"], options["temperature"]) = (json!(ids), json!(0));
        self.require("v1/completions", Some(options))
    }

    fn likeliest(&self, ids: &[u32]) -> Result<Vec<(u32, f32)>> {
        let mut options = json!({"max_tokens": 1, "logprobs": LIKELIEST, "return_tokens_as_token_ids": true});
        if !self.properties.is_null() {
            // llama-server fails on an answer that is part of a character. Its log-probabilities ignore the grammar.
            options["grammar"] = json!("root ::= [a-z]+");
        }
        let answer = self.complete(ids, options)?;
        let given = &answer["choices"][0]["logprobs"];
        let pair = |id: Option<u64>, value: &Value| Some((u32::try_from(id?).ok()?, value.as_f64()? as f32));
        let tokens: Option<Vec<_>> = match (&given["content"][0]["top_logprobs"], &given["top_logprobs"][0]) {
            (Value::Array(all), _) => all.iter().map(|it| pair(it["id"].as_u64(), &it["logprob"])).collect(),
            (_, Value::Object(all)) => {
                all.iter().map(|(key, it)| pair(key.strip_prefix("token_id:")?.parse().ok(), it)).collect()
            }
            // llama-server gives none when its choice is part of a character.
            _ => answer["choices"][0].is_object().then(Vec::new),
        };
        let is_a_distribution = |tokens: &Vec<(u32, f32)>| {
            tokens.iter().map(|it| it.0).all_unique() && tokens.iter().map(|it| it.1.exp()).sum::<f32>() < 1.01
        };
        tokens.filter(is_a_distribution).ok_or_else(|| self.nonsense("v1/completions", &answer))
    }
}

fn reason(answer: &Value) -> String {
    let text = [&answer["error"]["message"], &answer["message"], answer].iter().find_map(|it| it.as_str());
    format!("{:.300}", text.map_or_else(|| answer.to_string(), str::to_owned).trim().trim_end_matches('.'))
}

impl ModelRunner for Server {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn read(&mut self, chats: &[Value], texts: &[String]) -> Result<Reading> {
        let ids = texts.iter().map(|text| self.tokenize(text, true)).collect::<Result<Option<Vec<_>>>>()?;
        let prompts = ids.as_ref().map(|_| chats.iter().map(|chat| self.prompt(chat)).collect::<Result<_>>());
        Ok(Reading { prompts: prompts.transpose()?, ids, loaded_ids: None })
    }

    /// Forces each token, and sees whether the answer ends there.
    fn stops(&mut self, candidates: &BTreeSet<u32>) -> Result<Option<Stops>> {
        let own = self.properties["eos_token"].as_str().map(|it| self.tokenize(it, false)).transpose()?.flatten();
        let own = own.filter(|ids| ids.len() == 1).unwrap_or_default();
        let mut stops = Stops::default();
        for &id in candidates.iter().chain(&own).unique() {
            let answer = self.complete(&[id], json!({"max_tokens": 2, "logit_bias": {id.to_string(): 100}}))?;
            if self.field::<String>("v1/completions", &answer, "/choices/0/finish_reason")? == "stop" {
                stops.stated.insert(id);
            }
        }
        Ok((candidates.len() + own.len() > 0).then_some(stops))
    }

    fn predict(&mut self, sequence: &Sequence, each: &mut dyn FnMut(Prediction) -> Result<()>) -> Result<()> {
        let Sequence { ids, start, .. } = sequence;
        (*start..ids.len()).try_for_each(|last| each(Prediction::Likeliest(self.likeliest(&ids[..=last])?)))
    }

    fn encode(&mut self, batch: &Batch) -> Result<Feed> {
        const PATH: &str = "v1/embeddings";
        let answer = self.require(PATH, Some(json!({"input": batch.rows, "encoding_format": "float"})))?;
        let vectors = (0..batch.rows.len()).map(|at| self.field(PATH, &answer, &format!("/data/{at}/embedding")));
        let vectors: Vec<Vec<f32>> = vectors.collect::<Result<_>>()?;
        let width = vectors.iter().map(Vec::len).all_equal_value().map_err(|_| self.nonsense(PATH, &answer))?;
        let bytes = values::encode(&vectors.concat(), f32::to_le_bytes);
        Ok(vec![(POOLED.to_owned(), values::tensor(Dtype::F32, &[vectors.len() as u64, width as u64], bytes)?)])
    }

    fn unload(&mut self) -> Result<()> {
        Ok(())
    }
}
