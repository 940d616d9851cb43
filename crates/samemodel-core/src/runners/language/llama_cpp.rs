//! A GGUF model, run by the user's llama.cpp.
//!
//! Only llama-server applies a chat template as users get it, and only the library gives every logit. So the first
//! reads the text, and is ended before the second loads the model.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use itertools::Itertools;
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_store::Endpoint;
use samemodel_tensor::model::{Datum, Metadata, Texts};
use serde_json::{Value, json};

use super::worker::{self, Call, Worker};
use super::{
    Batch, Facts, ModelRunner, Patience, Precision, Prediction, Prompt, Reading, Sequence, Server, Stops, Task,
};
use crate::process::{Child, wait_for};
use crate::runners::{Feed, environment};

const INSTALL_ADVICE: &str = "Install llama.cpp with `conda install -c conda-forge llama.cpp` or `brew install \
                              llama.cpp`, or put the `bin` folder of your build on PATH.";
/// The least that lets it start, since it is asked for no prediction.
const SERVER_OPTIONS: &str =
    "--host 127.0.0.1 --offline --jinja --no-warmup --no-repack -c 256 -np 1 -dev none -fit off";

pub struct LlamaCpp {
    path: PathBuf,
    name: String,
    metadata: Arc<Metadata>,
    server: PathBuf,
    libraries: Vec<PathBuf>,
    worker: Option<Worker>,
    facts: Facts,
    patience: Patience,
}

impl LlamaCpp {
    pub fn open(name: &str, path: &Path, metadata: Arc<Metadata>, patience: &Patience) -> Result<Self> {
        let server =
            environment::program(&["llama-server"]).and_then(|it| it.canonicalize().ok()).ok_or_else(|| {
                Fault::error(
                    Code::NoEngine,
                    format!("{name} needs llama-server, which was not found. {INSTALL_ADVICE}"),
                )
            })?;
        let libraries = libraries_beside(&server).ok_or_else(|| {
            let advice = "Or start it with the model, and give its address.";
            Fault::error(Code::NoEngine, format!("{} has no libllama. {INSTALL_ADVICE} {advice}", server.display()))
        })?;
        let (path, name, facts) = (path.to_owned(), name.to_owned(), facts_of(&metadata));
        Ok(Self { path, name, metadata, server, libraries, worker: None, facts, patience: patience.clone() })
    }

    fn start_server(&self, log: &Path) -> Result<(Child, Endpoint)> {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr());
        let address = free.map_err(|error| Fault::io("A loopback port", &error))?;
        // Other users of the machine can reach the port.
        let key = format!("{:x}", RandomState::new().hash_one(address));
        let mut command = Command::new(&self.server);
        // These variables are further flags, which could replace the template.
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"LLAMA_ARG_")) {
            command.env_remove(name);
        }
        command.args(SERVER_OPTIONS.split(' ')).args(["--port", &address.port().to_string(), "-m"]).arg(&self.path);
        command.args((self.facts.task == Some(Task::Encode)).then_some("--embeddings")).env("LLAMA_API_KEY", &key);
        let mut child = Child::start(&mut command, log).map_err(|error| {
            Fault::error(Code::NoEngine, format!("{} cannot be run: {error}. {INSTALL_ADVICE}", self.server.display()))
        })?;
        let Patience { timeout, progress } = &self.patience;
        let endpoint = Endpoint::on_loopback(address.port(), key);
        let outcome = wait_for(Some(*timeout), progress, || {
            let is_ready = || Server::send(&endpoint, "health", None, &self.patience).is_ok_and(|it| it.0 == 200);
            Ok(child.status()?.map(Err).or_else(|| is_ready().then_some(Ok(()))))
        })?;
        let (code, what) = match outcome {
            Some(Ok(())) => return Ok((child, endpoint)),
            Some(Err(status)) => (Code::CommandFailed, format!("failed ({status})")),
            None => (Code::Timeout, worker::timed_out(*timeout)),
        };
        Err(worker::failure(&mut child, code, format_args!("Loading {}, llama-server {what}", self.name)))
    }

    fn call<'a>(&'a mut self, name: &'a str, arguments: Value) -> Result<(&'a mut Worker, Call<'a>)> {
        let call = |name, arguments| Call { model: (0, &self.name), name, arguments, tensors: Feed::new() };
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => {
                let mut worker = Worker::start("llama.cpp", "run_llama.py", &self.patience)?;
                let folders = [&self.server, &self.libraries[0]].into_iter().filter_map(|it| it.parent()).dedup();
                let options = json!({
                    "path": self.path.to_string_lossy(),
                    "libraries": self.libraries.iter().map(|it| it.to_string_lossy()).collect_vec(),
                    "backends": folders.map(Path::to_string_lossy).collect_vec(),
                    "threads": threads(),
                });
                worker.tensors(call("open", options))?;
                worker
            }
        };
        Ok((self.worker.insert(worker), call(name, arguments)))
    }
}

fn threads() -> usize {
    let limit = env::var("OMP_NUM_THREADS").ok().and_then(|it| it.parse().ok()).filter(|it| *it > 0);
    limit.unwrap_or_else(|| thread::available_parallelism().map_or(1, Into::into))
}

/// libllama, and then those of ggml.
fn libraries_beside(server: &Path) -> Option<Vec<PathBuf>> {
    let file = |name| format!("{}{name}{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX);
    let folders = ["", "../lib", "../lib64"].map(|it| server.with_file_name(it));
    let folder = folders.iter().find(|folder| folder.join(file("llama")).is_file())?;
    Some(["llama", "ggml", "ggml-base"].iter().map(|it| folder.join(file(it))).filter(|it| it.is_file()).collect())
}

fn facts_of(metadata: &Metadata) -> Facts {
    let get = |key: &str| metadata.get(&format!("{}.{key}", metadata.architecture().unwrap_or_default()));
    let count = |key| get(key).and_then(Datum::count);
    let rope = json!({
        "rope_type": get("rope.scaling.type").and_then(Datum::text),
        "original_max_position_embeddings": count("rope.scaling.original_context_length"),
    });
    Facts {
        label: "llama.cpp".to_owned(),
        task: Some(if count("pooling_type").is_some_and(|it| it > 0) { Task::Encode } else { Task::Predict }),
        vocabulary: tokens(metadata).map(|all| all.len() as u32),
        settings: json!({
            "max_position_embeddings": count("context_length"),
            "sliding_window": count("attention.sliding_window"),
            "rope_parameters": rope,
        }),
    }
}

fn tokens(metadata: &Metadata) -> Option<&Texts> {
    metadata.get("tokenizer.ggml.tokens")?.texts()
}

impl ModelRunner for LlamaCpp {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn read(&mut self, chats: &[Value], texts: &[String]) -> Result<Reading> {
        let folder = worker::scratch_folder()?;
        let (mut child, endpoint) = self.start_server(&folder.path().join("log.txt"))?;
        // Without a template, llama-server makes one up.
        let has_template = self.metadata.get("tokenizer.chat_template").is_some();
        let read = Server::open(endpoint, &self.patience).and_then(|mut server| {
            self.facts.label = server.facts().label.replace("llama-server", "llama.cpp");
            server.read(if has_template { chats } else { &[] }, texts)
        });
        let reading = read.map_err(|fault| match fault.code {
            Code::Cancelled => fault,
            code => {
                let code = if code == Code::Timeout { code } else { Code::CommandFailed };
                let why = fault.message.trim_end_matches('.');
                worker::failure(&mut child, code, format_args!("Running {}, llama-server failed: {why}", self.name))
            }
        })?;
        let refusals = || chats.iter().map(|_| Prompt::Refused("it has no chat template".to_owned())).collect();
        Ok(if has_template { reading } else { Reading { prompts: Some(refusals()), ..reading } })
    }

    fn stops(&mut self, _: &BTreeSet<u32>) -> Result<Option<Stops>> {
        let (worker, call) = self.call("stops", json!({}))?;
        let (end, all): (i64, BTreeSet<u32>) = worker.call(call, &mut |_, _| Ok(()))?;
        let id = |kind| self.metadata.get(&format!("tokenizer.ggml.{kind}_token_id")).and_then(Datum::count);
        let named = [end.try_into().ok(), id("eot"), id("eom")];
        let (stated, implied) = all.into_iter().partition(|&it| named.contains(&Some(u64::from(it))));
        Ok(Some(Stops { stated, implied, end_of_text: None }))
    }

    fn spell(&mut self, id: u32) -> Result<Option<String>> {
        Ok(tokens(&self.metadata).and_then(|all| all.get(id as usize)).map(Into::into))
    }

    fn predict(&mut self, sequence: &Sequence, each: &mut dyn FnMut(Prediction) -> Result<()>) -> Result<()> {
        let (worker, call) = self.call("predict", json!(sequence))?;
        worker.predict(call, each)
    }

    fn encode(&mut self, batch: &Batch) -> Result<Feed> {
        let (worker, call) = self.call("embed", json!({"rows": batch.rows}))?;
        worker.tensors(call)
    }

    fn add_noise(&mut self, _: Precision) -> Result<bool> {
        let (worker, call) = self.call("vary", json!({}))?;
        worker.tensors(call).map(|_| true)
    }

    fn unload(&mut self) -> Result<()> {
        self.worker = None;
        Ok(())
    }
}
