//! A Python process that runs models, so that one which crashes or hangs takes nothing else with it.
//!
//! Each message is a line of JSON, and a tensor's bytes follow its line. Either side sends any number of tensors, and
//! then a call, or its answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, ChildStdout, Command};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::Duration;
use std::{fs, thread};

use samemodel_base::fault::{Code, Fault, Result};
use samemodel_base::limits;
use samemodel_tensor::model::{Dtype, Region, Tensor, checked_product};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{LAYER, Patience, Prediction};
use crate::process::{Child, wait_for};
use crate::runners::{Feed, environment, values};

const SCRIPTS: [(&str, &str); 5] = [
    ("wire.py", include_str!("python/wire.py")),
    ("folder_text.py", include_str!("python/folder_text.py")),
    ("rounding.py", include_str!("python/rounding.py")),
    ("run_llama.py", include_str!("python/run_llama.py")),
    ("run_transformers.py", include_str!("python/run_transformers.py")),
];
const ELEMENTS_SENT_AT_ONCE: u64 = 1 << 20;
/// How long a worker that has closed its output is given to exit, so that its status can be told.
const EXIT_TIME: Duration = Duration::from_secs(3);

pub struct Call<'a> {
    /// The model's number in the worker, and its name.
    pub model: (usize, &'a str),
    pub name: &'a str,
    pub arguments: Value,
    pub tensors: Feed,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    Tensor { name: String, dtype: String, shape: Vec<u64> },
    Answer(Value),
    Refusal(Code, String),
}

enum Message {
    Tensor(String, Tensor),
    Answer(Value),
    Refusal(Code, String),
    Nonsense(String),
    Unsent(Fault),
}

pub struct Worker {
    program: &'static str,
    calls: Sender<(Value, Feed)>,
    messages: Receiver<Message>,
    patience: Patience,
    child: Child,
    _scripts: TempDir,
}

impl Worker {
    pub fn start(program: &'static str, script: &str, patience: &Patience) -> Result<Self> {
        let python = environment::python().ok_or_else(|| {
            let packages = if program == "llama.cpp" { "" } else { ", and run `pip install torch transformers`" };
            let message = format!("{program} is run from Python, and none was found. Put one on PATH{packages}.");
            Fault::error(Code::NoEngine, message)
        })?;
        let scripts = scratch_folder()?;
        let written = SCRIPTS.iter().try_for_each(|(name, text)| fs::write(scripts.path().join(name), text));
        written.map_err(|error| Fault::io("The temporary folder", &error))?;
        let mut command = Command::new(&python);
        command.arg("-B").arg(scripts.path().join(script));
        command.envs([("HF_HUB_DISABLE_TELEMETRY", "1"), ("HF_HUB_DISABLE_PROGRESS_BARS", "1")]);
        let (child, input, output) = Child::start_piped(&mut command, &scripts.path().join("log.txt"))
            .map_err(|error| Fault::error(Code::NoEngine, format!("{} cannot be run: {error}.", python.display())))?;
        let ((calls, to_send), (received, messages)) = (mpsc::channel(), mpsc::sync_channel(1));
        thread::spawn(move || relay(input, BufReader::new(output), &to_send, &received));
        Ok(Self { program, calls, messages, patience: patience.clone(), child, _scripts: scripts })
    }

    pub fn tensors(&mut self, call: Call) -> Result<Feed> {
        let mut tensors = Feed::new();
        self.call::<()>(call, &mut |name, tensor| {
            tensors.push((name, tensor));
            Ok(())
        })?;
        Ok(tensors)
    }

    pub fn predict(&mut self, call: Call, each: &mut dyn FnMut(Prediction) -> Result<()>) -> Result<()> {
        self.call(call, &mut |name, tensor| {
            each(if name.starts_with(LAYER) { Prediction::Layer(name, tensor) } else { Prediction::Logits(tensor) })
        })
    }

    /// Gives `each` the tensors that come back, as they come.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        Call { model: (number, model), name, arguments, tensors }: Call,
        each: &mut dyn FnMut(String, Tensor) -> Result<()>,
    ) -> Result<T> {
        self.calls.send((json!({"model": number, "call": name, "arguments": arguments}), tensors)).ok();
        let (Patience { timeout, progress }, program) = (&self.patience, self.program);
        let (code, what) = loop {
            let next = || match self.messages.recv_timeout(Duration::from_millis(50)) {
                Err(RecvTimeoutError::Timeout) => Ok(None),
                received => Ok(Some(received.ok())),
            };
            let Some(message) = wait_for(Some(*timeout), progress, next)? else {
                break (Code::Timeout, timed_out(*timeout));
            };
            let nonsense = match message {
                Some(Message::Tensor(name, tensor)) => {
                    each(name, tensor)?;
                    continue;
                }
                Some(Message::Answer(answer)) => match serde_json::from_value(answer) {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error.to_string(),
                },
                Some(Message::Refusal(code, why)) => {
                    let message = format!("{program} cannot run {model}. {why}");
                    let is_broken = code == Code::NotLoaded;
                    return Err(if is_broken { Fault::broken(code, message) } else { Fault::error(code, message) });
                }
                Some(Message::Unsent(fault)) => return Err(fault),
                Some(Message::Nonsense(nonsense)) => nonsense,
                None => match wait_for(Some(EXIT_TIME), progress, || self.child.status())? {
                    Some(status) => break (Code::CommandFailed, format!("failed ({status})")),
                    None => "nothing".to_owned(),
                },
            };
            break (Code::CommandFailed, format!("answered nonsense ({nonsense:.200})"));
        };
        Err(failure(&mut self.child, code, format_args!("Running {model}, {program} {what}")))
    }
}

pub fn scratch_folder() -> Result<TempDir> {
    let folder = tempfile::Builder::new().prefix("samemodel-").tempdir();
    folder.map_err(|error| Fault::io("The temporary folder", &error))
}

pub fn timed_out(timeout: Duration) -> String {
    format!("gave no answer in {timeout:.0?}. If it needs longer, raise --timeout")
}

/// Ends `child`, and quotes it.
pub fn failure(child: &mut Child, code: Code, what: impl std::fmt::Display) -> Fault {
    match child.last_lines() {
        Ok(Some(lines)) => Fault::error(code, format!("{what}. Its last lines:\n{lines}")),
        _ => Fault::error(code, format!("{what}. It printed nothing.")),
    }
}

/// Has a thread of its own, since a pipe can block for ever. It ends with the pipes.
fn relay(
    mut input: ChildStdin,
    mut output: BufReader<ChildStdout>,
    calls: &Receiver<(Value, Feed)>,
    messages: &SyncSender<Message>,
) -> Option<()> {
    for (call, tensors) in calls {
        for (name, tensor) in &tensors {
            if let Err(fault) = send(&mut input, name, tensor).ok()? {
                return messages.send(Message::Unsent(fault)).ok();
            }
        }
        input.write_all(format!("{call}\n").as_bytes()).ok()?;
        loop {
            let message = receive(&mut output)?;
            let is_last = !matches!(message, Message::Tensor(..));
            messages.send(message).ok()?;
            if is_last {
                break;
            }
        }
    }
    Some(())
}

/// The inner error is that of reading the tensor.
fn send(input: &mut ChildStdin, name: &str, tensor: &Tensor) -> io::Result<Result<()>> {
    let head = json!({"name": name, "dtype": tensor.dtype.name(), "shape": tensor.shape()});
    input.write_all(format!("{}\n", json!({"tensor": head, "bytes": tensor.byte_len()})).as_bytes())?;
    let mut sent = 0;
    while sent < tensor.elements() {
        let region = Region::run_at(tensor.shape(), sent, ELEMENTS_SENT_AT_ONCE);
        match tensor.read_buffer(&region) {
            Ok(bytes) => input.write_all(&bytes)?,
            Err(fault) => return Ok(Err(fault)),
        }
        sent += region.elements();
    }
    Ok(Ok(()))
}

/// `None` once the worker's output has ended.
fn receive(output: &mut BufReader<ChildStdout>) -> Option<Message> {
    let mut line = Vec::new();
    output.take(limits::DOCUMENT_BYTES.most).read_until(b'\n', &mut line).ok().filter(|length| *length > 0)?;
    let nonsense = || Message::Nonsense(String::from_utf8_lossy(line.trim_ascii()).into_owned());
    Some(match serde_json::from_slice(&line) {
        Ok(Line::Tensor { name, dtype, shape }) => {
            let dtype = [Dtype::F32, Dtype::I64].into_iter().find(|it| it.name() == dtype);
            let length = dtype.and_then(|it| checked_product(&shape)?.checked_mul(it.width() as u64));
            let Some((dtype, length)) = dtype.zip(length.filter(|it| *it <= limits::INPUT_BYTES.most)) else {
                return Some(nonsense());
            };
            let mut bytes = vec![0; length as usize];
            output.read_exact(&mut bytes).ok()?;
            values::tensor(dtype, &shape, bytes).map_or_else(|_| nonsense(), |tensor| Message::Tensor(name, tensor))
        }
        Ok(Line::Answer(answer)) => Message::Answer(answer),
        Ok(Line::Refusal(code, why)) => Message::Refusal(code, why),
        Err(_) => nonsense(),
    })
}
